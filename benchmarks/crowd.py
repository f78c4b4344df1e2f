"""Agents that speak the real protocol over HTTP, and run nothing. A thousand fit in one process."""

import asyncio
import random
import secrets
import time
from contextlib import suppress

from muster import protocol
from muster.protocol import Desired, Observation, Stage

STORE = protocol.Store(id="5" * 32, path="/shared")
GPUS = 8


class Line:
    """One kept-alive connection. A general HTTP client would cost more than the server does."""

    def __init__(self, port: int, headers: str) -> None:
        self._port, self._headers = port, headers
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def call(self, method: str, path: str, body: bytes = b"") -> bytes:
        while True:
            with suppress(OSError, asyncio.IncompleteReadError):
                reader, writer = self._streams = self._streams or await asyncio.open_connection(
                    "127.0.0.1", self._port
                )
                head = f"{method} {protocol.ROOT}{path} HTTP/1.1\r\n{self._headers}"
                writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
                reply = (await reader.readuntil(b"\r\n\r\n")).lower()
                content = await reader.readexactly(int(reply.partition(b"content-length:")[2].split()[0]))
                if reply.split()[1] == b"200":
                    return content
            self._streams = None
            await asyncio.sleep(1)


class LightAgent:
    def __init__(self, number: int, port: int, token: str) -> None:
        self.joined = False
        self.released_at: dict[str, float] = {}
        self._key, self._sequence, self._news = secrets.token_hex(16), 0, asyncio.Event()
        self._replicas: dict[str, Observation] = {}
        headers = f"Host: muster\r\nAuthorization: Bearer {token}\r\n{protocol.AGENT_HEADER}: {self._key}\r\n"
        self._reports, self._polls = Line(port, headers), Line(port, headers)
        devices = [protocol.DeviceInfo(uuid=f"GPU-{number}-{n}", model="H100") for n in range(GPUS)]
        self._node = protocol.NodeInfo(
            name=f"n{number}",
            address=f"10.0.{number // 250}.{number % 250}",
            cpu_milli=96_000,
            memory=1 << 39,
            devices=devices,
        )

    async def run(self) -> None:
        await self._report()
        self.joined = True
        await asyncio.gather(self._beat(), self._poll())

    async def _beat(self) -> None:
        rest = random.uniform(0, protocol.HEARTBEAT_SECONDS)
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), rest)
            if self._news.is_set() or time.monotonic() >= self._report_at:
                self._news.clear()
                await self._report()
            else:
                await self._reports.call("POST", "beat")
            rest = protocol.HEARTBEAT_SECONDS

    async def _report(self) -> None:
        self._sequence += 1
        self._report_at = time.monotonic() + protocol.FULL_REPORT_SECONDS
        report = protocol.Report(
            run=self._key,
            sequence=self._sequence,
            now=time.monotonic(),
            version="benchmark",
            inventory=protocol.Inventory(pool="default", store=STORE, nodes=[self._node]),
            replicas=list(self._replicas.values()),
        )
        await self._reports.call("POST", "report", report.model_dump_json().encode())

    async def _poll(self) -> None:
        digest = ""
        while True:
            if reply := await self._polls.call("GET", f"desired?known={digest}"):
                desired = Desired.model_validate_json(reply)
                replicas = {key: self._replicas[key] for key in desired.unchanged}
                replicas |= {order.key: self._obey(order) for order in desired.orders}
                if replicas != self._replicas:
                    self._news.set()
                digest, self._replicas = desired.digest, replicas

    def _obey(self, order: protocol.Order) -> Observation:
        port = 20_000 + int(order.key[:3], 16)
        registration = protocol.Registration(
            address=self._node.address, port=port, side_port=port + 5000, checkpoint_dir="/c", output_dir="/o"
        )
        seen = Observation(key=order.key, stage=Stage.HELD, registration=registration)
        if order.stop:
            exit = protocol.Exit(code=143, at=time.monotonic(), signalled=True)
            return seen.model_copy(update={"stage": Stage.EXITED, "exit": exit})
        if order.launch:
            started_at = self.released_at.setdefault(order.key, time.monotonic())
            return seen.model_copy(update={"stage": Stage.RUNNING, "started_at": started_at})
        return seen
