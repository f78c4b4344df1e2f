"""Starts Python scripts by forking a process that has the runtime imported already.

Imports are most of a short rank's life, and one test needs hundreds of ranks. A framework's take
many seconds, and the server can do those too.
"""

import atexit
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time


class ForkServer:
    def __init__(self, env, python=(sys.executable, "-S"), imports=""):
        self._link, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with far:
            self._server = subprocess.Popen([*python, __file__, imports], env=env, stdin=far)

    def ask(self, request, descriptors=()):
        socket.send_fds(self._link, [json.dumps(request).encode()], descriptors)
        return json.loads(self._link.recv(100))

    def popen(self, command, *, env, stdin, stdout, stderr, pass_fds):
        """Stands in for `subprocess.Popen` of `python -S SCRIPT ARGUMENTS`."""
        request = {"argv": command[2:], "env": env, "numbers": [1, 2, *pass_fds]}
        return ForkedChild(self, self.ask(request, [stdout.fileno(), stderr.fileno(), *pass_fds]))

    def close(self):
        self._link.close()
        self._server.wait()


class ForkedChild:
    stdin = None

    def __init__(self, server, pid):
        self._server, self.pid, self._code = server, pid, None

    def poll(self):
        if self._code is None:
            self._code = self._server.ask({"poll": self.pid})
        return self._code

    def wait(self, timeout=60):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            assert time.monotonic() < deadline, f"process {self.pid} is still running after {timeout} s"
            time.sleep(0.005)
        return self._code

    def send_signal(self, number):
        # Only `poll` reaps the child, so until then the id cannot be anyone else's.
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def serve():
    """Returns only in a child, with the request that it was forked for."""
    link = socket.socket(fileno=0)
    while True:
        data, descriptors, *_ = socket.recv_fds(link, 1 << 20, 16)
        if not data:
            sys.exit()
        request = json.loads(data)
        if "poll" in request:
            pid, status = os.waitpid(request["poll"], os.WNOHANG)
            reply = os.waitstatus_to_exitcode(status) if pid else None
        elif (reply := os.fork()) == 0:
            link.detach()
            return request, descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        link.send(json.dumps(reply).encode())


def become(request, descriptors):
    # Moved out of the way first, since a number that is wanted may be one that was received.
    parked = [os.dup2(descriptor, 900 + index) for index, descriptor in enumerate(descriptors)]
    os.closerange(3, 900)
    for descriptor, number in zip(parked, request["numbers"], strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.update(request["env"])
    sys.argv = request["argv"]
    runpy.run_path(sys.argv[0], run_name="__main__")


def become_and_exit_quickly(request, descriptors):
    """Unloading a framework takes longer than a tiny model's training."""
    code = 0
    try:
        become(request, descriptors)
    except SystemExit as stop:
        code = stop.code
    atexit._run_exitfuncs()
    os._exit(code)


if __name__ == "__main__":
    import gc
    import pkgutil  # noqa: F401 (run_path imports it)

    import muster_runtime.handler  # noqa: F401

    imports = sys.argv[1]
    exec(imports)
    gc.freeze()  # or every child's exit would walk, and so copy, all that was imported
    (become_and_exit_quickly if imports else become)(*serve())
