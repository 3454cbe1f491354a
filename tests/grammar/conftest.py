import pytest

from lockstep import LLM


@pytest.fixture(scope="module")
def llm(worded):
    with LLM(worded, threads=1, seed=1) as engine:
        yield engine
