"""A process's pipes, which all its comms share: one to each peer for each kind of memory."""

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
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from .._errors import MismatchError, describe
from .._exit import leave_at_exit
from . import _frames
from ._config import Config
from ._pipe import RECEIVER, SENDER, Line, Pipe

logger = logging.getLogger("distributed.comm.warpwire")

#: How long a dial, and a caller's first letter, may take.
GREETING_SECONDS = 5
#: How long a peer is left alone after a link to it has failed or been refused.
REST_SECONDS = 30


class Door(NamedTuple):
    """Where a process takes links. A comm's handshake tells the peer."""

    host: str
    port: int
    secret: str


class Parcel(NamedTuple):
    """One message's large frames, for the inbox of one comm."""

    inbox: str
    number: int
    frames: list[Any]
    delivered: Future[bool]


class Inbox(dict[tuple[int, str], list[Any]]):
    """What has come for a comm, by its message's number and its kind of memory."""

    __hash__ = object.__hash__  # type: ignore[assignment]


class Links:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._secret = secrets.token_hex(16)
        self._doors: dict[str, Door] = {}
        self._inboxes: weakref.WeakValueDictionary[str, Inbox] = weakref.WeakValueDictionary()
        self._outgoing: dict[tuple[Door, str], queue.SimpleQueue[Parcel | None]] = {}
        self._incoming = 0
        self._resting: dict[tuple[Door, str], float] = {}
        self._busy: dict[threading.Thread, socket.socket | None] = {}
        self._closed = False
        #: The latest comm's, which calls at the doors are served by.
        self._config: Config

    def register(self, host: str, config: Config) -> tuple[Door, str, Inbox]:
        """For a comm whose local address is `host`: a door there, and an inbox with its name."""
        name, inbox = secrets.token_hex(8), Inbox()
        with self._lock:
            self._config, self._inboxes[name] = config, inbox
            if host not in self._doors:
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                listener = socket.create_server((host, 0), family=family)
                self._doors[host] = Door(host, listener.getsockname()[1], self._secret)
                start(self._answer, listener)
            return self._doors[host], name, inbox

    def send(self, door: Door, kind: str, parcel: Parcel, config: Config) -> None:
        """Settles `parcel.delivered`: with false if the comm must carry it itself."""
        key, now = (door, kind), time.monotonic()
        with self._lock:
            self._resting = {peer: end for peer, end in self._resting.items() if end > now}
            if key not in self._outgoing:
                if self._closed or key in self._resting or len(self._outgoing) >= config.max_links:
                    parcel.delivered.set_result(False)
                    return
                self._outgoing[key] = queue.SimpleQueue()
                self._busy[start(self._run_sender, door, kind, config)] = None
            self._outgoing[key].put(parcel)

    def _run_sender(self, door: Door, kind: str, config: Config) -> None:
        key = door, kind
        with self._lock:
            parcels = self._outgoing[key]
        try:
            with socket.create_connection((door.host, door.port), GREETING_SECONDS) as sock:
                line = self._enlist(sock, config)
                memory = _frames.memory(kind, config.gpu)
                line.tell([door.secret, kind, config.window_bytes])
                if refusal := line.hear():
                    raise ConnectionRefusedError(refusal)
                with self._pipe(line, SENDER, config.window_bytes, memory.device, config) as pipe:
                    while self._send_next(key, parcels, (line, pipe, memory), config):
                        pass
        except Exception as error:
            # Ranks that disagree, as on their job key, will do so until the user acts.
            log = logger.warning if isinstance(error, MismatchError) else logger.info
            log("Large %s frames for %s go by the stream: %s", kind, door.host, describe(error))
            with self._lock:
                self._resting[key] = time.monotonic() + REST_SECONDS
        finally:
            with self._lock:
                if self._outgoing.get(key) is parcels:
                    del self._outgoing[key]
                del self._busy[threading.current_thread()]
            while not parcels.empty():
                if parcel := parcels.get():
                    parcel.delivered.set_result(False)

    def _send_next(
        self,
        key: tuple[Door, str],
        parcels: queue.SimpleQueue[Parcel | None],
        link: tuple[Line, Pipe, _frames.Host | _frames.Gpu],
        config: Config,
    ) -> bool:
        """Whether the link goes on."""
        try:
            parcel = parcels.get(timeout=config.idle_seconds)
        except queue.Empty:
            with self._lock:
                if parcels.empty():
                    del self._outgoing[key]
                    return False
            return True
        if parcel is None:
            return False
        (line, pipe, memory), delivered = link, False
        try:
            arrays = memory.flatten(parcel.frames)
            line.tell([parcel.inbox, parcel.number, [len(array) for array in arrays]])
            pipe.send(arrays)
            delivered = line.hear()
        finally:
            parcel.delivered.set_result(delivered)
        return True

    def _answer(self, listener: socket.socket) -> None:
        while True:
            try:
                sock, _ = listener.accept()
            except OSError:
                # Out of descriptors, for now.
                time.sleep(1)
                continue
            with self._lock:
                # Callers that have yet to speak are bounded too.
                if self._closed or len(self._busy) > 3 * self._config.max_links:
                    sock.close()
                else:
                    self._busy[start(self._run_receiver, sock, self._config)] = sock

    def _run_receiver(self, sock: socket.socket, config: Config) -> None:
        counted = False
        try:
            with sock:
                sock.settimeout(GREETING_SECONDS)
                secret, kind, window_bytes = Line(sock).hear(limit=256)
                if not hmac.compare_digest(secret, self._secret):
                    return
                line = self._enlist(sock, config)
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
                del self._busy[threading.current_thread()]

    def _receive_next(
        self, kind: str, line: Line, pipe: Pipe, memory: _frames.Host | _frames.Gpu, config: Config
    ) -> bool:
        # The sender closes an idle link. This deadline is for one whose host has vanished.
        line.socket.settimeout(config.idle_seconds + config.timeout)
        if not line.socket.recv(1, socket.MSG_PEEK):
            return False
        line.socket.settimeout(config.timeout)
        name, number, sizes = line.hear()
        arrays = memory.allocate(sizes)
        pipe.receive(arrays)
        if (inbox := self._inboxes.get(name)) is not None:
            inbox[number, kind] = [memory.deliver(array) for array in arrays]
        line.tell(inbox is not None)
        return True

    def _enlist(self, sock: socket.socket, config: Config) -> Line:
        sock.settimeout(config.timeout)
        with self._lock:
            if self._closed:
                raise ConnectionAbortedError("the process is exiting")
            self._busy[threading.current_thread()] = sock
        return Line(sock)

    @contextlib.contextmanager
    def _pipe(self, line: Line, rank: int, size: int, device: str, config: Config) -> Any:
        options = config.options | {"device": device, "timeout": config.timeout}
        pipe = Pipe(line, rank, size, options)
        with pipe.comm:
            leave_at_exit(self)
            yield pipe

    def _leave(self, failure: str | None) -> None:
        """Ends the links' threads, which must not be in native code as the interpreter goes."""
        with self._lock:
            self._closed, busy = True, dict(self._busy)
            for parcels in self._outgoing.values():
                parcels.put(None)
        for sock in filter(None, busy.values()):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        deadline = time.monotonic() + GREETING_SECONDS
        for thread in busy:
            thread.join(max(0, deadline - time.monotonic()))


def start(target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="warpwire-dask", daemon=True)
    thread.start()
    return thread


_by_process: dict[int, Links] = {}


def of_this_process() -> Links:
    """A forked child has none of its parent's threads, and so starts afresh."""
    return _by_process.get(os.getpid()) or _by_process.setdefault(os.getpid(), Links())
