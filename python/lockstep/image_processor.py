"""The engine's pixels, for a trainer that scores its rollouts."""

import os
from typing import Any

from lockstep import _core
from lockstep._convert import arrays
from lockstep._convert.images import AnyImage, image_list, to_image
from lockstep._convert.options import engine_options


class ImageProcessor:
    """Runs the engine's own code on images, and loads no weights. See docs/reference/images.md."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """The arguments are those of LLM."""
        self._processor = _core.ImageProcessor(engine_options(model=model, **options))

    def pixel_values(self, images: AnyImage) -> arrays.Array:
        """For one prompt's image or images: a numpy array of [tiles, 3, height, width]."""
        import numpy

        values = bytearray()
        for number, image in enumerate(image_list(images), 1):
            try:
                values += self._processor.pixel_values(to_image(image))
            except _core.InvalidArgument as error:
                raise _core.InvalidArgument(f"image {number}: {error}") from None
        edge = self._processor.tile_size
        return numpy.frombuffer(values, "float32").reshape(-1, 3, edge, edge)
