"""The TCP listeners at which a process accepts links. Each lasts as long as its comms."""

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
#: Keeps a wake-up socket open during a write. It is reentrant, since finalizers write too.
_wake_lock = threading.RLock()


def close_on_fork(sock: socket.socket) -> socket.socket:
    """Keeps a socket from forked children, whose copies would hide its end from the peer."""
    _sockets.add(sock)
    return sock


def _close_in_child() -> None:
    global _wake_lock
    _wake_lock = threading.RLock()
    for sock in list(_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_in_child)


class Endpoint(NamedTuple):
    """Where a process accepts links. A comm's handshake sends it to the peer."""

    host: str
    port: int
    secret: str


class Listener:
    """The listening socket of an endpoint, and the leases on it."""

    def __init__(self, host: str, secret: str) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._socket = close_on_fork(socket.create_server((host, 0), family=family))
        self._wake_reader, self._wake_writer = map(close_on_fork, socket.socketpair())
        for sock in self._socket, self._wake_reader, self._wake_writer:
            sock.setblocking(False)
        self.endpoint = Endpoint(host, self._socket.getsockname()[1], secret)
        self.leases: set[Lease] = set()
        self._released: deque[Lease] = deque()

    def events(self) -> Iterator[socket.socket | Lease]:
        """Yields each accepted connection, and each lease that has been released."""
        with selectors.PollSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            selector.register(self._wake_reader, selectors.EVENT_READ)
            while True:
                selector.select()
                with contextlib.suppress(BlockingIOError):
                    self._wake_reader.recv(4096)
                while self._released:
                    yield self._released.popleft()
                try:
                    yield close_on_fork(self._socket.accept()[0])
                except (BlockingIOError, ConnectionError):
                    pass
                except OSError:
                    # Out of descriptors, for now.
                    time.sleep(1)

    def note_release(self, lease: Lease) -> None:
        self._released.append(lease)
        with _wake_lock, contextlib.suppress(OSError):
            self._wake_writer.send(b".")

    def close(self) -> None:
        with _wake_lock:
            for sock in self._socket, self._wake_reader, self._wake_writer:
                sock.close()


class Lease:
    """A comm's reference to its own listener, and to the links to its peer's endpoint."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self.endpoint = listener, listener.endpoint
        #: The peer's endpoint, once the comm has sent there.
        self.peer: Endpoint | None = None
        self.released = False
        listener.leases.add(self)

    def release(self) -> None:
        """Has the listener's thread release it, since a finalizer can call this under any lock."""
        if not self.released:
            self.released = True
            self._listener.note_release(self)
