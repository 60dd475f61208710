"""The listeners at which a process takes links. Each lasts as long as the comms that name it."""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
#: Keeps a bell from being closed while it is rung. The garbage collector can ring under it.
_ringing = threading.RLock()


def private(sock: socket.socket) -> socket.socket:
    """Keeps a socket from forked children, whose copies would hide its end from the peer."""
    _sockets.add(sock)
    return sock


def _close_in_child() -> None:
    global _ringing
    _ringing = threading.RLock()
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_in_child)


class Door(NamedTuple):
    """Where a process takes links. A comm's handshake tells the peer."""

    host: str
    port: int
    secret: str


class Listener:
    """A door's socket, and the leases on it."""

    def __init__(self, host: str, secret: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = private(socket.create_server((host, 0), family=family))
        self._bell, self._pull = map(private, socket.socketpair())
        for sock in self._socket, self._bell, self._pull:
            sock.setblocking(False)
        self.door = Door(host, self._socket.getsockname()[1], secret)
        self.leases: set[Lease] = set()
        self._released: deque[Lease] = deque()

    def events(self) -> Iterator[socket.socket | Lease]:
        """Each caller, and each lease that has been released."""
        with selectors.PollSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            selector.register(self._bell, selectors.EVENT_READ)
            while True:
                selector.select()
                with contextlib.suppress(BlockingIOError):
                    self._bell.recv(4096)
                while self._released:
                    yield self._released.popleft()
                try:
                    yield private(self._socket.accept()[0])
                except (BlockingIOError, ConnectionError):
                    pass
                except OSError:
                    # Out of descriptors, for now.
                    time.sleep(1)

    def note_release(self, lease: Lease) -> None:
        self._released.append(lease)
        with _ringing, contextlib.suppress(OSError):
            self._pull.send(b".")

    def close(self) -> None:
        with _ringing:
            for sock in self._socket, self._bell, self._pull:
                sock.close()


class Lease:
    """A comm's hold on its own door, and on the links to its peer's."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self.door = listener, listener.door
        #: The peer's, once the comm has sent there.
        self.peer: Door | None = None
        self.released = False
        listener.leases.add(self)

    def release(self) -> None:
        """The door's thread does the work, since a finalizer can call this under any lock."""
        if not self.released:
            self.released = True
            self._listener.note_release(self)
