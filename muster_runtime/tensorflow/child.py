"""The process behind `Server`, run by its path so that it needs only TensorFlow.

Standard input is a socket. It brings one framed ServerDef and takes back one line of JSON.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import sys
from typing import Any


def start_server(definition: bytes, encoding: str) -> Any:
    import tensorflow as tf
    from google.protobuf import json_format  # type: ignore[import-untyped, unused-ignore]

    server_def = tf.train.ServerDef()
    if encoding == "json":
        json_format.Parse(definition, server_def)
    else:
        server_def.ParseFromString(definition)
    return tf.distribute.Server(server_def)


def main() -> None:
    # The parent decides when to stop, even if a signal is sent to the whole process group.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    link = socket.socket(fileno=0).makefile("rwb")
    definition = link.read(int.from_bytes(link.read(4), "big"))
    try:
        server = start_server(definition, sys.argv[1])
        reply = {"target": server.target}
    except Exception as error:
        reply = {"error": f"{type(error).__name__}: {error}"}
    try:
        link.write(json.dumps(reply).encode() + b"\n")
        link.flush()
        link.read()  # ends when the parent does, however it goes
    finally:
        os._exit(0)  # a started server cannot be shut down


if __name__ == "__main__":
    main()
