"""Paths, URLs and base64."""

import base64
import itertools
import os
import time
from urllib.parse import quote

import pytest
from numpy.testing import assert_array_equal
from support.image_files import in_base64, saved, serving
from support.ranks import free_port
from support.tiny_vlm import random_image

PHOTO = random_image(20, 11)
PNG = saved(PHOTO)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_every_spelling_gives_the_same_pixels(ours, tmp_path, format):
    content = saved(PHOTO, format)
    path = tmp_path / "été 100%.bin"
    path.write_bytes(content)
    with serving({"/a?key=1": content, "/moved": "/a?key=1"}) as server:
        references = [
            *(str(path), os.path.relpath(path), path.as_uri()),
            *(f"{server}/a?key=1", f"{server}/moved".replace("http", "HTTP")),
            f"file://localhost{quote(str(path))}",
            f"data:image/wrong;charset=utf-8;BASE64,{quote(in_base64(content))}",
            f"data:image/png,{quote(content)}",
            in_base64(content),
            base64.encodebytes(content).decode().replace("\n", "\r\n"),
            base64.urlsafe_b64encode(content).decode().rstrip("="),
        ]
        for reference in references:
            assert_array_equal(ours.decode(reference), ours.decode(content))


def test_a_bad_reference_names_its_cause(ours, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(257 << 20)
    causes = {
        "": "an empty string",
        "missing": "cannot open missing: No such file",
        str(tmp_path): "not a regular file",
        str(tmp_path / "pipe"): "not a regular file",
        str(tmp_path / "huge"): "larger than the limit of 256 MiB",
        "a\0b": "holds a NUL",
        "data:image/png;base64": "no comma",
        "data:image/png;base64,a*b": "not base64",
        "*" * 5000: "neither a path, a URL nor base64",
        in_base64(b"text" * 2000): "not a PNG, JPEG or WebP file",
    }
    for reference, cause in causes.items():
        with pytest.raises(ours.Error, match=cause) as caught:
            ours.decode(reference)
        assert len(str(caught.value)) < 300


def drip():
    while True:
        time.sleep(0.1)
        yield b"some bytes"


def test_a_bad_server_cannot_hold_a_request(ours, tmp_path):
    (tmp_path / "local.png").write_bytes(PNG)
    files = {
        "/loop": "/loop",
        "/local": (tmp_path / "local.png").as_uri(),
        "/drip": drip,
        "/endless": lambda: itertools.repeat(bytes(1 << 20)),
    }
    causes = {
        "/missing": "HTTP 404",
        "/loop": "redirects more than",
        "/local": "not an http or https address",
        "/drip": r"within 2 s \(LOCKSTEP_IMAGE_FETCH_TIMEOUT\)",
        "/endless": "larger than the limit|within 2 s",
    }
    with serving(files) as server:
        for path, cause in causes.items():
            with pytest.raises(ours.Error, match=cause):
                ours.decode(server + path)
    with pytest.raises(ours.Error, match="cannot fetch it: http://127.0.0.1"):
        ours.decode(f"http://127.0.0.1:{free_port()}/a.png")
