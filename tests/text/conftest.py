import pytest
from support.driver import running_driver

from lockstep import LLM


@pytest.fixture
def driver():
    with running_driver("text_driver") as running:
        yield running


@pytest.fixture(scope="module")
def llm(scripted):
    with LLM(scripted, threads=1) as engine:
        yield engine
