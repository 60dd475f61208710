"""A process's links, which all its comms share: one to each peer for each kind of memory.

A link, and a listener, are closed with the last comm that uses them.
"""

from __future__ import annotations

import contextlib
import hmac
import logging
import os
import queue
import secrets
import socket
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from .._deadlines import Timeout
from .._errors import MismatchError, describe
from .._exit import leave_at_exit
from . import _frames
from ._config import Config
from ._listeners import Endpoint, Lease, Listener, close_on_fork
from ._pipe import RECEIVER, SENDER, TIMEOUT, ControlSocket, Pipe

logger = logging.getLogger("distributed.comm.warpwire")

#: How long a TCP connect, and the first message after it, may take.
HANDSHAKE_SECONDS = 5
#: How long a peer is left alone after a link to it has failed or been refused.
BACKOFF_SECONDS = 30


class Transfer(NamedTuple):
    """One message's large frames, and the name of the receive queue that they go to."""

    receive_queue: str
    number: int
    frames: list[Any]
    delivered: Future[bool]


class ReceiveQueue(dict[tuple[int, str], list[Any]]):
    """The frames that links have delivered for a comm, by message number and kind of memory."""

    __hash__ = object.__hash__  # type: ignore[assignment]


class Outgoing:
    """A link to a peer."""

    def __init__(self) -> None:
        #: `None` ends the link.
        self.transfers: queue.SimpleQueue[Transfer | None] = queue.SimpleQueue()
        self.socket: socket.socket | None = None

    def end(self) -> None:
        self.transfers.put(None)
        if self.socket:
            shut_down(self.socket)


class Links:
    def __init__(self) -> None:
        self.process = os.getpid()
        self._lock = threading.Lock()
        self._secret = secrets.token_hex(16)
        self._listeners: dict[str, Listener] = {}
        self._receive_queues: weakref.WeakValueDictionary[str, ReceiveQueue] = (
            weakref.WeakValueDictionary()
        )
        self._outgoing: dict[tuple[Endpoint, str], Outgoing] = {}
        #: For each peer, how many open comms have sent to it.
        self._users: Counter[Endpoint] = Counter()
        #: Each accepted socket, and the endpoint that accepted it.
        self._accepted: dict[socket.socket, Endpoint] = {}
        self._incoming = 0
        self._backoff: dict[tuple[Endpoint, str], float] = {}
        self._threads: set[threading.Thread] = set()
        self._closed = self._was_full = False
        #: The latest comm's configuration, which incoming links use.
        self._config: Config

    def register(self, host: str, config: Config) -> tuple[Lease, str, ReceiveQueue]:
        """Returns a lease on a listener at `host`, and a new receive queue's name and itself."""
        name, receive_queue = secrets.token_hex(8), ReceiveQueue()
        with self._lock:
            self._config, self._receive_queues[name] = config, receive_queue
            if host not in self._listeners:
                listener = Listener(host, self._secret)
                start(self._accept_loop, listener)
                self._listeners[host] = listener
            return Lease(self._listeners[host]), name, receive_queue

    def send(
        self, lease: Lease, endpoint: Endpoint, kind: str, transfer: Transfer, config: Config
    ) -> None:
        """Queues `transfer` on a link. Its `delivered` becomes false if the comm must carry it."""
        key, now = (endpoint, kind), time.monotonic()
        with self._lock:
            self._backoff = {peer: end for peer, end in self._backoff.items() if end > now}
            barred = self._closed or lease.released
            if barred or (key not in self._outgoing and not self._start_link(key, config)):
                transfer.delivered.set_result(False)
                return
            if lease.peer is None:
                lease.peer = endpoint
                self._users[endpoint] += 1
            self._outgoing[key].transfers.put(transfer)

    def _start_link(self, key: tuple[Endpoint, str], config: Config) -> bool:
        """Starts a link, if there may be one. The caller holds the lock."""
        if key in self._backoff:
            return False
        if len(self._outgoing) >= config.max_links:
            if not self._was_full:
                logger.info("Large frames go by the stream, past warpwire.max-links")
            self._was_full = True
            return False
        link = Outgoing()
        self._threads.add(start(self._run_sender, key, link, config))
        self._outgoing[key] = link
        return True

    def _run_sender(self, key: tuple[Endpoint, str], link: Outgoing, config: Config) -> None:
        (endpoint, kind), sock = key, None
        try:
            sock = close_on_fork(socket.create_connection(endpoint[:2], HANDSHAKE_SECONDS))
            with self._lock:
                if self._outgoing.get(key) is not link:
                    return
                link.socket = sock
            sock.settimeout(config.timeout)
            control, memory = ControlSocket(sock), _frames.memory(kind, config.gpu)
            control.send_json([endpoint.secret, kind, config.window_bytes])
            if refusal := control.receive_json():
                raise ConnectionRefusedError(refusal)
            with self._pipe(control, SENDER, config.window_bytes, memory.device, config) as pipe:
                while self._send_next(key, link, (control, pipe, memory), config):
                    pass
        except Exception as error:
            with self._lock:
                if wanted := self._outgoing.get(key) is link:
                    self._backoff[key] = time.monotonic() + BACKOFF_SECONDS
            if wanted:
                # Ranks that disagree, as on their job key, will do so until the user acts.
                log = logger.warning if isinstance(error, MismatchError) else logger.info
                log(
                    "Large %s frames for %s go by the stream: %s",
                    kind,
                    endpoint.host,
                    describe(error),
                )
        finally:
            with self._lock:
                self._forget(key, link)
                self._threads.remove(threading.current_thread())
                if sock:
                    sock.close()
            while not link.transfers.empty():
                if transfer := link.transfers.get():
                    transfer.delivered.set_result(False)

    def _forget(self, key: tuple[Endpoint, str], link: Outgoing) -> None:
        """Removes `link`, unless a newer one has taken its place. The caller holds the lock."""
        if self._outgoing.get(key) is link:
            del self._outgoing[key]

    def _send_next(
        self,
        key: tuple[Endpoint, str],
        link: Outgoing,
        parts: tuple[ControlSocket, Pipe, _frames.Host | _frames.Gpu],
        config: Config,
    ) -> bool:
        """Sends the link's next transfer, and returns whether the link stays open."""
        try:
            transfer = link.transfers.get(timeout=config.idle_seconds)
        except queue.Empty:
            with self._lock:
                if link.transfers.empty():
                    self._forget(key, link)
                    return False
            return True
        if transfer is None:
            return False
        (control, pipe, memory), delivered = parts, False
        try:
            arrays = memory.flatten(transfer.frames)
            control.send_json(
                [transfer.receive_queue, transfer.number, [len(array) for array in arrays]]
            )
            pipe.send(arrays)
            delivered = control.receive_json()
        finally:
            transfer.delivered.set_result(delivered)
        return True

    def _accept_loop(self, listener: Listener) -> None:
        for event in listener.events():
            with self._lock:
                if isinstance(event, Lease):
                    if not self._release(listener, event):
                        return
                # Connections that have yet to send their handshake are bounded too.
                elif self._closed or len(self._accepted) > 2 * self._config.max_links:
                    event.close()
                else:
                    self._threads.add(start(self._run_receiver, event, self._config))
                    self._accepted[event] = listener.endpoint

    def _release(self, listener: Listener, lease: Lease) -> bool:
        """Closes all that only this lease held, and returns whether its listener stays open."""
        if lease not in listener.leases:
            return True
        listener.leases.remove(lease)
        if peer := lease.peer:
            self._users[peer] -= 1
            if not self._users[peer]:
                del self._users[peer]
                for key in [key for key in self._outgoing if key[0] == peer]:
                    self._outgoing.pop(key).end()
        if listener.leases:
            return True
        self._listeners.pop(listener.endpoint.host).close()
        for sock, endpoint in self._accepted.items():
            if endpoint == listener.endpoint:
                shut_down(sock)
        return False

    def _run_receiver(self, sock: socket.socket, config: Config) -> None:
        counted = False
        try:
            sock.settimeout(HANDSHAKE_SECONDS)
            control = ControlSocket(sock)
            secret, kind, window_bytes = control.receive_json(limit=256)
            if not hmac.compare_digest(secret, self._secret):
                return
            sock.settimeout(config.timeout)
            with self._lock:
                counted = self._incoming < config.max_links
                self._incoming += counted
            if not counted:
                control.send_json("it has warpwire.max-links already")
                return
            memory = _frames.memory(kind, config.gpu)
            control.send_json(None)
            with self._pipe(control, RECEIVER, window_bytes, memory.device, config) as pipe:
                while self._receive_next(kind, control, pipe, memory, config):
                    pass
        except Exception as error:
            logger.info("A link from a peer ended: %s", describe(error))
        finally:
            with self._lock:
                self._incoming -= counted
                del self._accepted[sock]
                sock.close()
                self._threads.remove(threading.current_thread())

    def _receive_next(
        self,
        kind: str,
        control: ControlSocket,
        pipe: Pipe,
        memory: _frames.Host | _frames.Gpu,
        config: Config,
    ) -> bool:
        # The sender closes an idle link. This deadline is for one whose host has vanished.
        control.socket.settimeout(config.idle_seconds + config.timeout)
        if not control.receive(1, socket.MSG_PEEK):
            return False
        control.socket.settimeout(config.timeout)
        name, number, sizes = control.receive_json()
        frames, arrays = memory.allocate(sizes)
        pipe.receive(arrays)
        if (receive_queue := self._receive_queues.get(name)) is not None:
            receive_queue[number, kind] = frames
        control.send_json(receive_queue is not None)
        return True

    @contextlib.contextmanager
    def _pipe(
        self, control: ControlSocket, rank: int, size: int, device: str, config: Config
    ) -> Any:
        options = config.options | {
            "device": device,
            "timeout": Timeout.set_by(TIMEOUT, config.timeout),
        }
        pipe = Pipe(control, rank, size, options)
        with pipe.comm:
            leave_at_exit(self)
            yield pipe

    def _leave(self, failure: str | None) -> None:
        """Ends the links' threads, which must not be in native code as the interpreter goes."""
        with self._lock:
            self._closed, threads = True, list(self._threads)
            while self._outgoing:
                self._outgoing.popitem()[1].end()
            for sock in self._accepted:
                shut_down(sock)
        deadline = time.monotonic() + HANDSHAKE_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


def shut_down(sock: socket.socket) -> None:
    """Wakes the socket's thread. The caller holds the lock, under which that thread closes it."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def start(target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="warpwire-dask", daemon=True)
    thread.start()
    return thread


_by_process: dict[int, Links] = {}


def of_this_process() -> Links:
    """Returns this process's links. A forked child lacks its parent's threads, so starts afresh."""
    return _by_process.get(os.getpid()) or _by_process.setdefault(os.getpid(), Links())
