"""The `lockstep` command, which is the C++ program in this package."""

import os
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    os.environ["LOCKSTEP_PYTHON"] = sys.executable  # See src/base/os/python_process.h.
    os.execv(Path(__file__).parent / "bin" / "lockstep", ["lockstep", *sys.argv[1:]])


if __name__ == "__main__":
    main()
