import pytest
from support.environments import environment

from lockstep import LLM


@pytest.fixture(scope="module")
def llm(worded):
    with LLM(worded, threads=1, seed=1) as engine:
        yield engine


@pytest.fixture
def jsonschema(monkeypatch):
    monkeypatch.syspath_prepend(environment("jsonschema")["PYTHONPATH"].split(":")[0])
    import jsonschema

    return jsonschema
