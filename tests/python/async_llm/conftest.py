import pytest

from lockstep import AsyncLLM


@pytest.fixture
def engine(a):
    """Two ranks that serve `a`."""
    started = AsyncLLM(a.folder, tensor_parallel_size=2)
    yield started
    started.shutdown()
