"""The protocol warpwire://, held to what Dask expects of any backend."""

import asyncio
import contextlib
import functools
import gc
import os
import socket
import threading
import time
from pathlib import Path

import dask.config
import numpy
import psutil
import pytest
from distributed.comm import CommClosedError, connect, listen
from distributed.comm.registry import get_backend
from distributed.protocol import Serialized, deserialize, to_serialize

from warpwire import InvalidError
from warpwire.dask import _config, _links, _pipe, _wire

MIB = 1 << 20


def synchronously(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(autouse=True)
def links(monkeypatch):
    """Each test has links of its own, and their list of the bytes of each transfer."""
    fresh, send = _links.Links(), _pipe.Pipe.send
    fresh.sent = []

    def counting(pipe, frames):
        send(pipe, frames)
        fresh.sent.append((pipe.comm.route(_pipe.RECEIVER), sum(map(len, frames))))

    monkeypatch.setattr(_links, "of_this_process", lambda: fresh)
    monkeypatch.setattr(_pipe.Pipe, "send", counting)
    with dask.config.set({"warpwire.window-size": "2 MiB"}):
        yield fresh
    fresh._leave(None)


@contextlib.asynccontextmanager
async def pair(**options):
    accepted = asyncio.Queue()
    async with listen("warpwire://127.0.0.1", accepted.put, **options) as listener:
        one = await connect(listener.contact_address)
        other = await accepted.get()
    try:
        yield one, other
    finally:
        one.abort()
        other.abort()


async def echo(comm):
    with contextlib.suppress(CommClosedError):
        while True:
            await comm.write(to_serialize(await comm.read()))
    await comm.close()


def array(seed, size):
    return numpy.random.default_rng(seed).integers(0, 256, size, "uint8")


@pytest.mark.parametrize("route", ["direct", "tcp"])
@synchronously
async def test_messages_of_all_sizes_keep_their_order(links, route):
    sizes = [0, 1, 5 * MIB + 3, 70_000, MIB, MIB - 1, 0, 2 * MIB]
    with dask.config.set({"warpwire.options": {"hosts": 1 if route == "direct" else 2}}):
        async with pair() as (one, other):
            assert (one.peer_address, one.local_address) == (
                other.local_address,
                other.peer_address,
            )
            assert one.peer_address.startswith("warpwire://127.0.0.1:")
            messages = [{"data": [to_serialize(array(n, n)), to_serialize(b"")]} for n in sizes]
            written = await asyncio.gather(*map(one.write, messages))
            closing = asyncio.ensure_future(one.write(to_serialize(bytes(3 * MIB))))
            await asyncio.sleep(0)
            await one.close()
            await closing
            for size, count in zip(sizes, written, strict=True):
                data, empty = (await other.read())["data"]
                assert (data == array(size, size)).all()
                assert data.flags.writeable
                assert (empty, count > size) == (b"", True)
            assert await other.read() == bytes(3 * MIB)
    assert links.sent == [(route, size) for size in (5 * MIB + 3, MIB, 2 * MIB, 3 * MIB)]


@synchronously
async def test_messages_that_arrive_together_outlast_their_sender():
    # Some do not fit the socket, and some end in the middle of one read.
    sizes = [0, 9, 65_500, 3, 65_537, *[900_000] * 12, 1, 2]
    async with pair() as (one, other):
        for size in sizes:
            await one.write([size, to_serialize(array(size, size))])
        closing = asyncio.ensure_future(one.close())
        for size in sizes:
            assert not other.closed()
            number, data = await other.read()
            assert (number, data.tobytes()) == (size, array(size, size).tobytes())
            await asyncio.sleep(0.005)
        await closing
        with pytest.raises(CommClosedError):
            await other.read()
        assert other.closed()


@synchronously
async def test_a_message_can_come_a_byte_at_a_time():
    async with pair() as (one, other):
        header = _wire.HEADER.pack(_wire.MAGIC, 1, 9)
        reading = asyncio.ensure_future(other.read())
        for byte in header + (1).to_bytes(8, "little") + b"\x07":
            await one.stream.write(bytes([byte]))
            await asyncio.sleep(0.001)
        assert await reading == 7


@synchronously
async def test_a_frame_above_2_gib(links):
    big = numpy.zeros((2 << 30) + 5, "uint8")
    marks = numpy.arange(0, len(big), 3 * MIB + 1)
    big[marks], big[-1] = marks % 251 + 1, 9
    with dask.config.set({"warpwire.window-size": "32 MiB"}):
        async with pair() as (one, other):
            await one.write(to_serialize(big))
            found = await other.read()
    assert links.sent == [("direct", len(big))]
    assert (found[marks] == big[marks]).all()
    assert (found[-1], numpy.count_nonzero(found)) == (9, len(marks) + 1)


@synchronously
async def test_many_clients_at_once_share_one_link(links):
    async def client(seed):
        comm = await connect(listener.contact_address)
        for size in 10, MIB + seed:
            await comm.write(to_serialize(array(seed, size)))
            assert (await comm.read() == array(seed, size)).all()
        return comm

    async with listen("warpwire://127.0.0.1", echo) as listener:
        comms = await asyncio.gather(*map(client, range(50)))
    assert (len(links.sent), len(links._outgoing)) == (100, 1)
    for comm in comms:
        await comm.close()


@pytest.mark.parametrize("end", ["close", "abort"])
@pytest.mark.parametrize("side", [0, 1])
@synchronously
async def test_either_side_can_end_it(end, side):
    async with pair() as comms:
        ender, other = comms[side], comms[1 - side]
        readers = [asyncio.ensure_future(comm.read()) for comm in comms]
        await asyncio.sleep(0)
        for _ in range(2):
            ender.abort() if end == "abort" else await ender.close()
        assert ender.closed()
        for reader in readers:
            with pytest.raises(CommClosedError):
                await reader
        assert other.closed()
        for comm in comms:
            with pytest.raises(CommClosedError):
                await comm.write({"data": to_serialize(bytes(MIB))})
            with pytest.raises(CommClosedError):
                await comm.read()


@synchronously
async def test_the_loop_runs_while_a_link_is_stuck_and_an_abort_ends_the_write(monkeypatch):
    stuck, go = threading.Event(), threading.Event()
    monkeypatch.setattr(_pipe.Pipe, "receive", lambda *_: (stuck.set(), go.wait(60), 1 / 0))
    async with pair() as (one, other), pair() as (third, fourth):
        aborted, patient = (
            asyncio.ensure_future(comm.write(to_serialize(array(0, MIB)))) for comm in (one, third)
        )
        await asyncio.to_thread(stuck.wait, 60)
        await other.write("small")
        assert await one.read() == "small"
        one.abort()
        with pytest.raises(CommClosedError):
            await aborted
        go.set()
        await patient
        assert (await fourth.read() == array(0, MIB)).all()


@synchronously
async def test_without_a_link_the_stream_carries_large_frames(links):
    with dask.config.set({"warpwire.max-links": 0}):
        async with pair() as (one, other):
            await one.write(to_serialize(array(1, 3 * MIB)))
            assert (await other.read() == array(1, 3 * MIB)).all()
    assert links.sent == []


@synchronously
async def test_a_comm_that_only_forwards(links):
    async with pair(deserialize=False) as (one, other):
        await one.write({"x": to_serialize(array(2, MIB))})
        held = (await other.read())["x"]
        assert isinstance(held, Serialized)
        assert (deserialize(held.header, held.frames) == array(2, MIB)).all()
        await other.write({"x": held})
        assert ((await one.read())["x"] == array(2, MIB)).all()
    assert len(links.sent) == 2


@synchronously
async def test_refusals():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(OSError, match="Timed out trying to connect"):
            await connect(f"warpwire://{address}", timeout=0.2)
        # Dask names only its last attempt, which its timeout may have cut short.
        with pytest.raises(CommClosedError, match="refused"):
            await get_backend("warpwire").get_connector().connect(address)
    with pytest.raises(RuntimeError, match="does not encrypt"):
        listen("warpwire://127.0.0.1", echo, require_encryption=True)
    async with listen("warpwire://127.0.0.1", echo) as listener:
        with pytest.raises(RuntimeError, match="does not encrypt"):
            await connect(listener.contact_address, require_encryption=True)
    async with listen("tcp://127.0.0.1", echo) as listener:
        with pytest.raises(CommClosedError):
            await connect(listener.contact_address.replace("tcp", "warpwire"))
    bad = {"warpwire.options": {"nett": "tcp"}}
    with dask.config.set(bad), pytest.raises(InvalidError, match="no option 'nett'"):
        listen("warpwire://127.0.0.1", echo)
    bad = {"warpwire.window-size": "plenty"}
    with dask.config.set(bad), pytest.raises(InvalidError, match="window-size is 'plenty'"):
        listen("warpwire://127.0.0.1", echo)


@synchronously
async def test_a_listener_drops_connections_without_its_secret(links):
    async with pair() as (one, other):
        for message in b"\xff" * 9, b'\0\0\0\x10["x", "cpu", 16]':
            with socket.create_connection(one._lease.endpoint[:2], 30) as sock:
                sock.sendall(message)
                with contextlib.suppress(ConnectionResetError):
                    assert sock.recv(1) == b""
        await one.write(to_serialize(bytes(MIB)))
        assert await other.read() == bytes(MIB)
    assert len(links.sent) == 1


@synchronously
async def test_an_idle_link_sleeps_and_then_goes(links):
    process = psutil.Process()
    with dask.config.set({"warpwire.idle-timeout": "2s"}):
        async with pair() as (one, other):
            before = process.num_fds(), process.num_threads()
            for _ in range(2):
                await one.write(to_serialize(bytes(MIB)))
                await other.read()
                await asyncio.sleep(0.2)
                wakes = switches()
                await asyncio.sleep(0.3)
                assert switches() - wakes < 30
                eventually(lambda: process.num_fds() <= before[0])
                eventually(lambda: process.num_threads() <= before[1])
    assert len(links.sent) == 2


@pytest.mark.parametrize("end", ["close", "abort", "drop"])
@pytest.mark.parametrize("route", ["direct", "tcp"])
@synchronously
async def test_comms_that_have_ended_leave_no_thread_and_no_socket(links, route, end):
    process, accepted = psutil.Process(), asyncio.Queue()
    options = {"hosts": 1 if route == "direct" else 2}
    with dask.config.set({"warpwire.options": options, "warpwire.idle-timeout": "1h"}):
        async with listen("warpwire://127.0.0.1", accepted.put) as listener:
            before = process.num_fds()
            for _ in range(2):
                one, other = await connect(listener.contact_address), await accepted.get()
                for writer, reader in (one, other), (other, one):
                    await writer.write(to_serialize(bytes(MIB)))
                    assert await reader.read() == bytes(MIB)
                assert our_threads()
                # The other end only sees its stream close.
                if end != "drop":
                    one.abort() if end == "abort" else await one.close()
                del one, writer, reader
                gc.collect()
                deadline = time.monotonic() + 60
                while our_threads() or process.num_fds() > before:
                    assert time.monotonic() < deadline, our_threads()
                    await asyncio.sleep(0.01)
                assert other.closed()
    assert links.sent == [(route, MIB)] * 4


def our_threads():
    names = [thread.name for thread in threading.enumerate()]
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):
            names.append(Path(f"/proc/self/task/{thread}/comm").read_text())
    return [name for name in names if name.startswith("warpwire")]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@synchronously
async def test_a_forked_child_is_refused_and_holds_no_listener_open(links):
    async with pair() as (one, other):
        await one.write(to_serialize(bytes(MIB)))
        await other.read()
        ours, theirs = socket.socketpair()
        if (child := os.fork()) == 0:
            try:
                ours.close()
                one.write(to_serialize(bytes(MIB))).send(None)
            except CommClosedError as error:
                theirs.sendall(str(error).encode())
                theirs.recv(1)
            finally:
                os._exit(0)
        theirs.close()
        with ours:
            assert b"a forked child cannot" in ours.recv(1000)
            await one.write(to_serialize(array(0, MIB)))
            assert (await other.read() == array(0, MIB)).all()
            one.abort()
            other.abort()
            eventually(lambda: not links._threads and not links._listeners)
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection(one._lease.endpoint[:2])
        await asyncio.to_thread(os.waitpid, child, 0)
    assert len(links.sent) == 2


@synchronously
async def test_the_defaults_survive_a_reset_of_the_configuration(links, monkeypatch):
    monkeypatch.delitem(dask.config.config, "warpwire")
    assert (_config.read().window_bytes, _config.read().options) == (32 * MIB, {})
    monkeypatch.setitem(dask.config.config, "warpwire", {"max-links": 1, "options": None})
    async with pair() as (one, other):
        await one.write(to_serialize(bytes(MIB)))
        assert await other.read() == bytes(MIB)
    assert len(links.sent) == 1


def switches():
    """How often the process's other threads have gone to sleep."""
    others = set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}
    return sum(psutil.Process(int(thread)).num_ctx_switches().voluntary for thread in others)


@synchronously
async def test_a_thousand_connections_leave_nothing_behind(links):
    process, data = psutil.Process(), array(3, MIB)

    async def usage(connections):
        for turn in range(connections):
            comm = await connect(listener.contact_address)
            await comm.write(to_serialize(data if turn % 10 == 0 else 1))
            # Some are dropped with their answer unread.
            if turn % 20:
                await comm.read()
            await comm.close()
        await asyncio.sleep(0.2)
        del comm
        gc.collect()
        return process.num_fds(), len(links._receive_queues), process.memory_info().rss

    async with listen("warpwire://127.0.0.1", echo) as listener:
        # As in a cluster, one comm stays open, and keeps the link.
        kept = await connect(listener.contact_address)
        await kept.write(to_serialize(data))
        await kept.read()
        before, after = await usage(100), await usage(1000)
        await kept.close()
    assert after[:2] == before[:2]
    assert after[2] - before[2] < 16 * MIB


@pytest.mark.skipif(os.environ["WARPWIRE_DEVICE"] != "cuda", reason="needs WARPWIRE_DEVICE=cuda")
@synchronously
async def test_cuda_frames_stay_on_the_gpu(links, monkeypatch):
    # Both ends are in this process, which MPS would give two queues.
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "8")
    import cupy

    sent = [cupy.arange(size, dtype="float32") for size in (0, 3, 3 * MIB)]
    async with pair() as (one, other):
        await one.write([*map(to_serialize, sent), to_serialize(array(0, MIB))])
        *found, on_host = await other.read()
    assert all(
        isinstance(a, cupy.ndarray) and (a == b).all() for a, b in zip(found, sent, strict=True)
    )
    assert (on_host == array(0, MIB)).all()
    assert links.sent == [("direct", 12 * MIB + 12), ("direct", MIB)]
    async with pair(deserialize=False) as (one, other):
        await one.write([to_serialize(sent[1])])
        await other.write(await other.read())
        assert ((await one.read())[0] == sent[1]).all()
    assert len(links.sent) == 2


@pytest.mark.skipif(os.environ["WARPWIRE_DEVICE"] != "cuda", reason="needs WARPWIRE_DEVICE=cuda")
@pytest.mark.parametrize("kind", ["Cuda", "Managed", "CudaAsync"])
@synchronously
async def test_cuda_frames_come_from_rmms_pool_and_go_back_to_it(links, monkeypatch, kind):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "8")
    rmm, cupy = pytest.importorskip("rmm"), pytest.importorskip("cupy")
    pool = rmm.mr.PoolMemoryResource(getattr(rmm.mr, f"{kind}MemoryResource")(), 64 * MIB, 64 * MIB)
    counted, before = rmm.mr.StatisticsResourceAdaptor(pool), rmm.mr.get_current_device_resource()
    rmm.mr.set_current_device_resource(counted)
    try:
        data = [array(size, size).tobytes() for size in (0, 5, 3 * MIB)]
        sent = [*map(rmm.DeviceBuffer.to_device, data), cupy.arange(MIB, dtype="float32")]
        idle = counted.allocation_counts.current_bytes
        async with pair() as (one, other):
            # Together these are more than the pool holds.
            for _ in range(12):
                await one.write(list(map(to_serialize, sent)))
                *buffers, numbers = await other.read()
                assert [buffer.tobytes() for buffer in buffers] == data
                assert (numbers == sent[-1]).all()
                assert counted.allocation_counts.current_bytes >= idle + 7 * MIB
                del buffers, numbers
        assert links.sent == [("direct", 7 * MIB + 5)] * 12
    finally:
        rmm.mr.set_current_device_resource(before)
