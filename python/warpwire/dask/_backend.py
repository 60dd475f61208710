"""The protocol `warpwire://`: a TCP stream for order and small frames, and links for the rest."""

from __future__ import annotations

import asyncio
import functools
import itertools
import os
import sys
import weakref
from concurrent.futures import Future
from typing import Any

from distributed.comm import tcp
from distributed.comm.core import CommClosedError
from distributed.comm.utils import from_frames, to_frames
from distributed.utils import nbytes
from tornado.iostream import IOStream, StreamClosedError

from . import _config, _frames, _links, _wire
from ._listeners import Endpoint, Lease

PREFIX = "warpwire://"
SCALARS = bool, int, float, type(None)


class Comm(tcp.TCP):
    """A Dask connection over `warpwire://`, in place of `distributed.comm.tcp.TCP`.

    A link delivers a message's large frames first, and the stream then says where they go. So a
    read never waits for a link, and what a link fails to deliver can go by the stream.
    """

    def __init__(
        self, stream: IOStream, local_addr: str, peer_addr: str, deserialize: bool = True
    ) -> None:
        super().__init__(stream, local_addr, peer_addr, deserialize)
        self._config, self._links = _config.read(), _links.of_this_process()
        host = stream.socket.getsockname()[0]
        self._lease, self._name, self._receive_queue = self._links.register(host, self._config)
        weakref.finalize(self, self._lease.release).atexit = False
        stream.set_close_callback(functools.partial(_on_close, weakref.ref(self), self._lease))
        self._writing, self._reader = asyncio.Lock(), _wire.Reader()
        self._sent, self._received = itertools.count(), itertools.count()
        self._delivery: asyncio.Future[bool] | None = None

    def handshake_info(self) -> dict[str, Any]:
        """Returns TCP's handshake, plus the endpoint, receive queue and CUDA support for links."""
        # A comm that only forwards, as the scheduler's do, must never need a GPU.
        cuda = self.deserialize and _frames.has_cupy()
        return super().handshake_info() | {
            "warpwire": [list(self._lease.endpoint), self._name, cuda]
        }

    async def write(self, msg: Any, serializers: Any = None, on_error: str = "message") -> int:
        """Sends `msg`, with its large and CUDA frames through links, and returns its size in bytes.

        Raises `CommClosedError` if the comm is closed, or in a forked child.
        """
        async with self._writing:
            self._open()
            peer = self.remote_info.get("warpwire")
            with_cuda = serializers is None and peer and peer[2] and _frames.has_cupy()
            preferred = ("cuda", "dask", "pickle") if with_cuda else serializers
            frames = await self._serialize(msg, preferred, on_error)
            try:
                number = next(self._sent)
                carried: dict[int, str] = {}
                on_gpu = any(map(_frames.on_gpu, frames))
                if on_gpu and not await self._carry(number, "cuda", frames, carried):
                    on_host = [name for name in preferred or () if name != "cuda"]
                    frames = await self._serialize(msg, on_host or None, on_error)
                await self._carry(number, "cpu", frames, carried)
                size = _wire.write(self._open(), frames, carried)
            except BaseException as error:
                self._fail(error)
                raise
        return size + sum(nbytes(frames[index]) for index in carried)

    async def _serialize(self, msg: Any, serializers: Any, on_error: str) -> list[Any]:
        options = self.handshake_options
        frames: list[Any] = await to_frames(
            msg,
            allow_offload=self.allow_offload and not _is_short(msg),
            serializers=serializers,
            on_error=on_error,
            context={"sender": self.local_info, "recipient": self.remote_info, **options},
            # Only compressors need shards, and joining them again would be a copy.
            frame_split_size=self.max_shard_size if options.get("compression") else sys.maxsize,
        )
        return frames

    async def _carry(
        self, number: int, kind: str, frames: list[Any], carried: dict[int, str]
    ) -> bool:
        """Has a link deliver the frames of one kind, and if it does, adds them to `carried`."""
        least = self._config.min_frame_bytes
        indices = [
            index
            for index, frame in enumerate(frames)
            if (
                kind == "cuda"
                if _frames.on_gpu(frame)
                else kind == "cpu" and nbytes(frame) >= least
            )
        ]
        if not indices or "warpwire" not in self.remote_info:
            return False
        endpoint, receive_queue, takes_cuda = self.remote_info["warpwire"]
        if kind == "cuda" and not takes_cuda:
            return False
        transfer = _links.Transfer(
            receive_queue, number, [frames[index] for index in indices], Future()
        )
        # The link completes it whatever becomes of this comm, so it cannot be cancelled.
        transfer.delivered.set_running_or_notify_cancel()
        self._open()
        self._links.send(self._lease, Endpoint(*endpoint), kind, transfer, self._config)
        self._delivery = asyncio.wrap_future(transfer.delivered)
        try:
            delivered = await self._delivery
        except asyncio.CancelledError:
            self._open()
            raise
        carried.update(dict.fromkeys(indices if delivered else [], kind))
        return delivered

    async def read(self, deserializers: Any = None) -> Any:
        """Returns the next message.

        Raises `CommClosedError` if the comm is closed, the peer speaks another protocol, or in a
        forked child.
        """
        stream = self._open(reading=True)
        try:
            frames = await self._reader.read(stream)
        except BaseException as error:
            self._fail(error)
            raise
        number = next(self._received)
        if self._receive_queue:
            arrived = {
                kind: iter(self._receive_queue.pop((number, kind), ())) for kind in _wire.VIA_LINK
            }
            frames = [next(arrived[one]) if isinstance(one, str) else one for one in frames]
        try:
            return await from_frames(frames, self.deserialize, deserializers, self.allow_offload)
        except EOFError as error:
            self.abort()
            raise CommClosedError("aborted stream on truncated data") from error

    def closed(self) -> bool:
        """Returns whether it has ended. The peer's end counts once its messages have been read."""
        return self._closed and (self.stream is None or not self._reader.ahead)

    def close(self) -> Any:
        """Closes the comm, after a write that is under way has finished. Await the result."""
        if not self._writing.locked():
            self._release()
            return super().close()

        async def after_writing() -> None:
            async with self._writing:
                closing = super(Comm, self).close()
            self._release()
            await closing

        return asyncio.ensure_future(after_writing())

    def abort(self) -> None:
        """Closes the comm at once, and ends a write that is waiting for a link."""
        super().abort()
        self._release()
        if self._delivery and not self._delivery.done():
            self._delivery.cancel()

    def _release(self) -> None:
        self._receive_queue.clear()
        self._lease.release()

    def _open(self, reading: bool = False) -> IOStream:
        """Returns the stream, or raises. What the peer sent before it closed can still be read."""
        if self._links.process != os.getpid():
            raise CommClosedError(f"in {self}: a forked child cannot use its parent's comm")
        if self.stream is None or (not reading and self.stream.closed()):
            raise CommClosedError(f"in {self}: the comm is closed")
        return self.stream

    def _fail(self, error: BaseException) -> None:
        """Aborts the comm, since part of a message may have crossed the stream."""
        self.abort()
        if isinstance(error, StreamClosedError):
            tcp.convert_stream_closed_error(self, error)


def _is_short(msg: Any) -> bool:
    """Whether `msg` is plainly too short for another thread. Dask's own estimate takes longer."""
    if type(msg) is not dict or len(msg) > 16:
        return False
    for value in msg.values():
        if not (
            len(value) < _wire.SHORT if type(value) in (str, bytes) else type(value) in SCALARS
        ):
            return False
    return True


def _on_close(owner: weakref.ref[Comm], lease: Lease) -> None:
    """Runs when either end closes the stream. The receive queue can still be read."""
    if comm := owner():
        comm._closed = True
    lease.release()


class Unencrypted:
    """Refuses `require_encryption` with a `RuntimeError`, and bad settings with `InvalidError`."""

    prefix, comm_class = PREFIX, Comm

    def _check_encryption(self, address: str, connection_args: dict[str, Any]) -> None:
        if connection_args.get("require_encryption"):
            raise RuntimeError(
                "encryption required by Dask configuration, but warpwire does not encrypt its "
                f"traffic; refusing communication from/to {PREFIX + address!r}"
            )
        _config.read()


class Connector(Unencrypted, tcp.TCPConnector):
    """Opens comms to `warpwire://` addresses, like Dask's `TCPConnector`."""


class Listener(Unencrypted, tcp.TCPListener):
    """Accepts comms at a `warpwire://` address, like Dask's `TCPListener`."""


class Backend(tcp.BaseTCPBackend):
    """The entry point by which Dask finds the protocol, like its `TCPBackend`."""

    _connector_class = Connector
    _listener_class = Listener
