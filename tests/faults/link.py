"""A network link on loopback that can be cut."""

import socket
import threading
from contextlib import suppress


class Link:
    def __init__(self, port):
        self._port, self._sockets, self._whole = port, [], True
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._whole = False
        while self._sockets:
            _hang_up(self._sockets.pop())

    def mend(self):
        self._whole = True

    def close(self):
        self.cut()
        _hang_up(self._listener)

    def _accept(self):
        with suppress(OSError), self._listener:
            while True:
                near, far = self._listener.accept()[0], socket.socket()
                self._sockets = [each for each in self._sockets if each.fileno() >= 0] + [near, far]
                if self._whole and far.connect_ex(("127.0.0.1", self._port)) == 0:
                    for ends in ((near, far), (far, near)):
                        ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        threading.Thread(target=_pump, args=ends, daemon=True).start()
                else:
                    near.close()
                    far.close()


def _pump(source, target):
    with suppress(OSError), source:
        while data := source.recv(1 << 16):
            target.sendall(data)
    _hang_up(target)


def _hang_up(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
