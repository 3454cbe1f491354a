import pytest
from support.server import serving
from support.worded_model import save_worded_model


def save(factory, default_model, seed):
    folder = factory.mktemp("model")
    return save_worded_model(folder, default_model, seed, max_position_embeddings=131072)


@pytest.fixture(scope="session")
def model(tmp_path_factory, default_model):
    return save(tmp_path_factory, default_model, seed=0)


@pytest.fixture(scope="session")
def other_model(tmp_path_factory, default_model):
    return save(tmp_path_factory, default_model, seed=1)


@pytest.fixture(scope="module")
def server(model):
    """For tests that change nothing."""
    with serving(model, "--served-model-name", "tiny") as running:
        yield running


@pytest.fixture
def controlled(model):
    with serving(model, "--enable-control", "--tp", 2) as running:
        yield running


@pytest.fixture
def sdk(server):
    import openai

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client
