#!/usr/bin/env python
"""Django's commands, for a checkout. An installed Muster has them as `muster manage`."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    python = Path(__file__).resolve().parent / ".venv" / "bin" / "python"
    if find_spec("celery") is None and python.exists() and Path(sys.prefix) != python.parents[1]:
        os.execv(python, [str(python), *sys.argv])

    from controlplane.manage import main

    main(sys.argv[1:])
