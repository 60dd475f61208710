"""Bytes from one process to another, through a window of the receiver's.

The window is a ring of slots. The sender puts into one, and then says so on a socket; the receiver
copies it out, and says so too. So no kernel waits for the other process, which may be busy, and a
pipe that is idle only has a thread asleep on its socket.
"""

import json
import socket
import struct
from collections.abc import Iterator
from typing import Any

from .._communicator import Communicator
from .._settings import Options

SENDER, RECEIVER = 0, 1
SLOTS = 4
LENGTH = struct.Struct("!I")
LONGEST_LETTER = 1 << 24
TOKEN = b"."


class Line:
    """The socket beside a pipe."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            more = self.socket.recv(count - len(data))
            if not more:
                raise ConnectionResetError("the peer closed the link")
            data += more
        return data

    def tell(self, letter: object) -> None:
        body = json.dumps(letter).encode()
        self.socket.sendall(LENGTH.pack(len(body)) + body)

    def hear(self, limit: int = LONGEST_LETTER) -> Any:
        (length,) = LENGTH.unpack(self.read(LENGTH.size))
        if length > limit:
            raise ConnectionError(f"the peer sent a letter of {length} bytes")
        return json.loads(self.read(length))


class Pipe:
    """One end. Its frames are flat arrays of bytes, on its device."""

    def __init__(self, line: Line, rank: int, window_bytes: int, options: Options) -> None:
        def gather(part: bytes, _: float) -> list[bytes]:
            line.tell(part.hex())
            theirs = bytes.fromhex(line.hear())
            return [part, theirs] if rank == SENDER else [theirs, part]

        self._line, self._slot_bytes = line, window_bytes // SLOTS // 256 * 256
        self._next = 0
        address = line.socket.getsockname()[0]
        self.comm = comm = Communicator.connect(gather, rank, 2, address=address, **options)
        try:
            size = SLOTS * self._slot_bytes if rank == RECEIVER else 0
            self._ring = comm.window("dask", size, "uint8", uneven=True)
            self._rma, self._stream = comm.rma(signals=1), comm.stream()
        except BaseException:
            comm._leave("its link could not be made")
            raise
        # The end of a direct put is its arrival. That of any other is only its departure.
        self._signal = None if comm.route(1 - rank) == "direct" else 0

    def _pieces(self, frames: list[Any]) -> Iterator[tuple[Any, Any]]:
        for frame in frames:
            for start in range(0, len(frame), self._slot_bytes):
                piece, at = frame[start : start + self._slot_bytes], self._next * self._slot_bytes
                self._next = (self._next + 1) % SLOTS
                yield piece, self._ring[at : at + len(piece)]

    def send(self, frames: list[Any]) -> None:
        """Returns when the receiver has them all."""
        owed = 0
        for piece, slot in self._pieces(frames):
            if owed == SLOTS:
                owed -= len(self._line.read(1))
            self._rma.put(RECEIVER, slot, piece, signal=self._signal, stream=self._stream)
            self._stream.synchronize()
            self._line.socket.sendall(TOKEN)
            owed += 1
        self._line.read(owed)

    def receive(self, frames: list[Any]) -> None:
        for piece, slot in self._pieces(frames):
            self._line.read(1)
            if self._signal is not None:
                self._rma.wait_signal([SENDER], self._signal, stream=self._stream)
            # On the emulator a get has several threads, which share the new pages' faults.
            self._rma.get(RECEIVER, piece, slot, stream=self._stream)
            self._stream.synchronize()
            self._line.socket.sendall(TOKEN)
