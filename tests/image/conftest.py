import numpy as np
import pytest
from support.driver import running_driver
from support.image_files import in_base64


class ImageDriver:
    def __init__(self, driver, out):
        self.driver, self.out, self.Error = driver, out, driver.Error

    def pixels(self, command, image, **fields):
        """`image` is a reference, or a file's bytes."""
        if isinstance(image, bytes):
            image = "data:;base64," + in_base64(image)
        shape = self.driver.ask({"command": command, "image": image, "out": self.out, **fields})
        return np.fromfile(self.out, np.uint8).reshape(shape)

    def decode(self, image):
        return self.pixels("decode", image)

    def place(self, folder, ids, images, max_model_len=8192):
        fields = {"folder": folder, "ids": ids, "images": images, "max_model_len": max_model_len}
        return self.driver.place(out=self.out, **fields) | {
            "tiles": np.fromfile(self.out, np.uint8)
        }


@pytest.fixture
def ours(tmp_path):
    env = {"LOCKSTEP_IMAGE_FETCH_TIMEOUT": "2", "no_proxy": "127.0.0.1"}
    with running_driver("image_driver", **env) as driver:
        yield ImageDriver(driver, tmp_path / "pixels")
