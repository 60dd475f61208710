"""A message on a comm's stream: a header, a table, the short frames, and the long ones."""

import struct
from typing import Any

from distributed.comm.core import FatalCommClosedError
from distributed.protocol.utils import host_array
from distributed.utils import ensure_memoryview
from tornado.iostream import IOStream

#: Its last character is the format's version.
MAGIC = b"warpdsk1"
#: The magic, the number of frames, and the bytes of the table and of the short frames.
HEADER = struct.Struct("<8sQQ")
#: A frame's entry is its size, or one of these if a link has carried it.
VIA_LINK = {"cpu": -1, "cuda": -2}
SHORT = 1 << 16
MOST_AT_ONCE = 1 << 30


def write(stream: IOStream, frames: list[Any], carried: dict[int, str]) -> int:
    """Queues all but the frames whose indices are in `carried`, and returns the bytes queued."""
    table: list[int] = []
    short: list[bytes | memoryview] = []
    long: list[bytes | memoryview] = []
    for index, frame in enumerate(frames):
        if index in carried:
            table.append(VIA_LINK[carried[index]])
            continue
        data = frame if type(frame) is bytes else ensure_memoryview(frame)
        table.append(len(data))
        (short if len(data) <= SHORT else long).append(data)
    header = HEADER.pack(MAGIC, len(table), 8 * len(table) + sum(map(len, short)))
    parts = [b"".join([header, struct.pack(f"<{len(table)}q", *table), *short]), *long]
    queued = sum(map(len, parts))
    if not stream.writing():
        parts[0] = send_at_once(stream, parts[0])
    for part in filter(len, parts):
        stream.write(part)
    return queued


def send_at_once(stream: IOStream, data: bytes | memoryview) -> bytes | memoryview:
    """Returns what the socket does not take. That saves the future of the stream's own `write`."""
    try:
        return memoryview(data)[stream.socket.send(data) :]
    except OSError:
        # The stream meets it again, and knows what to do.
        return data


class Reader:
    """Reads a comm's messages.

    It takes all that the stream has, since Tornado stops watching a socket while its own buffer
    holds anything. Doing that for each message would cost more than the rest of a short one.
    """

    def __init__(self) -> None:
        #: What has left the stream, and belongs to later frames or messages.
        self.ahead = memoryview(b"")

    async def read(self, stream: IOStream) -> list[Any]:
        """Returns a message's frames. One that a link carried is given as "cpu" or "cuda"."""
        while len(self.ahead) < HEADER.size:
            more = await stream.read_bytes(SHORT, partial=True)
            self.ahead = memoryview(bytes(self.ahead) + more)
        magic, count, size = HEADER.unpack(self._take(HEADER.size))
        if magic != MAGIC:
            raise FatalCommClosedError("the peer does not speak this version of warpwire://")
        body = self._take(size) if size <= len(self.ahead) else await self._fill(stream, size)
        frames: list[Any] = []
        at = 8 * count
        for size in struct.unpack_from(f"<{count}q", body):
            if size < 0:
                frames.append("cpu" if size == VIA_LINK["cpu"] else "cuda")
            elif size <= SHORT:
                frames.append(memoryview(bytearray(body[at : at + size])))
                at += size
            else:
                frames.append(await self._fill(stream, size))
        return frames

    def _take(self, most: int) -> memoryview:
        taken, self.ahead = self.ahead[:most], self.ahead[most:]
        return taken

    async def _fill(self, stream: IOStream, size: int) -> memoryview:
        """Returns the next `size` bytes in writable memory of their own."""
        memory, first = host_array(size), self._take(size)
        memory[: len(first)] = first
        for start in range(len(first), size, MOST_AT_ONCE):
            await stream.read_into(memory[start : start + MOST_AT_ONCE])  # type: ignore[arg-type]
        return memory
