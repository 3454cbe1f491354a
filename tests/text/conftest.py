import pytest
from support.driver import running_driver


@pytest.fixture
def driver():
    with running_driver("text_driver") as running:
        yield running
