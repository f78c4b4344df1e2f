"""The fault test at length. It needs root, to fill a small disk."""

import json
import sys
import tempfile
import time
from argparse import ArgumentParser
from contextlib import redirect_stdout
from pathlib import Path

from tests.faults.storm import weather


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["embedded", "production"])
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        problems, counts = weather(arguments.mode, Path(folder), faults=arguments.faults, seed=arguments.seed)
    print(json.dumps({"problems": problems, **counts, "seconds": round(time.monotonic() - began)}, indent=2))
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
