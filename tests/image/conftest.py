import numpy as np
import pytest
from support.driver import running_driver
from support.image_files import in_base64


class ImageDriver:
    def __init__(self, driver, out):
        self.driver, self.out, self.Error = driver, out, driver.Error
        self.access = {"folders": [out.parent], "hosts": ["127.0.0.1"]}

    def pixels(self, command, image, **fields):
        """`image` is a reference, or a file's bytes."""
        if isinstance(image, bytes):
            image = "data:;base64," + in_base64(image)
        request = {"command": command, "image": image, "out": self.out}
        shape = self.driver.ask(request | self.access | fields)
        return np.fromfile(self.out, np.uint8).reshape(shape)

    def decode(self, image, **access):
        return self.pixels("decode", image, **access)

    def place(self, folder, ids, images, max_model_len=8192):
        fields = {"folder": folder, "ids": ids, "images": images, "max_model_len": max_model_len}
        return self.driver.place(out=self.out, **self.access, **fields) | {
            "tiles": np.fromfile(self.out, np.uint8)
        }


@pytest.fixture
def ours(tmp_path):
    env = {"LOCKSTEP_IMAGE_FETCH_TIMEOUT": "2", "no_proxy": "127.0.0.1,localhost"}
    with running_driver("image_driver", **env) as driver:
        yield ImageDriver(driver, tmp_path / "pixels")
