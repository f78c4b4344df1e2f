"""Termination notices from the metadata services of Google Cloud, AWS and Azure.

A service is contacted only when its watcher is called.
"""

from __future__ import annotations

import http.client
import json
import logging
import os
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Callable, Mapping
from urllib.parse import urlsplit

logger = logging.getLogger(__name__)

LINK_LOCAL_ADDRESS = "169.254.169.254"
TIMEOUT_SECONDS = 2.0
MAX_REPLY_BYTES = 1 << 20


@dataclass(frozen=True)
class Notice:
    """A warning that this process has `seconds` left to live."""

    detail: str
    seconds: float


class MetadataWatcher(ABC):
    """Call it to poll once. A service that is down or talks nonsense has given no notice."""

    endpoint_variable: str

    def __init__(self, endpoint: str | None = None) -> None:
        endpoint = endpoint or os.environ.get(self.endpoint_variable) or LINK_LOCAL_ADDRESS
        url = urlsplit(endpoint if "//" in endpoint else f"http://{endpoint}")
        if url.scheme != "http" or not url.hostname:
            raise ValueError(f"{self.endpoint_variable} must be HOST[:PORT] or an http URL, not {endpoint!r}")
        self._host, self._port = url.hostname, url.port or 80
        self._failing = False

    def __call__(self) -> Notice | None:
        try:
            notice = self._poll()
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
            if not self._failing:
                logger.warning("Cannot read notices from %s:%d: %r", self._host, self._port, error)
            self._failing = True
            return None
        self._failing = False
        return notice

    @abstractmethod
    def _poll(self) -> Notice | None: ...

    def _request(self, method: str, path: str, headers: Mapping[str, str]) -> str | None:
        """The reply's text, or None for a 404. http.client follows no proxy and no redirect."""
        connection = http.client.HTTPConnection(self._host, self._port, timeout=TIMEOUT_SECONDS)
        try:
            connection.request(method, path, headers=headers)
            with connection.getresponse() as response:
                if response.status == http.client.NOT_FOUND:
                    return None
                if response.status != http.client.OK:
                    raise http.client.HTTPException(f"{method} {path} answered {response.status}")
                return _read_promptly(response).decode().strip()
        finally:
            connection.close()


def _read_promptly(response: http.client.HTTPResponse) -> bytes:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    body = b""
    while chunk := response.read1(MAX_REPLY_BYTES):
        body += chunk
        if len(body) > MAX_REPLY_BYTES or time.monotonic() > deadline:
            raise http.client.HTTPException("the reply does not end")
    return body


def _seconds_until(moment: datetime) -> float:
    return max(0.0, moment.timestamp() - time.time())


class GceWatcher(MetadataWatcher):
    """Spot preemption, and host maintenance that stops the VM. Live migration is not a notice."""

    endpoint_variable = "GCE_METADATA_HOST"
    PREEMPTION_SECONDS = 30.0
    MAINTENANCE_SECONDS = 60.0
    GPU_MAINTENANCE_SECONDS = 3600.0

    def __init__(self, endpoint: str | None = None, *, has_gpu: bool | None = None) -> None:
        # Google's clients read GCE_METADATA_HOST; TensorFlow's handler reads GCE_METADATA_IP.
        super().__init__(endpoint or os.environ.get("GCE_METADATA_HOST") or os.environ.get("GCE_METADATA_IP"))
        has_gpu = Path("/dev/nvidiactl").exists() if has_gpu is None else has_gpu
        self._maintenance_seconds = self.GPU_MAINTENANCE_SECONDS if has_gpu else self.MAINTENANCE_SECONDS
        self._deadlines: dict[str, float] = {}

    def _poll(self) -> Notice | None:
        if self._read("preempted") == "TRUE":
            return self._count_down("GCE preemption", self.PREEMPTION_SECONDS)
        if self._read("maintenance-event") == "TERMINATE_ON_HOST_MAINTENANCE":
            return self._count_down("GCE host maintenance", self._maintenance_seconds)
        self._deadlines.clear()
        return None

    def _read(self, key: str) -> str | None:
        return self._request("GET", f"/computeMetadata/v1/instance/{key}", {"Metadata-Flavor": "Google"})

    def _count_down(self, detail: str, warning_seconds: float) -> Notice:
        # Neither key carries a time, so the clock starts when the notice is first seen.
        now = time.monotonic()
        deadline = self._deadlines.setdefault(detail, now + warning_seconds)
        return Notice(detail, max(0.0, deadline - now))


class AwsWatcher(MetadataWatcher):
    """EC2 Spot interruption, through IMDSv2."""

    endpoint_variable = "AWS_EC2_METADATA_SERVICE_ENDPOINT"
    INTERRUPTION_SECONDS = 120.0

    def _poll(self) -> Notice | None:
        reply = self._request("GET", "/latest/meta-data/spot/instance-action", self._session_headers())
        if reply is None:
            return None
        interruption = json.loads(reply)
        moment = datetime.strptime(interruption["time"], "%Y-%m-%dT%H:%M:%S%z")
        return Notice(f"AWS spot interruption ({interruption['action']})", _seconds_until(moment))

    def _session_headers(self) -> dict[str, str]:
        try:
            token = self._request("PUT", "/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
        except (OSError, http.client.HTTPException):
            # The token's hop limit can keep it out of a container, where IMDSv1 may still answer.
            return {}
        return {"X-aws-ec2-metadata-token": token} if token else {}


class AzureWatcher(MetadataWatcher):
    """Scheduled events that end this VM's processes. It never approves one, which would start it early."""

    endpoint_variable = "MUSTER_AZURE_METADATA_ENDPOINT"
    # A Freeze only pauses the VM for a few seconds.
    FATAL_EVENTS = ("Preempt", "Terminate", "Reboot", "Redeploy")
    # Failing hardware is announced days ahead; that is not yet a reason to stop.
    HORIZON_SECONDS = 900.0

    _vm_name: str | None = None

    def _poll(self) -> Notice | None:
        if not self._vm_name:
            self._vm_name = self._read("instance/compute/name?api-version=2021-02-01&format=text")
        notices = [
            Notice(f"Azure scheduled event ({event['EventType']})", self._seconds_left(event["NotBefore"]))
            for event in json.loads(self._read("scheduledevents?api-version=2020-07-01"))["Events"]
            # Every VM of an availability set is told of its neighbours' events too.
            if event["EventType"] in self.FATAL_EVENTS and self._vm_name in event["Resources"]
        ]
        soonest = min(notices, key=lambda notice: notice.seconds, default=None)
        return soonest if soonest and soonest.seconds <= self.HORIZON_SECONDS else None

    def _read(self, path: str) -> str:
        reply = self._request("GET", f"/metadata/{path}", {"Metadata": "true"})
        if reply is None:
            raise LookupError(f"there is no /metadata/{path}")
        return reply

    @staticmethod
    def _seconds_left(not_before: str) -> float:
        """NotBefore is blank once the event has started."""
        return _seconds_until(parsedate_to_datetime(not_before)) if not_before else 0.0


PLATFORMS: Mapping[str, Callable[[], Callable[[], Notice | None]]] = {
    "gce": GceWatcher,
    "aws": AwsWatcher,
    "azure": AzureWatcher,
}
