"""Saying whose jobs are those that are applied in a Kubernetes namespace."""

from typing import Annotated

import typer
from typer import Argument, Option

from muster.cli.arguments import AsJson
from muster.cli.output import note, print_json, print_table
from muster.client import Client

namespace = typer.Typer(help="Map Kubernetes namespaces to queues and users.", no_args_is_help=True)


@namespace.command("map")
def map_namespace(
    name: Annotated[str, Argument(metavar="NAMESPACE")],
    token: Annotated[str, Option(metavar="NAME", help="The name of the token of the cluster's agent.")],
    owner: Annotated[str, Option(metavar="USER", help="Whose jobs they are.")],
    queue: Annotated[str, Option(help="Where they wait.")] = "default",
) -> None:
    """Submit the Kubeflow resources that are applied in this namespace."""
    Client().map_namespace(name, token_name=token, queue=queue, owner=owner)
    note(f"Jobs in {name} go to queue {queue}, as {owner}.")


@namespace.command("list")
def list_namespaces(as_json: AsJson = False) -> None:
    """List the namespaces that are mapped."""
    mapped = Client().namespaces()
    if as_json:
        print_json(mapped)
    else:
        rows = [(n["id"], n["name"], n["token_name"], n["queue"], n["owner"]) for n in mapped]
        print_table(("ID", "NAMESPACE", "TOKEN", "QUEUE", "OWNER"), rows)


@namespace.command()
def unmap(mapping: Annotated[int, Argument(metavar="ID")]) -> None:
    """Take no more jobs from a namespace. Those that it has run on."""
    Client().unmap_namespace(mapping)
