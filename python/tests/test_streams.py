"""Calls on several streams and in graphs keep their order, and no failed call's result is read."""

import os
import subprocess
import threading

import numpy
import pytest
import torch
import torch.distributed as dist
from support import DEVICE, on_comm, on_group, processes, python, same

import warpwire
from warpwire import deep_ep

ON_A_GPU = pytest.mark.skipif(DEVICE != "cuda", reason="needs WARPWIRE_DEVICE=cuda")
LEN = 1 << 16


def full(value, shape=(LEN,), dtype=torch.float32):
    return torch.full(shape, value, dtype=dtype, device=DEVICE)


def settle():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def two_streams(comm):
    calls, gate, streams = comm.collectives(), comm.rma(), [comm.stream(), comm.stream()]
    tensors = full(1), full(100)
    settle()
    if comm.rank == 0:
        gate.wait_signal([1], 0, stream=streams[0])
        for tensor, stream in zip(tensors, streams, strict=True):
            calls.all_reduce(tensor, tensor, stream=stream)
    comm.barrier()
    if comm.rank == 1:
        calls.all_reduce(tensors[0], tensors[0], stream=streams[0])
        gate.signal(0, 0)
        calls.all_reduce(tensors[1], tensors[1], stream=streams[1])
    streams[1].synchronize()
    same(torch.stack(tensors), torch.stack([full(2), full(200)]))


def test_calls_on_two_streams_keep_their_order():
    processes(2, on_comm(two_streams))


def exports(comm):
    """Rank 1 puts only once rank 0 is about to export, and so the export has to wait."""
    rma, stream = comm.rma(), comm.stream()
    inbox, copy = comm.window("inbox", (2, LEN), "float32"), comm.buffer(LEN, "float32")
    ways = [torch.from_dlpack, numpy.asarray if DEVICE == "cpu" else __import__("cupy").asarray]
    for turn, (export, memory) in enumerate(
        (export, memory) for export in ways for memory in (inbox[1], copy[:LEN])
    ):
        if comm.rank == 0:
            rma.wait_signal([1], 0, stream=stream)
            comm.copy(copy, inbox[1], stream=stream)
        comm.barrier()
        if comm.rank == 0:
            assert export(memory).tolist() == [turn + 1] * LEN
        else:
            threading.Event().wait(0.05)
            rma.put(0, inbox[1], full(turn + 1), signal=0)
        comm.synchronize(stream)
        comm.barrier()


def test_an_export_follows_the_calls_on_its_memory():
    processes(2, on_comm(exports))


def unrelated_exports(comm):
    rma, stream, inbox = comm.rma(), comm.stream(), comm.window("inbox", 4, "float32")
    other = comm.buffer(4, "float32")
    rma.wait_signal([0], 0, stream=stream)
    other.__dlpack__()
    inbox.__dlpack__(stream=-1)
    rma.signal(0, 0)
    stream.synchronize()


def test_an_export_waits_for_nothing_else():
    processes(1, on_comm(unrelated_exports))


def failed_export(comm):
    calls, stream = comm.collectives(), comm.stream()
    data = comm.buffer(4 + comm.rank, "float32")
    calls.all_reduce(data, data, stream=stream)
    with pytest.raises(warpwire.Error, match="disagree"):
        numpy.from_dlpack(data)
    with pytest.raises(warpwire.Error, match="disagree"):
        stream.synchronize()
    assert numpy.from_dlpack(data).shape == data.shape


def test_an_export_raises_the_fault_of_its_call():
    warpwire.run_threads(2, failed_export, device="cpu")


def test_a_call_that_fails_between_its_launches_does_not_fail_the_next():
    def rank(comm):
        # Each pair is a launch. The first one faults long before the last is enqueued.
        sends = [(numpy.ones(1, "float32"), 0)] * 2000
        receives = [(numpy.ones(1, "int32"), 0) for _ in sends]
        with pytest.raises(warpwire.MismatchError, match="element type"):
            comm.collectives().batch(sends=sends, receives=receives)
        data = numpy.ones(4, "float32")
        comm.collectives().all_reduce(data, data)
        assert data.tolist() == [1] * 4

    warpwire.run_threads(1, rank, device="cpu")


def graph_beside_eager(rank, size):
    a, b, graph = full(1), full(1), torch.cuda.CUDAGraph()
    dist.all_reduce(b)
    with torch.cuda.graph(graph):
        dist.all_reduce(b)
    side = torch.cuda.Stream()
    for graph_first in [False, True] * 3:
        a.fill_(1), b.fill_(100)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000 * (rank == 0))
            work = graph.replay() if graph_first else dist.all_reduce(a, async_op=True)
        work = dist.all_reduce(a, async_op=True) if graph_first else graph.replay() or work
        work.wait()
        torch.cuda.synchronize()
        same(torch.stack([a, b]), torch.stack([full(2), full(200)]))


@ON_A_GPU
def test_a_replay_and_an_asynchronous_call_keep_their_order():
    processes(2, on_group(graph_beside_eager))


def decode_in_graphs(rank, size):
    hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(1, 128, size, size)
    buffer = deep_ep.Buffer(dist.group.WORLD, 0, hint, True)
    ids, x = (
        full(1 - rank, (1, 1), torch.int64),
        [full(v, (1, 128), torch.bfloat16) for v in (1, 2, 3)],
    )

    def dispatch(which):
        return buffer.low_latency_dispatch(x[which], ids, 1, size, use_fp8=False)[0]

    dispatch(0)
    graph, side, fork = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        fork.wait_stream(torch.cuda.current_stream())
        torch.cuda._sleep(20_000_000 * (rank == 0))
        rows = [dispatch(0)]
        with torch.cuda.stream(fork):
            rows.append(dispatch(1))
        torch.cuda.current_stream().wait_stream(fork)
    with torch.cuda.stream(side):
        graph.replay()
    rows.append(dispatch(2))
    torch.cuda.synchronize()
    same(torch.stack([one[0, :1] for one in rows]), torch.stack(x))
    buffer.destroy()


@ON_A_GPU
def test_decode_keeps_its_order_within_a_graph_and_beside_it():
    processes(2, on_group(decode_in_graphs))


#: Each has rank 0 make a call that rank 1 does not live to make, and read its result.
READERS = {
    "a replay": """
        dist.all_reduce(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(x)
        die()
        graph.replay()
    """,
    "a save after the error": """
        dist.all_reduce(x)
        die()
        try:
            while True:
                dist.all_reduce(x)
        except warpwire.Error:
            pass
    """,
    "a barrier that nobody waits for": """
        dist.all_reduce(x)
        die()
        dist.all_reduce(x, async_op=True)
        dist.barrier(async_op=True)
        torch.cuda.synchronize()
    """,
    "the core": """
        comm = warpwire.Communicator.from_group()
        calls, stream = comm.collectives(), comm.stream()
        if rank == 0:
            calls.all_reduce(x, x, stream=stream)
        die()
        torch.cuda.synchronize()
    """,
    "deep_ep": """
        buffer = deep_ep.Buffer(dist.group.WORLD, 0, 1 << 20, True)
        ids, tokens = torch.zeros(1, 1, device="cuda").long(), x.bfloat16()[None]
        buffer.low_latency_dispatch(tokens, ids, 1, 2)
        die()
        x = buffer.low_latency_dispatch(tokens, ids, 1, 2)[1]
    """,
}


def after_a_loss(folder, reader, **variables):
    """Rank 0's status, output and errors."""
    code = f"""
        import os, torch, torch.distributed as dist, warpwire.torch
        from warpwire import deep_ep
        rank = int(os.environ["ME"])
        dist.init_process_group("warpwire", "file://{folder}/store", world_size=2, rank=rank)
        x = torch.ones(128, device="cuda")
        def die():
            dist.barrier() if "core" not in {reader!r} else comm.barrier()
            rank and os._exit(1)
        {READERS[reader]}
        print("read", x[0].item(), flush=True)
    """
    # Under MPS, a process that ends with a kernel in flight harms the others.
    variables = os.environ | variables | {"CUDA_MPS_PIPE_DIRECTORY": str(folder)}
    ranks = [python(code, env=variables | {"ME": str(rank)}) for rank in range(2)]
    ranks[1].communicate()
    output, errors = ranks[0].communicate()
    return ranks[0].returncode, output, errors


@ON_A_GPU
@pytest.mark.parametrize("reader", READERS)
def test_a_failed_calls_result_is_never_read(tmp_path, reader):
    status, output, errors = after_a_loss(tmp_path, reader)
    assert (status, output) == (1, ""), errors
    assert "rank 1" in errors


@ON_A_GPU
def test_a_program_can_choose_to_recover_by_itself(tmp_path):
    _, output, errors = after_a_loss(tmp_path, "a replay", WARPWIRE_ON_FAULT="continue")
    assert output.startswith("read"), errors


def two_jobs(store, rank, size):
    """Each job's first rank takes half of the SMs, so neither second rank could start."""
    job, rank = divmod(rank, 2)
    with warpwire.Communicator.from_store(dist.PrefixStore(str(job), store), rank, 2) as comm:
        moe, outcome = comm.moe(experts=2, hidden=128, topk=1, max_tokens=1), ""
        batch = moe.batch()
        x, ids = full(1, (1, 128), torch.bfloat16), full(0, (1, 1), torch.int64)
        torch.cuda.synchronize()
        store.set(f"ready/{job}/{rank}", "")
        store.wait([f"ready/{job}/{rank}" for job in range(2) for rank in range(2)])
        if rank == 1:
            store.wait([f"sent/{job}" for job in range(2)])
            threading.Event().wait(0.2)
        try:
            moe.dispatch(batch, x, ids)
            store.set(f"sent/{job}", "") if rank == 0 else None
            comm.synchronize()
        except warpwire.Error as error:
            outcome = str(error)
        return outcome


@pytest.mark.skipif("CUDA_MPS_PIPE_DIRECTORY" not in os.environ, reason="needs a GPU under MPS")
def test_jobs_that_leave_each_other_no_sms_are_told_so():
    outcomes = processes(4, two_jobs)
    assert any("leave rank 1 no SMs" in outcome for outcome in outcomes), outcomes
    assert not any("timed out" in outcome for outcome in outcomes), outcomes


def leaving_with_replays_queued(rank, size):
    tensor, graph = full(1), torch.cuda.CUDAGraph()
    dist.all_reduce(tensor)
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    torch.cuda._sleep(2_000_000_000 * rank)
    graph.replay()
    if rank == 1:
        dist.destroy_process_group()
    same(tensor, full(4))


@ON_A_GPU
def test_a_rank_that_leaves_is_awaited_for_its_replays():
    processes(2, on_group(leaving_with_replays_queued))


@ON_A_GPU
def test_a_process_that_is_ended_spares_the_other_clients_of_mps():
    bystander = python(
        """
        import torch
        x = torch.ones(4, device="cuda")
        print(x.sum().item(), flush=True), input(), print((x + x).sum().item())
        """,
        stdin=subprocess.PIPE,
    )
    assert bystander.stdout.readline() == "4.0\n"
    ended = python(
        """
        import torch, warpwire
        moe = warpwire.Communicator.from_env().moe(experts=2, hidden=128, topk=1, max_tokens=1)
        x, ids = torch.ones(1, 128, device="cuda").bfloat16(), torch.full((1, 1), 7, device="cuda")
        moe.dispatch(moe.batch(), x, ids)
        torch.cuda.synchronize()
        print("read")
        """
    )
    output, errors = ended.communicate()
    assert (ended.returncode, output) == (1, ""), errors
    assert "ending this process" in errors
    assert bystander.communicate("\n")[0] == "8.0\n"
