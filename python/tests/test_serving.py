"""One-sided serving: the caller's arrays as windows, lists of pages, and waits on the host."""

import functools
import gc
import math
import os
import random
import subprocess
import sys
import threading
import weakref

import numpy
import pytest
import torch
from support import DEVICE, PATIENCE, ROOT, kill, noise, on_comm, processes, same

import warpwire
from warpwire import InvalidError

ROUTES = [{}, {"hosts": 2, "net": "tcp"}]


def pool(seed, pages):
    return noise(seed, pages, 3, 100).to(DEVICE).share_memory_()


def one_pool_in_two_communicators(comm):
    me, peer = comm.rank, 1 - comm.rank
    # It starts inside its allocation, at another place on each rank.
    mine = pool(me, 16 * me + 9 + me)[16 * me :]
    theirs = pool(peer, 16 * peer + 9 + peer)[16 * peer :]
    with comm.split(0) as other:
        first, second = (one.register("kv", mine, uneven=True) for one in (comm, other))
        assert (first.shape, first.dtype) == ((9 + me, 3, 100), "float32")
        rma, got = other.rma(), torch.zeros(4, 300, device=DEVICE)
        rma.get_pages(peer, got, second, [3, 0], numpy.array([8, 1], "int32"))
        other.synchronize()
        same(got[[3, 0]], theirs[[8, 1]].flatten(1))
        assert not got[1:3].any()
        other.barrier()

    rma, wanted = comm.rma(), mine.clone()
    comm.synchronize()
    comm.barrier()
    rma.put_pages(peer, first, first, torch.tensor([2, 0]), range(5, 7), signal=1)
    assert rma.wait_any([(peer, 0), (peer, 1)]) == (peer, 1)
    wanted[[2, 0]] = theirs[5:7]
    same(mine, wanted)
    comm.barrier()

    lists = comm.buffer((2, 1), "int64")
    torch.from_dlpack(lists).copy_(torch.tensor([[1], [7]]))
    rma.get_pages(peer, first, first, lists[0], lists[1])
    wanted[1] = theirs[7]
    # Only `unregister` waits for this put.
    view = first[4, 1]
    rma.put(peer, view, torch.full((100,), 9.0, device=DEVICE))
    wanted[4, 1] = 9
    first.unregister()
    same(mine, wanted)
    with pytest.raises(InvalidError, match="Window is closed"):
        rma.put(peer, view, view)


@pytest.mark.parametrize("route", ROUTES, ids=["direct", "tcp"])
def test_pages_move_between_registered_tensors(route):
    processes(2, on_comm(one_pool_in_two_communicators, **route))


def outliving(comm):
    rma, mine = comm.rma(), pool(comm.rank, 4)
    window = comm.register("kv", mine)
    assert (rma.poll_signal(1, 0), rma.wait_any([(1, 0), (2, 0)], timeout=0.02)) == (0, None)
    comm.barrier()
    if comm.rank == 1:
        rma.signal(0, 0)
        comm.synchronize()
    if comm.rank == 0:
        assert rma.wait_any([(1, 0)]) == (1, 0)
    kill(1)
    if comm.rank == 0:
        with pytest.raises(warpwire.PeerFailedError) as raised:
            rma.wait_any([(2, 0), (1, 0)])
        assert raised.value.rank == 1
        rma.put_pages(2, window, window, [0], [3], signal=0)
        assert rma.wait_any([(2, 1)]) == (2, 1)
    else:
        assert rma.wait_any([(0, 0)]) == (0, 0)
        same(mine[0], pool(0, 4)[3])
        rma.signal(0, 1)


def test_survivors_keep_their_rma_after_a_timeout_and_a_death():
    processes(3, on_comm(outliving), dying=[1])


def test_a_registered_array_is_kept_until_peers_cannot_write_it():
    with warpwire.Communicator.from_env() as comm:
        mine = pool(0, 2)
        storage, window = weakref.ref(mine.untyped_storage()), comm.register("kv", mine)
        exported = torch.from_dlpack(window)
        del mine, window
        gc.collect()
        assert storage() is not None
    same(exported, noise(0, 2, 3, 100))
    assert DEVICE != "cpu" or storage() is None


def closing_first(closes, meeting):
    comm = meeting.split(0)
    mine = pool(comm.rank, 2)
    storage = weakref.ref(mine.untyped_storage())
    comm.register("kv", mine)
    del mine
    for leaver in range(2):
        if meeting.rank == leaver:
            if closes:
                comm.close()
            comm = None
            gc.collect()
            assert leaver == 1 or storage() is not None
        meeting.barrier()
    for thread in threading.enumerate():
        if thread.name == "warpwire-registered":
            thread.join(60)
    gc.collect()
    assert DEVICE != "cpu" or storage() is None


@pytest.mark.parametrize("closes", [True, False])
def test_a_registered_array_outlasts_its_direct_peers(closes):
    processes(2, on_comm(functools.partial(closing_first, closes)))


def refusing(comm):
    mine = pool(0, 4)
    kind = [InvalidError, warpwire.MismatchError][comm.rank]
    with pytest.raises(kind, match="must be contiguous"):
        comm.register("kv", mine if comm.rank else mine[:, 1])
    with pytest.raises(warpwire.MismatchError, match="shape"):
        comm.register("kv", mine[: 1 + comm.rank])
    with pytest.raises(InvalidError, match="not aligned to 256"):
        comm.register("kv", mine[1:])
    window, rma = comm.register("kv", mine), comm.rma()
    for source, to_pages, source_pages, complaint in [
        (mine, [4], [0], "page 4 is out of range: the target has 4"),
        (mine[:2], [0], [-1], "page -1 is out of range: the source has 2"),
        (mine, [1, 1], [0, 2], "page 1 of the target is listed twice"),
        (mine, [1], [0, 2], "2 pages of the source are listed, and 1 of the target"),
        (mine, [0.5], [0], "to_pages should be a list of integers"),
        (mine, [0], numpy.ones(1, bool), r"source_pages is bool\[1\]"),
        (mine, [0], comm.buffer(1, "int64"), "one list of pages is on the host"),
        (mine, [0], comm.buffer(1, "int32"), "should be int64"),
        (mine[0], [0], [0], "has the same size in both"),
        (mine.double(), [0], [0], "should be float32"),
    ]:
        with pytest.raises(InvalidError, match=complaint):
            rma.put_pages(0, window, source, to_pages, source_pages)
    with pytest.raises(InvalidError, match="at least one signal"):
        rma.wait_any([])
    with pytest.raises(InvalidError, match="timeout is -1"):
        rma.wait_any([(0, 0)], timeout=-1)
    with pytest.raises(InvalidError, match="no registered array"):
        comm.window("own", 1, "uint8").unregister()
    rma.check()


def test_bad_arrays_and_pages_are_refused():
    processes(2, on_comm(refusing))


def test_indexing_agrees_with_numpy_wherever_that_is_contiguous():
    chance, shape = random.Random(5), (4, 1, 3, 5)

    def part():
        bounds = [chance.choice([None, None, *range(-5, 6)]) for _ in range(2)]
        return chance.choice([chance.randrange(-2, 4), 0, slice(*bounds), slice(None)])

    with warpwire.Communicator.from_env(device="cpu") as comm:
        window, views = comm.window("kv", shape, "int32"), 0
        whole = numpy.asarray(window)
        whole[...] = numpy.arange(math.prod(shape)).reshape(shape)
        for _ in range(2000):
            parts = [part() for _ in range(chance.randrange(6))]
            if chance.random() < 0.3:
                parts.insert(chance.randint(0, len(parts)), ...)
            index = tuple(parts)
            try:
                wanted = numpy.atleast_1d(whole[index])
            except IndexError:
                with pytest.raises(IndexError):
                    window[index]
                continue
            if wanted.flags.c_contiguous:
                numpy.testing.assert_array_equal(window[index], wanted, str(index), strict=True)
                views += 1
            else:
                with pytest.raises(InvalidError, match="leaves gaps"):
                    window[index]
        assert views > 500
        for index in [0, 1], None, True, 1.0, (..., ...):
            with pytest.raises(InvalidError, match="an index has integers"):
                window[index]


def test_a_rank_can_index_rows_that_only_its_peer_has():
    def reaching(comm):
        window, rma = comm.window("kv", (3 * comm.rank, 2, 4), "int32", uneven=True), comm.rma()
        if comm.rank == 0:
            assert window[2, 1].shape == (0,)
            rma.put(1, window[2, 1], numpy.full(4, 7, "int32"))
            rma.put(1, window[1][0], numpy.full(4, 5, "int32"))
        rma.barrier()
        return numpy.asarray(window)[:, :, 0].tolist()

    assert warpwire.run_threads(2, reaching, device="cpu")[1] == [[0, 0], [5, 0], [0, 7]]


def test_the_example_serves_every_request_while_workers_join_and_die():
    example = [sys.executable, ROOT / "examples/python/kv_cache.py"]
    # On a GPU these tests run under MPS, where no process may be killed in the middle of a kernel.
    emulated = os.environ | {"WARPWIRE_DEVICE": "cpu"}
    printed = subprocess.check_output(example, text=True, timeout=PATIENCE, env=emulated)
    assert (printed.count("joined"), printed.count("handed over all")) == (3, 2)
    assert "lost a decode worker" in printed
