"""The calls that native code reads, and the staging that a group takes only when it needs it."""

import signal
import time

import pytest
import torch
import torch.distributed as dist
from support import DEVICE, on_comm, on_group, processes
from torch._subclasses.fake_tensor import FakeTensorMode

from warpwire import AbortedError, Communicator, MismatchError, PeerFailedError
from warpwire.torch._operations import Place
from warpwire.torch._routing import reader_for

ON_A_GPU = pytest.mark.skipif(DEVICE != "cuda", reason="needs WARPWIRE_DEVICE=cuda")
LARGE = 1 << 22


def options(op=dist.ReduceOp.SUM):
    made = dist.AllreduceOptions()
    made.reduceOp = op
    return made


def test_the_reader_takes_ordinary_calls_and_leaves_all_others():
    read, whole = reader_for(Place(1, 2)).read, torch.zeros(8)
    for tensor in whole, torch.nn.Parameter(whole), whole.bfloat16(), whole.long()[2:]:
        assert read("all_reduce", tensor, tensor, options(dist.ReduceOp.MAX))[1] == -1
    for part in torch.zeros(4), whole[4:]:
        assert read("all_gather", whole, part, None)
        assert read("reduce_scatter", part, whole, options())

    with FakeTensorMode():
        fake = torch.zeros(8)
    odd = [whole[::2], whole[:0], whole.bool(), whole.cfloat(), whole.to_sparse(), whole.to("meta")]
    for tensor in *odd, whole._neg_view(), fake, None:
        assert read("all_reduce", tensor, tensor, options()) is None
    for given in options(dist.ReduceOp.BOR), options(dist._make_nccl_premul_sum(2.0)), "sum":
        assert read("all_reduce", whole, whole, given) is None
    for part in torch.zeros(3), whole[:4], whole[2:6], torch.zeros(4).int(), odd[-1][:4]:
        assert read("all_gather", whole, part, None) is None
        assert read("reduce_scatter", part, whole, options()) is None


def interrupted(comm):
    collectives, tensor = comm._collectives(sms=2, grows=True), torch.ones(LARGE, device=DEVICE)
    if comm.rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            collectives.all_reduce(tensor, tensor)
        comm.abort("as the backend does")
        return
    while not comm.failed_ranks():
        time.sleep(0.01)
    with pytest.raises(PeerFailedError, match="interrupted"):
        comm.check()


def test_ctrl_c_ends_the_wait_of_the_first_large_call():
    processes(2, on_comm(interrupted))


def long_messages(store, rank, size):
    with Communicator.from_store(store, rank, size) as comm:
        collectives = comm._collectives(sms=2, grows=True)
        for step in range(3):
            tensor = (torch.arange(LARGE // 4, device=DEVICE) + step) * (rank == 0)
            if rank == 0:
                collectives.send(tensor, 1)
            else:
                # From the second on, only the wide slots can hold a message that nobody awaits.
                store.wait([f"sent {step}"] * (step > 0))
                collectives.recv(tensor, 0)
            assert tensor.equal(torch.arange(LARGE // 4, device=DEVICE) + step)
            store.set(f"sent {step}" if rank == 0 else "received", "")


def test_another_process_maps_the_slots_that_a_long_message_has_allocated():
    processes(2, long_messages)


def grows(rank, size):
    small, large = torch.ones(256, device=DEVICE), torch.ones(LARGE, device=DEVICE)
    fixed = dist.new_group(pg_options={"staging_bytes": 64 << 20})
    captured, graph = dist.new_group(), torch.cuda.CUDAGraph()
    for group in None, fixed, captured:
        dist.all_reduce(small, group=group)
    store = dist.group.WORLD.get_group_store()
    if rank == 1:
        time.sleep(0.5)
        store.set("late", "")
    dist.all_reduce(large, async_op=True).wait()
    assert store.check(["late"])
    # These return before the peer has made them.
    for key, group in ("grown", None), ("fixed", fixed):
        store.wait([key] * rank)
        dist.all_reduce(large, group=group)
        store.set(key, "")
    with torch.cuda.graph(graph):
        dist.all_reduce(large, group=captured)
        dist.all_reduce(small, group=captured)
    graph.replay()
    dist.all_reduce(large, group=captured)
    assert large.eq(32).all()
    assert small.eq(16).all()


@ON_A_GPU
def test_staging_grows_at_the_first_large_call_even_in_a_capture():
    processes(2, on_group(grows))


def disagrees(rank, size):
    def call(count):
        dist.all_reduce(torch.ones(count, device=DEVICE))
        dist.barrier()

    call(1)
    with pytest.raises((MismatchError, PeerFailedError), match="ranks disagree on the size"):
        call([1, LARGE][rank])


@ON_A_GPU
def test_a_large_call_against_a_small_one_is_a_mismatch():
    processes(2, on_group(disagrees))


def destroyed_by_a_handler(rank, size):
    dist.all_reduce(torch.ones(1, device=DEVICE))
    store = dist.group.WORLD.get_group_store()
    if rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: dist.destroy_process_group())
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(AbortedError):
            dist.all_reduce(torch.ones(LARGE, device=DEVICE))
        # The group's close lets the failed kernel exit. To end before that would fault MPS.
        torch.cuda.synchronize()
        store.set("over", "")
    store.wait(["over"])


@ON_A_GPU
def test_a_signal_handler_can_destroy_a_group_that_waits_to_grow():
    processes(2, on_group(destroyed_by_a_handler))


def on_two_streams(rank, size):
    first, second = (torch.full((1000,), value, device=DEVICE) for value in (1.0, 100.0))
    dist.all_reduce(first)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000 * (rank == 0))
        dist.all_reduce(first)
    dist.all_reduce(second)
    assert second.eq(200).all()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        dist.all_reduce(first)
    dist.barrier()
    assert side.query()
    assert first.eq(8).all()


@ON_A_GPU
def test_calls_on_their_callers_streams_keep_their_order_and_hold_up_a_barrier():
    processes(2, on_group(on_two_streams))
