"""Secrets. A value is never an argument, where the shell's history and `ps` would show it."""

from typing import Annotated

import typer
from typer import Argument

from muster.cli.arguments import AsJson
from muster.cli.output import local_time, note, print_json, print_table, read_hidden
from muster.client import Client

secret = typer.Typer(help="Keep API keys for your jobs.", no_args_is_help=True)
Name = Annotated[str, Argument(metavar="NAME", help="The variable that a job gets it as.")]


@secret.command("set")
def set_secret(name: Name) -> None:
    """Store a value, from a prompt or from standard input. Nobody can read it back."""
    client = Client()
    client.set_secret(name, read_hidden(f"Value of {name}"))
    note(f"Set. A job gets it with `secrets: [{name}]`, or `muster run --secret {name}`.")


@secret.command("list")
def list_secrets(as_json: AsJson = False) -> None:
    """List the names of your secrets."""
    found = Client().secrets()
    if as_json:
        print_json(found)
    else:
        print_table(("NAME", "SET"), [(each["name"], local_time(each["set_at"])) for each in found])


@secret.command()
def delete(name: Name) -> None:
    """Delete a secret."""
    Client().delete_secret(name)
