"""Bytes from one process to another, through a window of the receiver's.

The window is a ring of slots. The sender puts into one, and then says so on a socket; the receiver
copies it out, and says so too. So no kernel waits for the other process, which may be busy, and a
pipe that is idle only has a thread asleep on its socket.
"""

import json
import select
import socket
import struct
from collections import deque
from collections.abc import Callable
from typing import Any

from .._communicator import Communicator
from .._deadlines import within
from .._memory import Window
from .._settings import Options
from .._stream import Stream

SENDER, RECEIVER = 0, 1
SLOTS = 4
#: How many slots each end copies at once, so that neither idles between two.
IN_FLIGHT = 2
LENGTH = struct.Struct("!I")
MAX_MESSAGE_BYTES = 1 << 24
COPY_DONE = b"."
TIMEOUT = "`warpwire.timeout` in Dask's configuration"


class ControlSocket:
    """The TCP connection beside a pipe, for JSON messages and notices of finished copies."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)

    def receive(self, count: int, flags: int = 0) -> bytes:
        """Receives as `recv` does, but its timeout stops while the process is suspended."""
        timeout = self.socket.gettimeout()
        if timeout and not within(timeout, lambda left: bool(self._poll.poll(left * 1000))):
            raise TimeoutError(f"the peer said nothing for {timeout:g} s; see {TIMEOUT}")
        return self.socket.recv(count, flags)

    def read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            more = self.receive(count - len(data))
            if not more:
                raise ConnectionResetError("the peer closed the link")
            data += more
        return data

    def send_json(self, message: object) -> None:
        body = json.dumps(message).encode()
        self.socket.sendall(LENGTH.pack(len(body)) + body)

    def receive_json(self, limit: int = MAX_MESSAGE_BYTES) -> Any:
        (length,) = LENGTH.unpack(self.read(LENGTH.size))
        if length > limit:
            raise ConnectionError(f"the peer sent a letter of {length} bytes")
        return json.loads(self.read(length))


class Pipe:
    """One end of a link's data path. Its frames are flat arrays of bytes, on its device."""

    def __init__(
        self, control: ControlSocket, rank: int, window_bytes: int, options: Options
    ) -> None:
        def gather(part: bytes, _: float) -> list[bytes]:
            control.send_json(part.hex())
            theirs = bytes.fromhex(control.receive_json())
            return [part, theirs] if rank == SENDER else [theirs, part]

        self._control, self._slot_bytes = control, window_bytes // SLOTS // 256 * 256
        self._next = 0
        address = control.socket.getsockname()[0]
        # A frame is handed on only after its stream's wait, and a worker outlives its links.
        settings = {**(options.get("settings") or {}), "WARPWIRE_ON_FAULT": "continue"}
        options = options | Options(settings=settings)
        self.comm = comm = Communicator.connect(gather, rank, 2, address=address, **options)
        try:
            size = SLOTS * self._slot_bytes if rank == RECEIVER else 0
            self._ring = comm.window("dask", size, "uint8", uneven=True)
            # One `Rma` would run the copies one after another.
            self._rmas = [comm.rma(signals=SLOTS) for _ in range(IN_FLIGHT)]
            self._streams = [comm.stream() for _ in range(IN_FLIGHT)]
        except BaseException:
            comm._leave("its link could not be made")
            raise
        # A direct put has arrived when it completes. On other routes it takes a signal to know.
        self._signalled = comm.route(1 - rank) != "direct"

    def send(self, frames: list[Any]) -> None:
        """Sends `frames`, and returns when the receiver has them all."""
        taken = 0

        def put(index: int, slot: Window, piece: Any, stream: Stream) -> None:
            nonlocal taken
            if taken == SLOTS:
                taken -= len(self._control.read(1))
            signal = index if self._signalled else None
            self._rmas[index % IN_FLIGHT].put(RECEIVER, slot, piece, signal=signal, stream=stream)
            taken += 1

        self._copy(frames, put)
        self._control.read(taken)

    def receive(self, frames: list[Any]) -> None:
        def get(index: int, slot: Window, piece: Any, stream: Stream) -> None:
            self._control.read(1)
            rma = self._rmas[index % IN_FLIGHT]
            if self._signalled:
                rma.wait_signal([SENDER], index, stream=stream)
            # On the emulator a get has several threads, which share the new pages' faults.
            rma.get(RECEIVER, piece, slot, stream=stream)

        self._copy(frames, get)

    def _copy(self, frames: list[Any], begin: Callable[[int, Window, Any, Stream], None]) -> None:
        """Has `begin` start each piece's copy, and tells the other end when that is over."""
        busy: deque[Stream] = deque()

        def finish() -> None:
            busy.popleft().synchronize()
            self._control.socket.sendall(COPY_DONE)

        for frame in frames:
            for start in range(0, len(frame), self._slot_bytes):
                piece, index = frame[start : start + self._slot_bytes], self._next
                at, self._next = index * self._slot_bytes, (index + 1) % SLOTS
                busy.append(self._streams[index % IN_FLIGHT])
                begin(index, self._ring[at : at + len(piece)], piece, busy[-1])
                if len(busy) == IN_FLIGHT:
                    finish()
        while busy:
            finish()
