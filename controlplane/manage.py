"""The entry point of management commands, for `manage.py` and for the commands that `muster` hands over."""

import os
import sys
from argparse import ArgumentParser

from django.core.exceptions import ImproperlyConfigured
from django.core.management import execute_from_command_line
from django.db import OperationalError

from muster.errors import MusterError, exit_with
from muster.home import make_home


def main(arguments: list[str]) -> None:
    command = arguments[0] if arguments else ""
    if command == "test":
        os.execv(sys.executable, [sys.executable, "-m", "pytest", *arguments[1:]])
    os.environ["DJANGO_SETTINGS_MODULE"] = "controlplane.settings"
    try:
        if command == "up":
            _choose_home(arguments[1:])
        elif command == "migrate":
            make_home()  # SQLite makes its file, but not the folder
        execute_from_command_line(["muster", *arguments])
    except (MusterError, ImproperlyConfigured, OSError) as error:
        exit_with(error)
    except OperationalError as error:
        exit_with(MusterError(f"Cannot use the database: {error}"))
    except KeyboardInterrupt:
        sys.exit(130)


def _choose_home(arguments: list[str]) -> None:
    parser = ArgumentParser("muster up", add_help=False, allow_abbrev=False)
    parser.add_argument("--home")
    if home := parser.parse_known_args(arguments)[0].home:
        os.environ["MUSTER_HOME"] = home


if __name__ == "__main__":
    main(sys.argv[1:])
