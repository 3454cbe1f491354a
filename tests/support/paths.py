"""Where things are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("LOCKSTEP_BUILD_DIR") or ROOT / "build").resolve()
BIN = BUILD / "bin"
PACKAGES = BUILD / "python"

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINED_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
GRANITE_3_3 = "ibm-granite/granite-3.3-2b-instruct"
GRANITE_4 = "ibm-granite/granite-4.0-350m"
LONG = os.environ.get("LOCKSTEP_TEST_LONG") == "1"

# The number of this worker of pytest-xdist, if the tests run in parallel.
WORKER = int(name[2:]) if (name := os.getenv("PYTEST_XDIST_WORKER")) else None
