"""The torch backend's rarer reductions and calls, and what PyTorch's tools see of it."""

import functools
import os
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import DEVICE, noise, on_group, processes, python, same
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed import ReduceOp

from warpwire import InvalidError, MismatchError, PeerFailedError

NEWEST = pytest.mark.skipif(torch.__version__ < "2.16", reason="needs PyTorch 2.16")


def reductions(rank, size):
    ops = {
        ReduceOp.BAND: torch.bitwise_and,
        ReduceOp.BOR: torch.bitwise_or,
        ReduceOp.BXOR: torch.bitwise_xor,
    }
    for dtype in torch.bool, torch.int8, torch.int64:
        everyone = [noise(peer, 77, dtype=dtype) for peer in range(size)]
        for op, apply in ops.items():
            dist.all_reduce(tensor := everyone[rank].clone().to(DEVICE), op)
            same(tensor, functools.reduce(apply, everyone))

    everyone = [noise(peer, size, 50) for peer in range(size)]
    total = sum(one * (peer + 1) / 2 for peer, one in enumerate(everyone))
    value = (rank + 1) / 2
    fp8 = torch.float8_e4m3fn, torch.float8_e5m2
    for dtype in torch.float64, torch.float32, torch.float16, torch.bfloat16, *fp8:
        mine, wanted = everyone[rank].to(dtype).to(DEVICE), total.to(dtype).float()
        for factor in value, torch.tensor([value]).to(DEVICE), torch.tensor([value]).double():
            op = dist._make_nccl_premul_sum(factor)
            dist.all_reduce(tensor := mine.clone(), op)
            same(tensor.float(), wanted)
            dist.reduce_scatter_tensor(part := mine[0].clone(), mine.view(-1), op)
            same(part.float(), wanted[rank])
            dist.reduce(tensor := mine.clone(), 1, op)
            same(tensor.float(), wanted if rank == 1 else everyone[rank])
    for dtype in fp8:
        dist.all_reduce(tensor := everyone[rank].to(dtype).to(DEVICE), ReduceOp.MAX)
        same(tensor.float(), torch.stack(everyone).amax(0))
        for factor in 0.3, 1.125, 1.375, -2.5e-5:
            tensor = torch.tensor([float(rank == 0)]).to(dtype).to(DEVICE)
            dist.all_reduce(tensor, dist._make_nccl_premul_sum(factor))
            same(tensor.float(), torch.tensor([factor]).to(dtype).float())


def test_bitwise_premultiplied_and_fp8_reductions():
    processes(3, on_group(reductions))


def tuned(rank, size):
    options = {"sms": 1, "staging_bytes": 1 << 16, "algorithm": "two_hops"}
    dist.all_reduce(
        tensor := noise(rank, 100_001).to(DEVICE), group=dist.new_group(pg_options=options)
    )
    same(tensor, noise(0, 100_001) + noise(1, 100_001))
    for name, values in ("sms", (1, 2)), ("algorithm", ("one_hop", "two_hops")):
        with pytest.raises((MismatchError, PeerFailedError), match=f"disagree on {name}"):
            dist.new_group(pg_options={name: values[rank]})


def test_options_reach_the_collectives():
    processes(2, on_group(tuned))


def sparse(rank, size):
    everyone = [noise(peer, 6, 3) * (torch.arange(6)[:, None] < 2 * peer) for peer in range(size)]
    for axes in 1, 2:
        # Each entry is there twice, and rank 0 has none.
        half = (everyone[rank] / 2).to_sparse(axes)
        indices, values = half.indices().repeat(1, 2), torch.cat([half.values()] * 2)
        tensor = torch.sparse_coo_tensor(indices, values, half.shape, check_invariants=True)
        dist.all_reduce(tensor)
        assert tensor.is_coalesced()
        same(tensor.mul_(2).to_dense(), 2 * sum(everyone))
    with pytest.raises(InvalidError, match=r"sparse, which cannot be reduced with ReduceOp\.MAX"):
        dist.all_reduce(tensor, ReduceOp.MAX)
    with pytest.raises((MismatchError, PeerFailedError), match="disagree on a sparse tensor"):
        dist.all_reduce(torch.ones(2 + rank).to_sparse())


def test_sparse_tensors():
    processes(3, on_group(sparse))


def full(value, *shape):
    return torch.full(shape, float(value), device=DEVICE)


def coalesced(rank, size):
    group, device, peer = dist.group.WORLD, full(0, 1).device, 1 - rank
    lists = [[full(-1, 2), full(-1, 3, 1)] for _ in range(size)]
    group.allgather_coalesced(lists, [full(rank, 2), full(10 + rank, 3, 1)]).wait()
    assert [[one.sum().item() for one in row] for row in lists] == [[0, 30], [2, 33]]
    assert group._get_sequence_number_for_group() == 1

    first, second, coming = full(1, 2), full(2, 3), full(0, 3_000_000)
    with dist._coalescing_manager(device=device, async_ops=True) as calls:
        dist.all_reduce(first)
        dist.all_reduce(second)
        dist.broadcast(third := full(rank, 1), 1, async_op=True)
        early = dist.irecv(coming, peer)
        dist.isend(full(5 + rank, 3_000_000), peer)
        with pytest.raises(InvalidError, match="starts only at the end"):
            early.wait()
    calls.wait()
    assert (first.tolist(), second.tolist(), third.item()) == ([2, 2], [4, 4, 4], 1)
    assert coming.eq(5 + peer).all()
    assert len(early.get_future().wait()) == 5


def test_coalesced_calls():
    processes(2, on_group(coalesced))


def splits(rank, size):
    for _ in range(2):
        group = dist.split_group(split_ranks=[[2, 0]])
        if rank == 1:
            assert not isinstance(group, dist.ProcessGroup)
            continue
        dist.all_gather_into_tensor(both := full(0, 2), full(rank, 1), group)
        assert both.tolist() == dist.get_process_group_ranks(group) == [2, 0]
        dist.all_reduce(on_cpu := torch.ones(1), group=group)
        assert on_cpu.item() == 2
    dist.barrier()


@NEWEST
@pytest.mark.parametrize("backend", ["warpwire", "cuda:warpwire,cpu:gloo"])
def test_split_group(backend):
    processes(3, on_group(splits, backend))


def profiled(rank, size):
    tensor, activities = full(1, 2, 3), [torch.profiler.ProfilerActivity.CPU]
    dist.all_reduce(tensor)
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        dist.all_reduce(tensor, async_op=True).wait()
        dist.send(tensor, 0) if rank else dist.recv(tensor, 1)
        dist.barrier()
    events = [one for one in profile.events() if one.name.startswith("warpwire:")]
    assert events[0].input_shapes == [[2, 3]]
    assert all(one.time_range.elapsed_us() > 0 for one in events)
    return [one.name.removeprefix("warpwire:") for one in events]


def test_the_profiler_has_an_event_for_each_call():
    assert processes(2, on_group(profiled)) == [
        ["all_reduce", call, "barrier"] for call in ("recv", "send")
    ]


def faked(rank, size):
    # Before 2.8, nothing else imports the kernels for fake tensors.
    import torch.distributed._tools.fake_collectives

    if rank == 0:
        with FakeTensorMode():
            dist.all_reduce(tensor := torch.ones(4))
            dist.all_gather_into_tensor(torch.ones(8), tensor, async_op=True).wait()
            dist.send(tensor, 1)
            dist.barrier()
        dist.broadcast(tensor, 0)
    dist.all_reduce(real := full(1, 4))
    assert real.tolist() == [2] * 4


def test_calls_on_fake_tensors_reach_no_peer():
    processes(2, on_group(faked))


def counted(rank, size):
    from torch.distributed.tensor.debug import CommDebugMode

    with CommDebugMode() as mode:
        dist.all_reduce(tensor := full(1 + rank, 2))
        dist.all_gather_into_tensor(whole := full(0, 4), tensor)
        dist.reduce_scatter_tensor(tensor, whole, async_op=True).get_future().wait()
        dist.broadcast(tensor, 0)
        dist.all_to_all_single(whole, whole.clone())
        dist.barrier()
    assert (tensor.tolist(), whole.tolist()) == ([6, 6], [3] * 4)
    assert list(mode.get_comm_counts().values()) == [1] * 5


@NEWEST
def test_comm_debug_mode_counts_the_calls():
    processes(2, on_group(counted))


def test_the_wheel_has_pytorchs_entry_point():
    (entry,) = entry_points(group="torch.distributed.backends", name="warpwire")
    entry.load()()
    assert dist.Backend.backend_capability["warpwire"] == ["cpu", "cuda"]


@NEWEST
def test_pytorch_finds_the_backend_without_an_import():
    child = python("""
        import torch, torch.distributed as dist
        dist.init_process_group("warpwire", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1))
        print(type(dist.group.WORLD).__module__)
    """)
    output, errors = child.communicate()
    assert output.startswith("warpwire.torch"), errors


#: Some tests of each kind, but none that a busy machine could fail.
QUICK = """
    all_gather_coalesced_(simple|with_empty) all_gather_object_subgroup all_reduce_coalesced_sum
    all_reduce_sum_async broadcast gather_checks irecv isend
    monitored_barrier_gloo_(rank_0_timeout|subgroup) reduce_full_group_max scatter_complex
    send_recv_any_source(_torch_profiler)? send_recv_with_tag sparse_all_reduce_sum
    batch_isend_irecv_gloo_tags DistributedDataParallelCPU accumulate_gradients_no_sync
"""


@NEWEST
@pytest.mark.timeout(900)
def test_pytorchs_own_tests():
    """With WARPWIRE_TEST_PYTORCH=all it runs all that gloo runs on eight ranks."""
    whole = os.environ.get("WARPWIRE_TEST_PYTORCH") == "all"
    arguments = ["--ranks=8"] if whole else [f"^test_{one}$" for one in QUICK.split()]
    command = [sys.executable, Path(__file__).with_name("pytorch_suite.py"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith(f"{112 if whole else 20} passed"), done.stdout
