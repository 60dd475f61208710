"""Ranks that fork, exit or leave while others need them. No deadline here is ever reached."""

import functools
import gc
import os
import re
import signal
import socket
import threading
import time

import pytest
import torch
import torch.distributed as dist
from support import DEVICE, PATIENCE, kill, on_comm, on_group, processes, python
from test_deep_ep import buffer_of, decode, dispatch, tokens

import warpwire
from warpwire import InvalidError, PeerFailedError
from warpwire._store import StoreGather

HOUR = 3600


def job(size, code):
    """The status, output and errors of each rank of `code`, which has `comm`, on the emulator."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        shared = {
            "WARPWIRE_ROOT": f"127.0.0.1:{reservation.getsockname()[1]}",
            "WARPWIRE_WORLD_SIZE": str(size),
            "WARPWIRE_JOB_KEY": "the test's key",
            "WARPWIRE_DEVICE": "cpu",
            "WARPWIRE_TIMEOUT_MS": str(1000 * HOUR),
        }
        ranks = [
            python(code, env=os.environ | shared | {"WARPWIRE_RANK": str(rank)})
            for rank in range(size)
        ]
        try:
            outputs = [rank.communicate(timeout=PATIENCE) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
    return [(rank.returncode, *output) for rank, output in zip(ranks, outputs, strict=True)]


@pytest.mark.parametrize("leaver", [0, 1])
@pytest.mark.parametrize(
    ("ending", "status"),
    [("sys.exit(3)", 3), ("raise SystemExit('text')", 1), ("sys.exit(0)", 0), ("return", 0)],
)
def test_a_rank_that_exits_is_named(ending, status, leaver):
    results = job(
        2,
        f"""
        import sys, time, warpwire
        def main():
            comm = warpwire.Communicator.from_env()
            run = comm.collectives()
            if comm.rank == {leaver}:
                {ending}
            try:
                run.barrier()
            except warpwire.PeerFailedError as error:
                print(error)
            while {status}:
                comm.check()
                time.sleep(0.01)
        main()
        """,
    )
    _, output, errors = results[1 - leaver]
    assert results[leaver][0] == status
    assert f"gave up on rank {leaver}" in output
    assert f"it exited with status {status}" in errors if status else "left the job" in output


def test_work_that_fails_at_exit_is_reported_and_fails_the_process():
    results = job(
        2,
        """
        import warpwire
        comm = warpwire.Communicator.from_env()
        run, stream = comm.collectives(), comm.stream()
        if comm.rank == 0:
            run.barrier(stream=stream)
        print("ended", end="")
        """,
    )
    assert [result[:2] for result in results] == [(1, "ended"), (0, "ended")]
    assert "work left at exit failed: PeerFailedError: rank 0 gave up on rank 1" in results[0][2]


def test_a_torch_call_that_nobody_waited_for_does_too(tmp_path):
    results = job(
        2,
        f"""
        import os, torch, torch.distributed as dist, warpwire.torch
        rank = int(os.environ["WARPWIRE_RANK"])
        dist.init_process_group("warpwire", "file://{tmp_path}/s", rank=rank, world_size=2)
        if rank == 0:
            dist.all_reduce(torch.ones(1), async_op=True)
        """,
    )
    assert [result[0] for result in results] == [1, 0]
    assert "work left at exit failed" in results[0][2]
    assert "rank 1" in results[0][2]


def in_child(function):
    if (child := os.fork()) == 0:
        signal.alarm(PATIENCE)
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def forks(rank, size):
    comm = warpwire.Communicator.from_group(device="cpu")
    run, buffer, tensor = comm.collectives(), buffer_of(size, device="cpu"), torch.ones(1)
    x, ids, _ = (one.cpu() for one in tokens(rank, 2))

    def child():
        for call in (
            comm.barrier,
            comm.check,
            run.barrier,
            lambda: decode(buffer, x, ids),
            lambda: dist.all_reduce(tensor),
        ):
            with pytest.raises(InvalidError, match="forked child"):
                call()
        comm.abort("the child aborted")
        comm.close()
        buffer.destroy()
        dist.destroy_process_group()
        dist.init_process_group("warpwire", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(tensor)

    in_child(child)
    run.barrier()
    decode(buffer, x, ids)
    dist.all_reduce(tensor)
    comm.close()
    buffer.destroy()
    return tensor.item()


def test_a_forked_child_is_refused_and_can_make_its_own():
    assert processes(2, on_group(forks)) == [2, 2]


def dies_with_a_child(rank, size):
    store = dist.group.WORLD.get_group_store()
    if rank == 0 and os.fork() == 0:
        try:
            store.wait(["named"])
        finally:
            os._exit(0)
    kill(0)
    with pytest.raises(PeerFailedError, match="rank 0"):
        dist.barrier()
    store.set("named", "")


def test_a_forked_child_does_not_hide_a_death():
    processes(2, on_group(dies_with_a_child, timeout=HOUR), dying=[0])


def second_death(comm):
    rma = comm.rma()
    if comm.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    while not comm.failed_ranks():
        time.sleep(0.01)
    if comm.rank == 1:
        rma.wait_signal([2], 0)
        os.kill(os.getpid(), signal.SIGKILL)
    rma.signal(1, 0)
    with pytest.raises(PeerFailedError, match="gave up on rank 1"):
        rma.wait_signal([1], 0)


def test_a_death_after_rank_0s_is_named():
    processes(3, on_comm(second_death, device="cpu", timeout=HOUR), dying=[0, 1])


def dies_after_rendezvous(store, rank, size):
    meet = StoreGather(store, rank, size)

    def gather(part, timeout):
        parts = meet(part, timeout)
        # Rank 0's second part ends with its address, and its port as a varint.
        if address := re.search(rb"\x7f\x00\x00\x01(.{2,3})\Z", parts[0], re.DOTALL):
            kill(0)
            port = sum((byte & 127) << 7 * at for at, byte in enumerate(address[1]))
            while is_listening(port):
                time.sleep(0.01)
        return parts

    with pytest.raises(warpwire.Error, match="rank 0, which may have ended"):
        warpwire.Communicator.connect(gather, rank, size, device="cpu", timeout=HOUR)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_rank_0_that_dies_while_connecting_is_named():
    processes(2, dies_after_rendezvous, dying=[0])


def leaves_a_buffer(call, hosts, rank, size):
    buffer, (x, ids, weights) = buffer_of(size, hosts=hosts, timeout=HOUR), tokens(rank, 2)
    if rank == 1:
        buffer.destroy()
    else:
        with pytest.raises(PeerFailedError, match="rank 1"):  # noqa: PT012
            call(buffer, *(x, ids, weights)[: 2 if call is decode else 3])
            buffer.destroy()
    dist.barrier()


@pytest.mark.parametrize("hosts", [1, 3])
@pytest.mark.parametrize("call", [decode, dispatch])
def test_deep_ep_names_a_rank_that_has_left(call, hosts):
    processes(3, on_group(functools.partial(leaves_a_buffer, call, hosts), "gloo"))


def dies_before_a_group(rank, size):
    pair = dist.new_group([0, 1])
    kill(2)
    with pytest.raises(PeerFailedError, match="cannot be made: rank 2"):
        dist.new_group()
    dist.barrier(pair)
    dist.barrier(dist.new_group([0, 1]))


def test_a_new_group_names_a_dead_member_and_needs_no_other():
    processes(3, on_group(dies_before_a_group, timeout=HOUR), dying=[2])


def fails_in_a_group(rank, size):
    with pytest.raises(TypeError if rank else PeerFailedError, match="no option 'colour'"):
        dist.new_group(pg_options={"colour": 1} if rank else {})
    dist.barrier()


def test_a_new_group_names_a_member_that_fails():
    processes(2, on_group(fails_in_a_group, timeout=HOUR))


def destroys_with_a_call_pending(other, rank, size):
    dist.all_reduce(tensor := torch.ones(1, device=DEVICE))
    if rank == 1 or other == "receives":
        dist.irecv(tensor, 1 - rank)
    elif other == "waits":
        with pytest.raises(PeerFailedError, match="it is leaving, and rank 0 needs 2 collectives"):
            dist.barrier()
    try:
        dist.destroy_process_group()
    except warpwire.Error:
        # That is where a GPU's faults come out.
        assert DEVICE == "cuda"
        dist.destroy_process_group()


@pytest.mark.parametrize("other", ["leaves", "receives", "waits"])
def test_destroy_ends_a_call_that_cannot_succeed(other):
    processes(2, on_group(functools.partial(destroys_with_a_call_pending, other), timeout=HOUR))


def usage():
    with open("/proc/self/maps") as maps:
        shared = sum("memfd" in line for line in maps)
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), shared


def falls_to(most, measure=usage):
    deadline = time.monotonic() + PATIENCE / 4
    while any(now > limit for now, limit in zip(measure(), most, strict=True)):
        assert time.monotonic() < deadline, f"{measure()} is more than {most}"
        time.sleep(0.05)


def aborts(store, rank, size):
    gc.disable()
    # The driver keeps threads and descriptors of its own.
    torch.zeros(1, device=DEVICE)
    before, kept = usage(), []
    dist.init_process_group("warpwire", store=store, rank=rank, world_size=size)
    comm = warpwire.Communicator.from_group(device="cpu")
    run, buffer = comm.collectives(), buffer_of(size, device="cpu")
    x, ids, _ = (one.cpu() for one in tokens(rank, 2))
    decode(buffer, x, ids)
    dist.barrier()
    comm.abort("it is a test")
    for call in (
        run.barrier,
        lambda: decode(buffer, x, ids + 99),
        lambda: dist.all_reduce(torch.ones(1 + rank)),
    ):
        with pytest.raises(warpwire.Error) as caught:
            call()
        kept.append(type(caught.value))
    kept.append(dist.group.WORLD)
    del caught
    comm.close()
    buffer.destroy()
    dist.distributed_c10d._abort_process_group()
    falls_to(before)


def test_all_is_freed_after_an_abort():
    processes(2, aborts)


def idles(rank, size):
    def threads():
        return len(os.listdir("/proc/self/task")), threading.active_count()

    before = threads()
    for _ in range(10):
        dist.all_reduce(torch.ones(1), group=dist.new_group())
    falls_to(before, threads)
    dist.barrier()


def test_idle_groups_have_no_threads():
    processes(2, on_group(idles))


def test_an_uncaught_exception_is_named_while_a_thread_still_waits():
    results = job(
        2,
        """
        import threading, warpwire
        comm = warpwire.Communicator.from_env()
        rma = comm.rma()
        if comm.rank == 1:
            threading.Thread(target=rma.wait_signal, args=([0], 0)).start()
            raise ValueError("a bad batch")
        comm.barrier()
        """,
    )
    assert re.search(r"PeerFailedError.*rank 1.*a bad batch", results[0][2])


@pytest.mark.parametrize("ending", ["comm.close()", "sys.exit(3)"])
@pytest.mark.parametrize(
    "call", ["comm.barrier()", "run.barrier()", "run.recv(array, 1)", "rma.wait_signal([1], 0)"]
)
def test_a_rank_that_leaves_with_a_call_that_cannot_succeed_is_named(ending, call):
    results = job(
        2,
        f"""
        import sys, warpwire
        comm = warpwire.Communicator.from_env()
        run, stream, array = comm.collectives(), comm.stream(), comm.buffer(1, "int8")
        rma = comm.rma()
        if comm.rank == 1:
            run.recv(array, 0, stream=stream)
            {ending}
        {call}
        """,
    )
    assert re.search(r"(?s)PeerFailedError.*rank 1.*it is leaving", results[0][2])
    assert results[1][0]


def leaves_early(comm):
    run, array = comm.collectives(), comm.buffer(1, "int32")
    stream, rma = comm.stream(), comm.rma()
    time.sleep(0.5 * comm.rank)
    rma.signal(1 - comm.rank, 0, stream=stream)
    rma.wait_signal([1 - comm.rank], 0, stream=stream)
    (run.send if comm.rank else run.recv)(array, 1 - comm.rank, stream=stream)
    run.all_reduce(array, array, stream=stream)


def test_a_rank_that_leaves_waits_for_a_late_peer():
    processes(2, on_comm(leaves_early, device="cpu"))


def has_a_bad_option(way, rank, size):
    options = {"device": "cpu", "timeout": -1 if rank else HOUR}
    with pytest.raises(InvalidError if rank else PeerFailedError, match="timeout is -1"):  # noqa: PT012
        if way == "deep_ep":
            buffer_of(size, **options)
        else:
            warpwire.Communicator.from_group(**options).barrier()
    dist.barrier()


@pytest.mark.parametrize("way", ["core", "deep_ep"])
def test_a_rank_whose_options_are_refused_is_named(way):
    processes(2, on_group(functools.partial(has_a_bad_option, way), "gloo"))


def dies_during_rendezvous(victim, store, rank, size):
    if rank == victim:
        StoreGather.__call__ = dying(StoreGather.__call__)
    with pytest.raises(warpwire.Error, match=f"rank {victim}"):
        warpwire.Communicator.from_store(store, rank, size, device="cpu", timeout=HOUR)


def dying(gather):
    def call(*args):
        gather(*args)
        os.kill(os.getpid(), signal.SIGKILL)

    return call


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_during_the_store_rendezvous_is_named(victim):
    processes(3, functools.partial(dies_during_rendezvous, victim), dying=[victim])
