"""The decoders against Pillow, on files as people save them."""

import io
import random
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps
from support.image_files import png_chunk, png_file, saved
from support.paths import LONG
from support.tiny_vlm import random_image
from transformers.image_transforms import convert_to_rgb

PHOTO = random_image(37, 23)
CLEAR = Image.merge("RGBA", [*PHOTO.split(), random_image(37, 23, seed=1).getchannel(0)])
GREY, RGB, GREY_ALPHA, RGBA = 0, 2, 4, 6


def theirs(content):
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    return convert_to_rgb(upright, return_numpy=True)


def scanlines(samples):
    return b"".join(b"\0" + row.tobytes() for row in samples if row.size)


def sixteen_bits(channels):
    return np.random.default_rng(channels).integers(0, 65536, (23, 37, channels)).astype(">u2")


def interlaced_png():
    pixels = np.asarray(PHOTO)
    passes = [(0, 8, 0, 8), (0, 8, 4, 8), (4, 8, 0, 4), (0, 4, 2, 4), (2, 4, 0, 2), (0, 2, 1, 2)]
    parts = [pixels[y::dy, x::dx] for y, dy, x, dx in [*passes, (1, 2, 0, 1)]]
    return png_file(37, 23, 8, RGB, b"".join(map(scanlines, parts)), interlaced=True)


def ycck_jpeg():
    """Adobe's segment ends in the colour transform."""
    content = bytearray(saved(PHOTO.convert("CMYK"), "JPEG"))
    content[content.index(b"Adobe") + 11] = 2
    return bytes(content)


def exif(orientation, endian=">"):
    tags = Image.Exif()
    tags.endian = endian
    tags.update({0x10F: "A camera", 0x112: orientation})
    return tags.tobytes()


FILES = {
    **{f"png {mode}": saved(PHOTO.convert(mode)) for mode in ("1", "L", "P", "RGB")},
    "png RGBA": saved(CLEAR),
    "png LA": saved(CLEAR.convert("LA")),
    "png 4-bit palette": saved(PHOTO.quantize(16), bits=4),
    "png palette with alpha": saved(CLEAR.quantize(100)),
    "png clear index": saved(PHOTO.quantize(5), transparency=2),
    "png clear grey": saved(PHOTO.convert("L"), transparency=PHOTO.convert("L").getpixel((3, 3))),
    "png clear colour": saved(PHOTO, transparency=PHOTO.getpixel((3, 3))),
    "png 16-bit RGB": png_file(37, 23, 16, RGB, scanlines(sixteen_bits(3))),
    "png 16-bit RGBA": png_file(37, 23, 16, RGBA, scanlines(sixteen_bits(4))),
    "png 16-bit LA": png_file(37, 23, 16, GREY_ALPHA, scanlines(sixteen_bits(2))),
    "png 2-bit grey": png_file(8, 2, 2, GREY, b"\0\x1b\xe4" * 2),
    "png gamma": png_file(2, 1, 8, GREY, b"\0\x40\x80", extra=png_chunk(b"gAMA", b"\0\1\0\0")),
    "png interlaced": interlaced_png(),
    "png animated": saved(PHOTO, save_all=True, append_images=[random_image(37, 23, seed=2)]),
    "png without an end": saved(PHOTO)[:-12],
    "jpeg": saved(PHOTO, "JPEG"),
    "jpeg 4:4:4": saved(PHOTO, "JPEG", subsampling=0, quality=95),
    "jpeg 4:2:2": saved(PHOTO, "JPEG", subsampling=1),
    "jpeg grey": saved(PHOTO.convert("L"), "JPEG"),
    "jpeg RGB": saved(PHOTO, "JPEG", keep_rgb=True),
    "jpeg progressive": saved(PHOTO, "JPEG", progressive=True),
    "jpeg restarts": saved(PHOTO, "JPEG", restart_marker_blocks=1),
    "jpeg CMYK": saved(Image.merge("CMYK", CLEAR.split()), "JPEG"),
    "jpeg YCCK": ycck_jpeg(),
    "jpeg with a trailer": saved(PHOTO, "JPEG") + b"a phone's video",
    "jpeg of two pictures": saved(PHOTO, "MPO", save_all=True, append_images=[PHOTO.rotate(9)]),
    "webp lossless": saved(PHOTO, "WEBP", lossless=True),
    "webp lossy": saved(PHOTO, "WEBP"),
    "webp lossless alpha": saved(CLEAR, "WEBP", lossless=True),
    "webp lossy alpha": saved(CLEAR, "WEBP"),
    "webp animated": saved(PHOTO, "WEBP", save_all=True, append_images=[PHOTO.rotate(9)]),
    **{f"{name} turned": saved(PHOTO, name, exif=exif(6)) for name in ("png", "jpeg", "webp")},
}


@pytest.mark.parametrize("name", FILES)
def test_pixels_equal_pillows(ours, name):
    assert_array_equal(ours.decode(FILES[name]), theirs(FILES[name]))


def test_every_colour_under_every_alpha(ours):
    colour, alpha = np.mgrid[:256, :256].astype(np.uint8)
    content = saved(Image.fromarray(np.dstack([colour, colour, colour, alpha])))
    assert_array_equal(ours.decode(content), theirs(content))


def test_sixteen_bit_grey_is_scaled_where_pillow_would_clip_it(ours):
    samples = sixteen_bits(1)
    content = png_file(37, 23, 16, GREY, scanlines(samples))
    assert_array_equal(ours.decode(content), (samples >> 8).repeat(3, axis=2))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_exif_orientations(ours, format):
    for orientation in range(10):
        for endian in "<>":
            content = saved(PHOTO, format, exif=exif(orientation, endian))
            pixels = ours.decode(content)
            assert pixels.shape[0] == (37 if 5 <= orientation <= 8 else 23)
            assert_array_equal(pixels, theirs(content))


def test_exif_after_a_pngs_pixels(ours):
    plain = saved(PHOTO)
    content = plain[:-12] + png_chunk(b"eXIf", exif(6)[6:]) + plain[-12:]
    assert_array_equal(ours.decode(content), np.rot90(np.asarray(PHOTO), -1))


def test_damaged_exif_is_ignored(ours):
    for length in range(6, 24):
        content = saved(PHOTO, "JPEG", exif=exif(6)[:length])
        assert ours.decode(content).shape == (23, 37, 3)


@pytest.mark.parametrize("name", ["png RGB", "jpeg", "jpeg progressive", "webp lossy"])
def test_a_truncated_file_is_refused(ours, name):
    for length in range(16, len(FILES[name]) - 12, 7):
        with pytest.raises(ours.Error, match="(?i)it is a broken " + name.split()[0]):
            ours.decode(FILES[name][:length])


def test_a_jpeg_that_lacks_some_of_its_middle_is_refused(ours):
    with pytest.raises(ours.Error, match="broken JPEG.*premature end"):
        ours.decode(FILES["jpeg"][:-200] + b"\xff\xd9")


def test_a_jpeg_of_endless_scans_is_refused(ours):
    content = FILES["jpeg progressive"]
    second_scan = content.index(b"\xff\xc4", content.index(b"\xff\xda"))
    scan = content[second_scan : content.index(b"\xff\xc4", second_scan + 2)]
    with pytest.raises(ours.Error, match="too many scans"):
        ours.decode(content[:second_scan] + scan * 200 + content[second_scan:])


def claiming(name, marker, offset, size):
    content = FILES[name]
    start = content.index(marker) + offset
    return content[:start] + size + content[start + len(size) :]


@pytest.mark.parametrize(
    ("content", "size"),
    [
        (png_file(9460, 9460, 8, RGB, b""), "9460 x 9460"),
        (png_file(1, 70000, 8, RGB, b""), "1 x 70000"),
        (png_file(2**31 - 1, 2**31 - 1, 8, GREY, b""), "2147483647 x 2147483647"),
        (claiming("jpeg", b"\xff\xc0", 5, struct.pack(">HH", 60000, 50000)), "50000 x 60000"),
        (claiming("webp lossy", b"\x9d\x01\x2a", 3, b"\xff\x3f" * 2), "16383 x 16383"),
        (claiming("webp animated", b"VP8X", 12, b"\xff\x7f\0" * 2), "32768 x 32768"),
    ],
    ids=range(6),
)
def test_the_limit_is_checked_on_the_header_alone(ours, content, size):
    with pytest.raises(ours.Error, match=f"it has {size} pixels; the limit is 89478485"):
        ours.decode(content)


def test_other_files_are_refused_by_name(ours):
    for format in ("GIF", "BMP", "TIFF", "PDF"):
        with pytest.raises(ours.Error, match=f"{format} files are not supported"):
            ours.decode(saved(PHOTO, format))
    with pytest.raises(ours.Error, match="not a PNG, JPEG or WebP file"):
        ours.decode(b"<html>Sign in</html>")
    with pytest.raises(ours.Error, match="an empty file"):
        ours.decode(b"")


def test_mutated_files_decode_or_are_refused(ours):
    draw = random.Random(7)
    rounds, refused = 50_000 if LONG else 1000, 0
    for _ in range(rounds):
        content = bytearray(draw.choice(list(FILES.values())))
        for _ in range(draw.randint(1, 3)):
            # Mostly near the start, where the sizes and tables are.
            start = int(len(content) * draw.random() ** 2)
            length = draw.choice((1, 1, 2, 4))
            content[start : start + length] = draw.randbytes(draw.choice((length, length, 0)))
        try:
            ours.decode(bytes(content))
        except ours.Error as error:
            assert "internal error" not in str(error)
            refused += 1
    assert rounds / 10 < refused < rounds * 9 / 10
