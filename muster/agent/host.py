"""Describes this host as one node or several, and puts together the agent that serves them."""

import logging
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from muster.agent.agent import Agent
from muster.agent.connection import Connection
from muster.agent.drivers.container.driver import ContainerDriver
from muster.agent.drivers.container.engine import Engine
from muster.agent.drivers.process.driver import ProcessDriver
from muster.agent.errands import STORE_MARKER, Errands
from muster.agent.gpus import discover_gpus, watch_gpus
from muster.agent.network import Network
from muster.agent.notices import watch_platform
from muster.errors import RefusedError, UnreachableError
from muster.files import read_or_create
from muster.home import claim
from muster.protocol import Capability, DeviceInfo, Inventory, NodeInfo, Store
from muster_runtime.platforms import PLATFORMS

FIRST_READING_SECONDS = 10.0
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Host:
    """Sizes are for each node; None takes what is detected."""

    name: str
    state: Path
    network: Network
    nodes: int = 1
    gpus: int | None = None
    cpu_milli: int | None = None
    memory: int | None = None
    pool: str = "default"
    shared: Path | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: Sequence[str] = ()
    rack: str = ""
    platform: str | None = None
    passed_variables: Sequence[str] = ()
    containers: str | None = None  # the engine


def host_name() -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().partition(".")[0]).strip("-_") or "node"


@contextmanager
def host_agent(host: Host, url: str, token: str) -> Iterator[Agent]:
    with claim(host.state, "Another agent", "stop it, or give this one its own --name"):
        connection = Connection(url, token, read_or_create(host.state / "id", secrets.token_hex(16)))
        inventory = Inventory(pool=host.pool, store=_find_store(host, connection), nodes=describe_nodes(host))
        parts = (host.state, inventory, host.network, connection.download, host.passed_variables)
        driver = (
            ContainerDriver(*parts, Engine.find(host.containers))
            if host.containers
            else ProcessDriver(*parts)
        )
        agent = Agent(
            connection, driver, Errands(inventory.store, host.state, host.network.address, connection.answer)
        )
        if host.platform:
            arguments = (PLATFORMS[host.platform](), agent.announce)
            threading.Thread(target=watch_platform, args=arguments, name="platform", daemon=True).start()
        if real := [gpu.uuid for node in inventory.nodes for gpu in node.devices if not gpu.simulated]:
            threading.Thread(
                target=watch_gpus, args=(real, driver.owns, agent.note_readings), name="gpus", daemon=True
            ).start()
            agent.has_readings.wait(FIRST_READING_SECONDS)  # or a GPU that is in use would be offered
        yield agent


def describe_nodes(host: Host) -> list[NodeInfo]:
    """Real GPUs are dealt out, never shared between nodes. Any declared beyond them are simulated."""
    real = discover_gpus()
    nodes = []
    for number in range(host.nodes):
        name = host.name if host.nodes == 1 else f"{host.name}-{number}"
        gpus = -(-len(real) // (host.nodes - number)) if host.gpus is None else host.gpus
        devices, real = real[:gpus], real[gpus:]
        devices += [
            DeviceInfo(uuid=f"SIM-{name}-{index}", model="simulated", simulated=True)
            for index in range(len(devices), gpus)
        ]
        nodes.append(
            NodeInfo(
                name=name,
                address=host.network.address,
                cpu_milli=1000 * len(os.sched_getaffinity(0)) if host.cpu_milli is None else host.cpu_milli,
                memory=psutil.virtual_memory().total if host.memory is None else host.memory,
                devices=devices,
                capabilities=[Capability.PROCESS, *([Capability.CONTAINER] if host.containers else [])],
                labels=dict(host.labels),
                taints=list(host.taints),
                rack=host.rack,
            )
        )
    return nodes


def _find_store(host: Host, connection: Connection) -> Store:
    """The folder that was named, else one that the pool has and this host sees, else one of its own."""
    if host.shared is None:
        stores = _pools_stores(host, connection)
        for store in stores:
            with suppress(OSError):
                if Path(store.path, STORE_MARKER).read_text().strip() == store.id:
                    return store
        if stores:
            logger.warning(
                "This host does not see the pool's store %s, so jobs that checkpoint cannot span it and "
                "the others. Start every agent with --shared DIR on a common file system.",
                stores[0].path,
            )
    folder = host.shared or host.state / "shared"
    try:
        return Store(
            id=read_or_create(folder / STORE_MARKER, secrets.token_hex(16), mode=0o644), path=str(folder)
        )
    except OSError as error:
        raise RefusedError(f"Cannot keep checkpoints in {folder}: {error.strerror}.") from None


def _pools_stores(host: Host, connection: Connection) -> list[Store]:
    """A host that has joined before waits for the server, since it may only have booted first."""
    warned = False
    while True:
        try:
            return connection.stores(host.pool).stores
        except UnreachableError as error:
            if not (host.state / "replicas").exists():
                raise
            if not warned:
                logger.warning("%s Trying again.", error)
            warned = True
            time.sleep(1)
