import pytest
from support.paths import BUILD


@pytest.fixture
def emulator(monkeypatch):
    """The flags that choose it."""
    monkeypatch.setenv("LOCKSTEP_PLUGIN_PATH", str(BUILD / "tests/platforms"))
    return ("--platform", "cuda-emulator")
