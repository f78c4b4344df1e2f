"""A loopback stand-in for the clouds' metadata services, as strict about headers as they are."""

import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

GCE_PREEMPTED = "/computeMetadata/v1/instance/preempted"
GCE_MAINTENANCE = "/computeMetadata/v1/instance/maintenance-event"
AWS_ACTION = "/latest/meta-data/spot/instance-action"
AZURE_EVENTS = "/metadata/scheduledevents?api-version=2020-07-01"
AZURE_NAME = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"
AWS_TOKEN = "a-session-token"


class MetadataService(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Request)
        self.address = f"127.0.0.1:{self.server_port}"
        self.requests = []
        self.imds_v1_only = False
        self.pages = {GCE_PREEMPTED: "FALSE", GCE_MAINTENANCE: "NONE", AZURE_NAME: "trainer_0"}
        self.schedule_on_azure()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def interrupt_on_aws(self, seconds):
        moment = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + seconds))
        self.pages[AWS_ACTION] = json.dumps({"action": "terminate", "time": moment})

    def schedule_on_azure(self, *events):
        """Each event is a type, a VM, and the seconds until it starts or None if it has."""
        listed = [
            {
                "EventType": kind,
                "Resources": [machine],
                "EventStatus": "Started" if seconds is None else "Scheduled",
                "NotBefore": "" if seconds is None else formatdate(time.time() + seconds, usegmt=True),
            }
            for kind, machine, seconds in events
        ]
        self.pages[AZURE_EVENTS] = json.dumps({"DocumentIncarnation": 1, "Events": listed})


class Request(BaseHTTPRequestHandler):
    def do_PUT(self):
        self.server.requests.append(("PUT", self.path))
        asked = self.path == "/latest/api/token" and "X-aws-ec2-metadata-token-ttl-seconds" in self.headers
        self.answer(*((200, AWS_TOKEN) if asked and not self.server.imds_v1_only else (403, "")))

    def do_GET(self):
        self.server.requests.append(("GET", self.path))
        if not self.has_vendors_header():
            self.answer(401, "")
        elif self.path in self.server.pages:
            self.answer(200, self.server.pages[self.path])
        else:
            self.answer(404, "")

    def has_vendors_header(self):
        if self.path.startswith("/computeMetadata/"):
            return self.headers["Metadata-Flavor"] == "Google"
        if self.path.startswith("/latest/"):
            return self.server.imds_v1_only or self.headers["X-aws-ec2-metadata-token"] == AWS_TOKEN
        return self.headers["Metadata"] == "true"

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
