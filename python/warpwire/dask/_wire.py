"""A message on a comm's stream: a header, a table, the short frames, and the long ones."""

import struct
from typing import Any

from distributed.comm.core import FatalCommClosedError
from distributed.comm.tcp import read_bytes_rw
from distributed.utils import ensure_memoryview
from tornado.iostream import IOStream

#: Its last character is the format's version.
MAGIC = b"warpdsk1"
#: The magic, the number of frames, and the bytes of the table and of the short frames.
HEADER = struct.Struct("<8sQQ")
#: A frame's entry is its size, or one of these if a link has carried it.
VIA_LINK = {"cpu": -1, "cuda": -2}
SHORT = 1 << 16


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
    for part in parts:
        stream.write(part)
    return sum(map(len, parts))


async def read(stream: IOStream) -> list[Any]:
    """Returns a message's frames. One that a link carried is given as "cpu" or "cuda"."""
    magic, count, size = HEADER.unpack(await stream.read_bytes(HEADER.size))
    if magic != MAGIC:
        raise FatalCommClosedError("the peer does not speak this version of warpwire://")
    body, at = await read_bytes_rw(stream, size), 8 * count
    frames: list[Any] = []
    for size in struct.unpack_from(f"<{count}q", body):
        if size < 0:
            frames.append("cpu" if size == VIA_LINK["cpu"] else "cuda")
        elif size <= SHORT:
            frames.append(memoryview(bytearray(body[at : at + size])))
            at += size
        else:
            frames.append(await read_bytes_rw(stream, size))
    return frames
