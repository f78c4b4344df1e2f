"""The API as Python. Objects are the API's own, as dictionaries."""

import json
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, islice
from typing import IO, TYPE_CHECKING, Any, Self, TypedDict, Unpack
from urllib.parse import quote

from muster.errors import MusterError, UnreachableError
from muster.home import CLIENT_FILE, home
from muster.transport import Transport

if TYPE_CHECKING:
    from muster.workdir import Selection

Object = dict[str, Any]
# Called with the stage of an upload, the bytes done and the bytes in all.
UploadProgress = Callable[[str, int, int], None]

LIVE_STATES = ("queued", "starting", "running", "stopping", "suspended")
FINAL_STATES = ("succeeded", "failed", "cancelled")
# A wait rides out a restart of the server.
PATIENCE_SECONDS = 300.0


class Overrides(TypedDict, total=False):
    """What a submission may say in place of its file."""

    code: str | None  # a digest from `upload`
    queue: str | None
    on_host: bool | None


class Client:
    """Without arguments it uses MUSTER_URL and MUSTER_TOKEN, else the client.json that `muster up` wrote."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        url, token = _locate(url or os.environ.get("MUSTER_URL"), token or os.environ.get("MUSTER_TOKEN"))
        self._transport = Transport(url, "/api/v1/", token.strip())
        self.url = str(self._transport.url).rstrip("/")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._transport.close()

    def submit(
        self,
        spec: Mapping[str, Any] | bytes,
        *,
        idempotency_key: str | None = None,
        **overrides: Unpack[Overrides],
    ) -> Object:
        """`spec` is the fields of a spec or a Kubeflow manifest, or the bytes of a YAML or JSON file.

        For a file of several jobs, the answer lists them under `results`.
        """
        headers = {
            "Content-Type": "application/yaml",
            "Idempotency-Key": idempotency_key or secrets.token_hex(16),
        }
        return self._call(
            "POST", "jobs/", content=_encoded(spec), headers=headers, params=_given(**overrides)
        )

    def dry_run(self, spec: Mapping[str, Any] | bytes, **overrides: Unpack[Overrides]) -> Object:
        """What `why` would say of this job if it were submitted now."""
        headers = {"Content-Type": "application/yaml"}
        return self._call(
            "POST", "jobs/dry-run/", content=_encoded(spec), headers=headers, params=_given(**overrides)
        )

    def source(self, job: int) -> str:
        """The file that the job was submitted as."""
        return self._transport.request("GET", f"jobs/{job}/source/").text

    def why(self, job: int) -> Object:
        return self._call("GET", f"jobs/{job}/why/")

    def upload(self, selection: "Selection", progress: UploadProgress = lambda *_: None) -> str:
        """Sends the files that `muster.workdir.select` chose, and returns their digest."""
        from muster import archive

        with tempfile.TemporaryFile() as file:
            archive.pack(
                selection.root, selection.paths, file, lambda done: progress("Packing", done, selection.size)
            )
            size = file.tell()
            headers = {"Content-Type": "application/gzip", "Content-Length": str(size)}
            return str(
                self._call("POST", "uploads/", content=_blocks(file, size, progress), headers=headers)[
                    "digest"
                ]
            )

    def job(self, job: int) -> Object:
        return self._call("GET", f"jobs/{job}/")

    def jobs(
        self, *, states: Sequence[str] = (), limit: int | None = None, **filters: str | None
    ) -> list[Object]:
        """Newest first. The filters are `name`, `owner` and `queue`."""
        found = self._pages("jobs/", state=list(states), page_size=limit, **filters)
        # A job submitted between two pages pushes the rest along, so one may come twice.
        return list({job["id"]: job for job in islice(found, limit)}.values())

    def attempts(self, job: int, *, first: int = 1) -> list[Object]:
        return list(self._pages(f"jobs/{job}/attempts/", first=first))

    def events(self, job: int) -> list[Object]:
        return list(self._pages(f"jobs/{job}/events/"))

    def logs(self, job: int, **filters: str | int | None) -> Iterator[bytes]:
        """The filters are `attempt`, `role`, `index`, `replica`, `offset` and `tail`."""
        return self._transport.stream(f"jobs/{job}/logs/", params=_given(**filters))

    def watch(self, job: int, on_outage: Callable[[MusterError], None] = lambda _: None) -> Iterator[Object]:
        """The job as it is now, again and again, up to and including its final state."""
        current, began = self.job(job), time.monotonic()
        yield current
        while current["state"] not in FINAL_STATES:
            time.sleep(min(0.05 + (time.monotonic() - began) / 50, 0.5))
            yield (current := patiently(lambda: self.job(job), on_outage))

    def wait(self, job: int, timeout: float | None = None) -> Object:
        """The job, once it has ended. Raises TimeoutError."""
        began = time.monotonic()
        for current in self.watch(job):
            if (
                current["state"] not in FINAL_STATES
                and timeout is not None
                and time.monotonic() - began > timeout
            ):
                raise TimeoutError(f"Job {job} is still {current['state']}. {current['reason']}")
        return current

    def cancel(self, job: int, *, force: bool = False) -> Object:
        return self._call("POST", f"jobs/{job}/cancel/", json={"force": force})

    def preempt(self, job: int) -> Object:
        return self._call("POST", f"jobs/{job}/preempt/")

    def suspend(self, job: int) -> Object:
        return self._call("POST", f"jobs/{job}/suspend/")

    def resume(self, job: int) -> Object:
        return self._call("POST", f"jobs/{job}/resume/")

    def scale(self, job: int, replicas: int | None, *, role: str | None = None) -> Object:
        """None hands the size back to the scheduler."""
        return self._call("POST", f"jobs/{job}/scale/", json={"replicas": replicas, **_given(role=role)})

    def set_priority(self, job: int, priority: int) -> Object:
        return self._call("POST", f"jobs/{job}/priority/", json={"priority": priority})

    def preemptions(self, *, job: int | None = None) -> list[Object]:
        return list(self._pages("preemptions/", job=job))

    def usage(self, by: str = "user", *, job: int | None = None, since: str | None = None) -> list[Object]:
        return list(self._pages("usage/", by=by, job=job, since=since))

    def queues(self) -> list[Object]:
        return list(self._pages("queues/"))

    def create_queue(self, name: str, **fields: Any) -> Object:
        return self._call("POST", "queues/", json={"name": name, **fields})

    def change_queue(self, name: str, **fields: Any) -> Object:
        return self._call("PATCH", f"queues/{quote(name, safe='')}/", json=fields)

    def nodes(self) -> list[Object]:
        return list(self._pages("nodes/"))

    def drain(self, node: str, *, reason: str = "", force: bool = False) -> Object:
        return self._call("POST", _node_path(node, "drain/"), json={"reason": reason, "force": force})

    def undrain(self, node: str) -> Object:
        return self._call("POST", _node_path(node, "undrain/"))

    def declare_lost(self, node: str) -> Object:
        return self._call("POST", _node_path(node, "lost/"))

    def lift_quarantine(self, node: str) -> Object:
        return self._call("POST", _node_path(node, "lift-quarantine/"))

    def remove_node(self, node: str) -> None:
        self._call("DELETE", _node_path(node))

    def tokens(self) -> list[Object]:
        return list(self._pages("tokens/"))

    def create_token(self, name: str, *, agent: bool = False, user: str | None = None) -> Object:
        return self._call("POST", "tokens/", json=_given(name=name, agent=agent, user=user))

    def revoke_token(self, token: int) -> None:
        self._call("DELETE", f"tokens/{token}/")

    def sign_in_link(self) -> str:
        return self.url + str(self._call("POST", "sign-in-links/")["path"])

    def _call(self, method: str, path: str, **options: Any) -> Object:
        response = self._transport.request(method, path, **options)
        try:
            return dict(response.json()) if response.content else {}
        except (ValueError, TypeError):
            raise MusterError(f"What answers at {self.url} is not Muster.") from None

    def _pages(self, path: str, *, page_size: int | None = None, **filters: Any) -> Iterator[Object]:
        for number in count(1):
            page = self._call("GET", path, params=_given(page=number, page_size=page_size or 1000, **filters))
            yield from page["results"]
            if not page["next"]:
                return


def patiently(call: Callable[[], Any], on_outage: Callable[[MusterError], None]) -> Any:
    deadline = None
    while True:
        try:
            return call()
        except UnreachableError as error:
            if deadline is None:
                deadline = time.monotonic() + PATIENCE_SECONDS
                on_outage(error)
            elif time.monotonic() > deadline:
                raise
            time.sleep(1)


def _locate(url: str | None, token: str | None) -> tuple[str, str]:
    if url and token:
        return url, token
    path = home() / CLIENT_FILE
    try:
        saved = json.loads(path.read_bytes())
        saved_url, saved_token = str(saved["url"]), str(saved["token"])
    except FileNotFoundError:
        raise MusterError(
            f"No server is known: run `muster up`, or set MUSTER_URL and MUSTER_TOKEN (no {path})."
        ) from None
    except (ValueError, LookupError, TypeError):
        raise MusterError(f"{path} must be JSON with a url and a token.") from None
    # The saved token goes only to the server that issued it.
    if url and url.rstrip("/") != saved_url.rstrip("/"):
        raise MusterError(f"There is no token for {url}; set MUSTER_TOKEN too.")
    return saved_url, token or saved_token


def _encoded(spec: Mapping[str, Any] | bytes) -> bytes:
    return spec if isinstance(spec, bytes) else json.dumps(spec).encode()


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _node_path(node: str, action: str = "") -> str:
    return f"nodes/{quote(node, safe='')}/{action}"


def _blocks(file: IO[bytes], size: int, progress: UploadProgress) -> Iterator[bytes]:
    file.seek(0)
    while block := file.read(1 << 20):
        yield block
        progress("Uploading", file.tell(), size)
