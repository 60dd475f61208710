"""A process's pipes, which all its comms share: one to each peer for each kind of memory.

A link, and a door, go with the last comm that uses them.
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
from ._doors import Door, Lease, Listener, private
from ._pipe import RECEIVER, SENDER, TIMEOUT, Line, Pipe

logger = logging.getLogger("distributed.comm.warpwire")

#: How long a dial, and a caller's first letter, may take.
GREETING_SECONDS = 5
#: How long a peer is left alone after a link to it has failed or been refused.
REST_SECONDS = 30


class Parcel(NamedTuple):
    """One message's large frames, for the inbox of one comm."""

    inbox: str
    number: int
    frames: list[Any]
    delivered: Future[bool]


class Inbox(dict[tuple[int, str], list[Any]]):
    """What has come for a comm, by its message's number and its kind of memory."""

    __hash__ = object.__hash__  # type: ignore[assignment]


class Outgoing:
    """A link to a peer."""

    def __init__(self) -> None:
        #: `None` ends the link.
        self.parcels: queue.SimpleQueue[Parcel | None] = queue.SimpleQueue()
        self.socket: socket.socket | None = None

    def end(self) -> None:
        self.parcels.put(None)
        if self.socket:
            hang_up(self.socket)


class Links:
    def __init__(self) -> None:
        self.process = os.getpid()
        self._lock = threading.Lock()
        self._secret = secrets.token_hex(16)
        self._listeners: dict[str, Listener] = {}
        self._inboxes: weakref.WeakValueDictionary[str, Inbox] = weakref.WeakValueDictionary()
        self._outgoing: dict[tuple[Door, str], Outgoing] = {}
        #: For each peer, how many open comms have sent to it.
        self._users: Counter[Door] = Counter()
        #: Each caller's socket, and the door that it came by.
        self._callers: dict[socket.socket, Door] = {}
        self._incoming = 0
        self._resting: dict[tuple[Door, str], float] = {}
        self._threads: set[threading.Thread] = set()
        self._closed = self._was_full = False
        #: The latest comm's, which calls at the doors are served by.
        self._config: Config

    def register(self, host: str, config: Config) -> tuple[Lease, str, Inbox]:
        """For a comm whose local address is `host`: a door there, and an inbox with its name."""
        name, inbox = secrets.token_hex(8), Inbox()
        with self._lock:
            self._config, self._inboxes[name] = config, inbox
            if host not in self._listeners:
                listener = Listener(host, self._secret)
                start(self._answer, listener)
                self._listeners[host] = listener
            return Lease(self._listeners[host]), name, inbox

    def send(self, lease: Lease, door: Door, kind: str, parcel: Parcel, config: Config) -> None:
        """Settles `parcel.delivered`: with false if the comm must carry it itself."""
        key, now = (door, kind), time.monotonic()
        with self._lock:
            self._resting = {peer: end for peer, end in self._resting.items() if end > now}
            barred = self._closed or lease.released
            if barred or (key not in self._outgoing and not self._dial(key, config)):
                parcel.delivered.set_result(False)
                return
            if lease.peer is None:
                lease.peer = door
                self._users[door] += 1
            self._outgoing[key].parcels.put(parcel)

    def _dial(self, key: tuple[Door, str], config: Config) -> bool:
        """Starts a link, if there may be one. The caller holds the lock."""
        if key in self._resting:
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

    def _run_sender(self, key: tuple[Door, str], link: Outgoing, config: Config) -> None:
        (door, kind), sock = key, None
        try:
            sock = private(socket.create_connection(door[:2], GREETING_SECONDS))
            with self._lock:
                if self._outgoing.get(key) is not link:
                    return
                link.socket = sock
            sock.settimeout(config.timeout)
            line, memory = Line(sock), _frames.memory(kind, config.gpu)
            line.tell([door.secret, kind, config.window_bytes])
            if refusal := line.hear():
                raise ConnectionRefusedError(refusal)
            with self._pipe(line, SENDER, config.window_bytes, memory.device, config) as pipe:
                while self._send_next(key, link, (line, pipe, memory), config):
                    pass
        except Exception as error:
            with self._lock:
                if wanted := self._outgoing.get(key) is link:
                    self._resting[key] = time.monotonic() + REST_SECONDS
            if wanted:
                # Ranks that disagree, as on their job key, will do so until the user acts.
                log = logger.warning if isinstance(error, MismatchError) else logger.info
                log("Large %s frames for %s go by the stream: %s", kind, door.host, describe(error))
        finally:
            with self._lock:
                self._forget(key, link)
                self._threads.remove(threading.current_thread())
                if sock:
                    sock.close()
            while not link.parcels.empty():
                if parcel := link.parcels.get():
                    parcel.delivered.set_result(False)

    def _forget(self, key: tuple[Door, str], link: Outgoing) -> None:
        """A newer link may have taken its place. The caller holds the lock."""
        if self._outgoing.get(key) is link:
            del self._outgoing[key]

    def _send_next(
        self,
        key: tuple[Door, str],
        link: Outgoing,
        means: tuple[Line, Pipe, _frames.Host | _frames.Gpu],
        config: Config,
    ) -> bool:
        """Whether the link goes on."""
        try:
            parcel = link.parcels.get(timeout=config.idle_seconds)
        except queue.Empty:
            with self._lock:
                if link.parcels.empty():
                    self._forget(key, link)
                    return False
            return True
        if parcel is None:
            return False
        (line, pipe, memory), delivered = means, False
        try:
            arrays = memory.flatten(parcel.frames)
            line.tell([parcel.inbox, parcel.number, [len(array) for array in arrays]])
            pipe.send(arrays)
            delivered = line.hear()
        finally:
            parcel.delivered.set_result(delivered)
        return True

    def _answer(self, listener: Listener) -> None:
        for event in listener.events():
            with self._lock:
                if isinstance(event, Lease):
                    if not self._release(listener, event):
                        return
                # Callers that have yet to speak are bounded too.
                elif self._closed or len(self._callers) > 2 * self._config.max_links:
                    event.close()
                else:
                    self._threads.add(start(self._run_receiver, event, self._config))
                    self._callers[event] = listener.door

    def _release(self, listener: Listener, lease: Lease) -> bool:
        """Ends all that only this lease held, and says whether its door stays."""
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
        self._listeners.pop(listener.door.host).close()
        for sock, door in self._callers.items():
            if door == listener.door:
                hang_up(sock)
        return False

    def _run_receiver(self, sock: socket.socket, config: Config) -> None:
        counted = False
        try:
            sock.settimeout(GREETING_SECONDS)
            line = Line(sock)
            secret, kind, window_bytes = line.hear(limit=256)
            if not hmac.compare_digest(secret, self._secret):
                return
            sock.settimeout(config.timeout)
            with self._lock:
                counted = self._incoming < config.max_links
                self._incoming += counted
            if not counted:
                line.tell("it has warpwire.max-links already")
                return
            memory = _frames.memory(kind, config.gpu)
            line.tell(None)
            with self._pipe(line, RECEIVER, window_bytes, memory.device, config) as pipe:
                while self._receive_next(kind, line, pipe, memory, config):
                    pass
        except Exception as error:
            logger.info("A link from a peer ended: %s", describe(error))
        finally:
            with self._lock:
                self._incoming -= counted
                del self._callers[sock]
                sock.close()
                self._threads.remove(threading.current_thread())

    def _receive_next(
        self, kind: str, line: Line, pipe: Pipe, memory: _frames.Host | _frames.Gpu, config: Config
    ) -> bool:
        # The sender closes an idle link. This deadline is for one whose host has vanished.
        line.socket.settimeout(config.idle_seconds + config.timeout)
        if not line.receive(1, socket.MSG_PEEK):
            return False
        line.socket.settimeout(config.timeout)
        name, number, sizes = line.hear()
        arrays = memory.allocate(sizes)
        pipe.receive(arrays)
        if (inbox := self._inboxes.get(name)) is not None:
            inbox[number, kind] = [memory.deliver(array) for array in arrays]
        line.tell(inbox is not None)
        return True

    @contextlib.contextmanager
    def _pipe(self, line: Line, rank: int, size: int, device: str, config: Config) -> Any:
        options = config.options | {
            "device": device,
            "timeout": Timeout.set_by(TIMEOUT, config.timeout),
        }
        pipe = Pipe(line, rank, size, options)
        with pipe.comm:
            leave_at_exit(self)
            yield pipe

    def _leave(self, failure: str | None) -> None:
        """Ends the links' threads, which must not be in native code as the interpreter goes."""
        with self._lock:
            self._closed, threads = True, list(self._threads)
            while self._outgoing:
                self._outgoing.popitem()[1].end()
            for sock in self._callers:
                hang_up(sock)
        deadline = time.monotonic() + GREETING_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))


def hang_up(sock: socket.socket) -> None:
    """The caller holds the lock, under which the socket's own thread closes it."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def start(target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="warpwire-dask", daemon=True)
    thread.start()
    return thread


_by_process: dict[int, Links] = {}


def of_this_process() -> Links:
    """A forked child has none of its parent's threads, and so starts afresh."""
    return _by_process.get(os.getpid()) or _by_process.setdefault(os.getpid(), Links())
