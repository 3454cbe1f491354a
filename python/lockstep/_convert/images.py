"""Converts the forms that an image can take in Python. The engine decodes files itself."""

import os
from collections.abc import Mapping
from typing import Any

from lockstep import _core
from lockstep._convert import arrays

AnyImage = Any
"""A path, URL, data URL or base64; a file's bytes; a PIL image; or an array of pixels."""

_CHANNEL_COUNTS = (1, 3, 4)
# Where a dict may hold its image: SGLang's key, then those of an undecoded column of `datasets`.
_KEYS = ("url", "bytes", "path")


def is_several(images: Any) -> bool:
    # A data loader's batch is an array of objects, or of images of one size.
    is_array_of_objects = getattr(getattr(images, "dtype", None), "kind", "") == "O"
    return (
        isinstance(images, list | tuple) or is_array_of_objects or getattr(images, "ndim", 0) == 4
    )


def image_list(images: Any) -> list[AnyImage]:
    """Takes None, one image or several."""
    if images is None:
        return []
    return list(images) if is_several(images) else [images]


def to_image(image: AnyImage) -> _core.Image:
    if isinstance(image, Mapping):
        image = next((image[key] for key in _KEYS if image.get(key) is not None), image)
    if isinstance(image, str | os.PathLike):
        return _core.Image.of_reference(_reference_bytes(image))
    if isinstance(image, bytes | bytearray | memoryview):
        return _core.Image.of_file(bytes(image))
    if hasattr(image, "getbands"):
        return _from_pil(image)
    if hasattr(image, "__array__"):
        return _from_array(image)
    raise _core.InvalidArgument(
        f"it is a {type(image).__name__}, not a path, URL, bytes, PIL image or array"
    )


def _reference_bytes(reference: str | os.PathLike[str]) -> bytes:
    try:
        return os.fsencode(reference)
    except UnicodeEncodeError as error:
        raise _core.InvalidArgument(f"it is not valid Unicode: {error.reason}") from None


def _check_size(width: int, height: int) -> None:
    if width * height > _core.MAX_IMAGE_PIXELS:
        raise _core.InvalidArgument(
            f"it has {width} x {height} pixels; the limit is {_core.MAX_IMAGE_PIXELS} pixels"
        )


def _from_pil(image: Any) -> _core.Image:
    """Gives the pixels that the engine would get from the image's file."""
    from PIL import Image, ImageOps

    _check_size(*image.size)  # An image that was just opened is not decoded yet.
    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # Pillow's own conversion would clip nearly all to white.
            image = image.convert("I").point(lambda value: value / 256).convert("L")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return _core.Image.of_rgb(image.width, image.height, image.convert("RGB").tobytes())
    except (OSError, ValueError, SyntaxError) as error:
        raise _core.InvalidArgument(f"PIL cannot decode it: {error}") from None


def _in_bytes(values: arrays.Array) -> arrays.Array:
    if values.dtype.name == "uint8":
        return values
    if values.dtype.name == "uint16":
        return (values >> 8).astype("uint8")
    if values.dtype.kind == "f" and ((values >= 0) & (values <= 1)).all():
        return (values.astype("float32") * 255).round().astype("uint8")
    raise _core.InvalidArgument(
        f"its values are {values.dtype}; they must be uint8, uint16, or floats from 0 to 1"
    )


def _from_array(array: arrays.Array) -> _core.Image:
    import numpy

    is_torch = arrays.library_of(array) == "torch"
    values = arrays.to_numpy(arrays.to_tensor(array, "it")) if is_torch else numpy.asarray(array)
    shape = list(values.shape)
    if values.ndim == 2:
        values = values[..., None]
    if values.ndim == 3 and values.shape[2] not in _CHANNEL_COUNTS:
        values = numpy.moveaxis(values, 0, 2)
    if values.ndim != 3 or values.shape[2] not in _CHANNEL_COUNTS:
        raise _core.InvalidArgument(
            f"its shape is {shape}, not [height, width] with 1, 3 or 4 channels first or last"
        )
    height, width, channels = values.shape
    _check_size(width, height)
    values = _in_bytes(values)
    if channels == 4:
        alpha = values[..., 3:] / 255
        values = (values[..., :3] * alpha + 255 * (1 - alpha)).round().astype("uint8")
    rgb = numpy.broadcast_to(values, (height, width, 3))
    return _core.Image.of_rgb(width, height, rgb.tobytes())
