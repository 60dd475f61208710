"""The torch.distributed backend, with gloo on CPU tensors as its reference."""

import copy
import datetime
import functools
import os
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from support import DEVICE, PATIENCE, ROOT, kill, noise, on_group, processes, python, same
from torch.distributed import ReduceOp
from torch.utils._python_dispatch import TorchDispatchMode

from warpwire import DeadlineError, InvalidError, MismatchError, PeerFailedError
from warpwire.torch import _batches

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES += [torch.int8, torch.uint8, torch.int32, torch.int64]


def test_ddp_under_torchrun_ends_with_the_weights_of_gloo(tmp_path):
    ours = (ROOT / "examples/python/ddp.py").read_text()
    gloo = ours.replace("import warpwire.torch", "").replace('"warpwire"', '"gloo"')
    for name, text in ("warpwire", ours), ("gloo", gloo):
        (tmp_path / f"with_{name}.py").write_text(text)
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        script = [f"with_{name}.py", "--device", DEVICE, "--save", f"{name}.pt"]
        command = [*launcher, "--local-addr=127.0.0.1", "--nproc_per_node=2", *script]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert f"{name}: the last loss" in done.stdout, done.stderr
        assert done.returncode == 0, done.stderr
    torch.testing.assert_close(
        torch.load(tmp_path / "warpwire.pt"), torch.load(tmp_path / "gloo.pt")
    )


def calls(rank, size, count, make):
    """Each yields its results, given a group. `make` gives new tensors, the same for each group."""

    def all_reduce(group):
        for op in ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT:
            dist.all_reduce(tensor := make(count), op, group)
            yield tensor

    def reduce(group):
        dist.reduce(tensor := make(count), 1, group=group)
        yield from [tensor] * (rank == 1)

    def broadcast(group):
        dist.broadcast(tensor := make(count), size - 1, group, async_op=True).wait()
        yield tensor

    def all_gather(group):
        dist.all_gather(parts := [make(count) for _ in range(size)], make(count), group)
        dist.all_gather_into_tensor(flat := make(size * count), make(count), group)
        yield from [*parts, flat]

    def reduce_scatter(group):
        one, parts = make(count), [make(count) for _ in range(size)]
        # The gloo of torch 2.7 takes no list.
        if group and torch.__version__ < "2.8":
            dist.reduce_scatter_tensor(one, torch.cat(parts), group=group)
        else:
            dist.reduce_scatter(one, parts, group=group)
        dist.reduce_scatter_tensor(other := make(count), make(size * count), group=group)
        yield from [one, other]

    def gather_and_scatter(group):
        parts = [make(count) for _ in range(size)] if rank == 1 else None
        dist.gather(make(count), parts, 1, group)
        dist.scatter(mine := make(count), parts and parts[::-1], 1, group)
        yield from [mine, *(parts or ())]

    def all_to_all(group):
        dist.all_to_all_single(even := make(size * count), make(size * count), group=group)
        going = [(rank + 2 * peer) % 3 * count for peer in range(size)]
        coming = [(peer + 2 * rank) % 3 * count for peer in range(size)]
        dist.all_to_all_single(
            rows := make(sum(coming), 2), make(sum(going), 2), coming, going, group
        )
        yield from [even, rows]

    def ring(group):
        receive = dist.P2POp(dist.irecv, tensor := make(count), (rank - 1) % size, group)
        send = dist.P2POp(dist.isend, make(count), (rank + 1) % size, group)
        for work in dist.batch_isend_irecv([receive, send]):
            work.wait()
        yield tensor

    return (
        all_reduce,
        reduce,
        broadcast,
        all_gather,
        reduce_scatter,
        gather_and_scatter,
        all_to_all,
        ring,
    )


def compare(cases, rank, size):
    gloo = dist.new_group(backend="gloo")
    for dtype, count in cases:
        results = []
        for group, device in (None, DEVICE), (gloo, "cpu"):
            seeds = iter(range(1000 * rank, 1000 * rank + 1000))

            def make(*shape, seeds=seeds, device=device, dtype=dtype):
                return noise(next(seeds), *shape, dtype=dtype).to(device)

            results.append([list(call(group)) for call in calls(rank, size, count, make)])
        for call, found, wanted in zip(calls(0, 0, 0, None), *results, strict=True):
            torch.testing.assert_close(
                [one.cpu() for one in found],
                wanted,
                rtol=0,
                atol=0,
                msg=lambda text, case=(call.__name__, dtype, count): f"{case}: {text}",
            )
    dist.barrier()


def test_each_collective_gives_what_gloo_gives():
    cases = [(dtype, count) for dtype in DTYPES for count in (1, 1237)]
    cases += [(torch.bool, 7), (torch.float32, 0), (torch.bfloat16, 300_007)]
    processes(3, on_group(functools.partial(compare, cases)))


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def compare_in_a_mode(rank, size):
    with Passing():
        compare([(torch.float32, 5)], rank, size)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="needs PyTorch 2.16")
def test_the_same_through_the_dispatcher():
    processes(2, on_group(compare_in_a_mode))


def test_the_same_across_a_network():
    cases = [(torch.float16, 3), (torch.int64, 40_001)]
    processes(2, on_group(functools.partial(compare, cases), pg_options={"hosts": 2}))


def beyond_gloo(rank, size):
    everyone = [noise(peer, 5, 4).to(DEVICE) for peer in range(size)]
    total, mine = sum(everyone), everyone[rank]
    crooked = mine.clone()
    dist.all_reduce(crooked.t()[1:3], ReduceOp.AVG)
    same(crooked[:, 1:3], total[:, 1:3] / size)
    same(crooked[:, 0], mine[:, 0])
    dist.all_reduce(waves := torch.complex(mine, -mine))
    same(waves, torch.complex(total, -total))
    dist.all_reduce(scalar := torch.tensor(rank + 1.0, device=DEVICE, requires_grad=True))
    assert scalar.item() == 3
    with torch.inference_mode():
        dist.broadcast(frozen := mine.clone().t(), 1)
    same(frozen, everyone[1].t())

    ragged = [mine.new_empty(1 + peer, 4) for peer in range(size)]
    dist.all_gather(ragged, mine[: 1 + rank])
    same(torch.cat(ragged), torch.cat([everyone[0][:1], everyone[1][:2]]))
    dist.reduce_scatter(ragged[rank], [mine[:1], mine[3:]])
    same(ragged[rank], [total[:1], total[3:]][rank])
    dist.all_to_all(
        parts := [mine.new_empty(2 + rank) for _ in range(size)], [mine[0, :2], mine[:3, 1]]
    )
    same(torch.stack(parts), torch.stack([[one[0, :2], one[:3, 1]][rank] for one in everyone]))
    dist.all_gather_into_tensor(
        fp8 := mine.new_empty(2, 5, 4, dtype=torch.float8_e4m3fn), mine.to(fp8.dtype)
    )
    same(fp8.float(), torch.stack(everyone))
    if hasattr(dist, "gather_single"):
        dist.gather_single(mine, whole := mine.new_zeros(2, 5, 4) if rank else None, 1)
        if rank:
            same(whole, torch.stack(everyone))
    dist.all_gather_object(words := [None] * size, {"rank": rank})
    assert words == [{"rank": 0}, {"rank": 1}]

    same(functional.all_reduce(mine, "sum", dist.group.WORLD).wait(), total)
    same(functional.all_gather_tensor(mine, 0, dist.group.WORLD).wait(), torch.cat(everyone))
    works = [dist.all_reduce(mine * turn, async_op=True) for turn in range(3)]
    for turn, work in enumerate(works):
        same(work.get_future().wait()[0], total * turn)
        assert work.is_completed()

    pending = functional.all_reduce(mine, "sum", dist.group.WORLD)
    dist.all_reduce(pending)
    same(pending.wait(), 2 * total)
    dist.group.WORLD.allreduce(bare := mine.clone()).wait()
    same(bare, total)

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    same(dist.all_reduce(mine.clone(), async_op=True).get_future().then(again).wait(), 2 * total)

    # Several long messages each way, with the receives first.
    long = [noise(10 * peer + turn, 5_000_000).to(DEVICE) for peer in range(2) for turn in range(2)]
    coming = [torch.empty_like(one) for one in long[:2]]
    batch = [dist.P2POp(dist.irecv, one, 1 - rank) for one in coming]
    batch += [dist.P2POp(dist.isend, one, 1 - rank) for one in long[2 * rank :][:2]]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    same(torch.cat(coming), torch.cat(long[2 - 2 * rank :][:2]))

    if DEVICE == "cuda":
        with pytest.raises(NotImplementedError, match="recv from any source"):
            dist.recv(mine)
    dist.barrier()


def test_other_tensors_and_forms():
    processes(2, on_group(beyond_gloo))


def batch(rank, size):
    group, seen = dist.group.WORLD, []
    post = group._batches.post
    group._batches.post = lambda *given: seen.append(_batches.enclosing()) or post(*given)
    peer = 1 - rank
    transfers = [dist.P2POp(op, ones(1), peer, tag=3) for op in (dist.isend, dist.irecv)]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()
    assert [(sends, to, tag) for sends, _, to, tag in seen[0]] == [
        (True, peer, 3),
        (False, peer, 3),
    ]
    dist.barrier()


def test_the_first_transfer_of_a_batch_finds_the_others():
    processes(2, on_group(batch))


def sharded(rank, size):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    os.environ["LOCAL_RANK"] = "0"
    torch.manual_seed(0)
    models = [model := torch.nn.Linear(5, 7).to(DEVICE), copy.deepcopy(model)]
    fully_shard(models[0], mesh=init_device_mesh(DEVICE, (size,)))
    batches = [noise(peer, 3, 5).to(DEVICE) for peer in range(size)]
    models[0](batches[rank]).square().mean().backward()
    models[1](torch.cat(batches)).square().mean().backward()
    torch.testing.assert_close(models[0].weight.grad.full_tensor(), models[1].weight.grad)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    whole = {name: value + 1 for name, value in models[1].state_dict().items() if rank == 0}
    set_model_state_dict(models[0], whole, options=options)
    same(models[0].weight.full_tensor(), models[1].weight + 1)


def test_fsdp():
    processes(2, on_group(sharded))


def beside_gloo(rank, size):
    dist.all_reduce(bits := torch.tensor([1 + 2 * rank]), ReduceOp.BXOR)
    dist.all_gather_into_tensor(both := torch.zeros(2), torch.tensor([rank + 1.0]))
    dist.all_gather_object(ranks := [None] * size, rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([2.0 * rank])).backward()
    dist.all_reduce(sparse := torch.ones(1).to_sparse())
    assert sparse.to_dense().item() == 2
    dist.group.WORLD.monitored_barrier(datetime.timedelta(seconds=PATIENCE))
    dist.all_reduce(torch.ones(1), group=dist.new_group())
    assert dist.group.WORLD._get_sequence_number_for_group() == 0
    assert isinstance(dist.group.WORLD._get_backend(torch.device("cpu")), dist.ProcessGroupGloo)
    dist.all_reduce(ours := ones(1))
    dist.barrier()
    return bits.item(), both.tolist(), ranks, model.module.weight.grad.item(), ours.item()


@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:warpwire", "cuda:warpwire,cpu:gloo"])
def test_another_backend_keeps_the_device_that_it_is_named_for(backend):
    assert processes(2, on_group(beside_gloo, backend)) == [(2, [1, 2], [0, 1], 1, 2)] * 2


def only_one_device(rank, size):
    with pytest.raises(InvalidError, match="is on cpu; in this group warpwire serves cuda"):
        dist.all_reduce(torch.ones(1))
    dist.barrier()


def test_a_device_that_the_backend_string_leaves_out_is_refused():
    processes(2, on_group(only_one_device, "cuda:warpwire"))


def subgroups(rank, size):
    pair, alone = dist.new_group([0, 2]), dist.new_group([1])
    group = alone if rank == 1 else pair
    dist.all_reduce(tensor := torch.tensor([rank + 1], device=DEVICE), group=group)
    if rank == 2:
        dist.send(tensor + 10, 0, pair, tag=7)
    if rank == 0:
        dist.recv(tensor, 2, pair, tag=7)
    dist.destroy_process_group(group)
    dist.barrier()
    return tensor.item()


def test_subgroups():
    bound = {"device_id": torch.device("cuda", 0)} if DEVICE == "cuda" else {}
    assert processes(3, on_group(subgroups, **bound)) == [14, 2, 4]


def ones(*shape, **options):
    return torch.ones(*shape, device=DEVICE, **options)


class Hollow(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


MISTAKES = {
    "size": (lambda rank: dist.all_reduce(ones(3 + rank)), MismatchError, "the size"),
    "dtype": (
        lambda rank: dist.all_reduce(ones(3, dtype=DTYPES[rank])),
        MismatchError,
        "the element type",
    ),
    "message": (
        lambda rank: dist.recv(ones(2), 0) if rank else dist.send(ones(1), 1),
        MismatchError,
        "disagree on the size",
    ),
    "peer": (
        lambda rank: dist.group.WORLD.send([ones(1)], 2, 0) if rank else dist.recv(ones(1), 1),
        InvalidError,
        "the peer is 2",
    ),
    "output": (
        lambda rank: dist.all_gather_into_tensor(ones(4 + rank), ones(2)),
        InvalidError,
        "the output has 5 elements",
    ),
    "splits": (
        lambda rank: dist.all_to_all_single(ones(2), ones(2), [1, 1], [1, 1 + rank]),
        InvalidError,
        r"input_splits is \[1, 2\]",
    ),
    "reduction": (
        lambda rank: dist.all_reduce(ones(2), ReduceOp.BXOR if rank else ReduceOp.SUM),
        InvalidError,
        "cannot be reduced with ReduceOp.BXOR",
    ),
    "wrapper": (
        lambda rank: dist.all_reduce(
            torch.Tensor._make_wrapper_subclass(Hollow, (2,)) if rank else ones(2)
        ),
        InvalidError,
        "Hollow with no memory",
    ),
    "device": (
        lambda rank: dist.all_reduce(ones(2).to("meta" if rank else DEVICE)),
        InvalidError,
        "the tensor is on meta",
    ),
}
if DEVICE == "cuda":
    MISTAKES["tag"] = (
        lambda rank: dist.recv(ones(1), 0, tag=1) if rank else dist.send(ones(1), 1, tag=2),
        MismatchError,
        "tag",
    )


def mistakes(rank, size):
    for call, kind, words in MISTAKES.values():
        dist.all_reduce(ones(1))
        dist.barrier()
        with pytest.raises((kind, PeerFailedError), match=words):  # noqa: PT012
            call(rank)
            dist.barrier()
        store = dist.PrefixStore(words, dist.group.WORLD.get_group_store())
        dist.destroy_process_group()
        dist.init_process_group("warpwire", store=store, rank=rank, world_size=size)


def test_a_mistake_is_named_on_every_rank_and_a_new_group_works():
    processes(2, on_group(mistakes))


def refused_alike(rank, size):
    flat = ones(6)
    refusals = {
        "ReduceOp.BOR": lambda: dist.all_reduce(ones(2), ReduceOp.BOR),
        "ReduceOp.AVG": lambda: dist.all_reduce(ones(2, dtype=torch.bool), ReduceOp.AVG),
        "is no int32": lambda: dist.all_reduce(
            ones(2, dtype=torch.int32), dist._make_nccl_premul_sum(0.5)
        ),
        "has 5 elements": lambda: dist.all_gather_into_tensor(ones(5), ones(2)),
        "overlaps": lambda: dist.all_gather_into_tensor(flat[:4], flat[1:3]),
        "the root is 2": lambda: dist.broadcast(ones(1), group_src=2),
        "input_splits": lambda: dist.all_to_all_single(ones(2), ones(2), [1, 1], [1, 2]),
        "is on meta": lambda: dist.all_reduce(ones(2).to("meta")),
    }
    store = dist.group.WORLD.get_group_store()
    for words, call in refusals.items():
        before = dist.all_reduce(early := ones(1), async_op=True)
        # A refusal does not wait for the peers.
        if rank == 1:
            store.wait([words])
        for _ in range(2):
            with pytest.raises(InvalidError, match=words):
                call()
        store.set(words, "")
        dist.all_reduce(later := ones(2))
        before.wait()
        assert (early.tolist(), later.tolist()) == ([2], [2, 2])


@pytest.mark.parametrize("hosts", [None, 2])
def test_a_refusal_on_all_ranks_leaves_the_group_usable(hosts):
    processes(2, on_group(refused_alike, pg_options={"hosts": hosts}))


def refused_by_one(rank, size):
    """Rank 1 goes on to a call that would match the one that it has refused."""
    dist.all_reduce(ones(1))
    dist.barrier()
    if rank == 1:
        with pytest.raises(InvalidError, match="BAND"):
            dist.all_reduce(ones(2), ReduceOp.BAND)
    with pytest.raises(InvalidError if rank else PeerFailedError, match="BAND"):  # noqa: PT012
        dist.all_reduce(ones(2))
        dist.barrier()


def test_the_call_after_a_refusal_is_not_taken_for_the_refused_one():
    processes(2, on_group(refused_by_one))


def dies_in_training(rank, size):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    kill(0)
    with pytest.raises(RuntimeError, match="rank 0"):
        loss.backward()
    with pytest.raises(PeerFailedError, match="rank 0"):
        dist.barrier()


def test_a_rank_that_dies_raises_on_the_others():
    processes(2, on_group(dies_in_training), dying=[0])


def leaves_early(rank, size):
    dist.all_reduce(tensor := ones(1))
    if rank == 0:
        return
    time.sleep(0.3)
    dist.send(tensor, 2) if rank == 1 else dist.recv(tensor, 1)
    dist.recv(tensor, 2) if rank == 1 else dist.send(tensor, 1)
    if rank == 2:
        dist.recv(tensor, 1)
    else:
        dist.send(tensor, 2)
        tensor.item()
    with pytest.raises(PeerFailedError, match=r"rank 0 \(pid .* left the job"):
        dist.barrier()


def test_a_rank_that_leaves_disturbs_only_the_calls_that_need_it():
    processes(3, on_group(leaves_early, timeout=3600))


def late(rank, size):
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    if rank == 0:
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        with pytest.raises(DeadlineError, match="still in flight"):
            work.wait(datetime.timedelta(milliseconds=10))
        with pytest.raises(DeadlineError, match=r"(?s)timed out after 3.* timeout "):
            work.wait()
    dist.barrier()


def test_the_groups_timeout():
    processes(2, on_group(late))


def shortened(rank, size):
    group = dist.new_group()
    dist.all_reduce(ones(1), group=group)
    dist.barrier(group)
    with pytest.raises(InvalidError, match="a deadline is above zero"):
        group.set_timeout(datetime.timedelta(0))
    dist.barrier()
    if rank == 0:
        group.set_timeout(datetime.timedelta(seconds=0.5))
        with pytest.raises(DeadlineError, match=r"timed out after (0\.5|500)"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()
    if rank == 1:
        with pytest.raises(PeerFailedError, match="timed out"):  # noqa: PT012
            for _ in range(2):
                dist.all_reduce(torch.ones(1), group=group)


def test_a_timeout_can_be_changed():
    processes(2, on_group(shortened))


def test_the_interpreter_exits_cleanly_without_destroy_process_group(tmp_path):
    code = f"""
        import os, torch, torch.distributed as dist
        threads = os.listdir("/proc/self/task")
        import warpwire.torch, warpwire.deep_ep
        assert threads == os.listdir("/proc/self/task") and not torch.cuda.is_initialized()
        rank = int(os.environ["R"])
        dist.init_process_group("warpwire", "file://{tmp_path}/s", rank=rank, world_size=2)
        buffer = warpwire.deep_ep.Buffer(dist.group.WORLD, 0, 1 << 20, True)
        work = dist.all_reduce(tensor := torch.ones(1 << 20, device="{DEVICE}"), async_op=True)
        if rank:
            work.wait()
            print(int(tensor.sum()) >> 20)
    """
    children = [python(code, env=os.environ | {"R": str(rank)}) for rank in range(2)]
    outputs = [child.communicate() for child in children]
    assert [out for out, _ in outputs] == ["", "2\n"]
    assert [line for _, err in outputs for line in err.splitlines() if "MPS" not in line] == []
    assert [child.returncode for child in children] == [0, 0]


def test_a_torch_that_would_hang_is_refused():
    child = python("""
        import torch
        torch.__version__ = type(torch.__version__)("2.6.0+cu124")
        import warpwire.torch
    """)
    assert "needs PyTorch 2.7 or later, and this is 2.6.0+cu124" in child.communicate()[1]


def reuses_memory(rank, size):
    """An earlier call holds up the one whose input is freed, and the same size is allocated."""
    count = 1 << 18
    dist.all_gather_into_tensor(output := ones(2 * count), ones(count))
    torch.full((count,), 7.0, device=DEVICE)
    for waits in True, False:
        output.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            first = dist.all_reduce(ones(1), async_op=True)
        address = (source := ones(count)).data_ptr()
        work = dist.all_gather_into_tensor(output, source, async_op=True)
        del source
        if not waits:
            del work
        other = torch.full((count,), 7.0, device=DEVICE)
        if waits:
            assert other.data_ptr() != address
            held = torch.cuda.memory_allocated()
            work.wait()
            assert torch.cuda.memory_allocated() < held
        first.wait()
        dist.barrier()
        assert output.eq(1).all()


@pytest.mark.skipif(DEVICE != "cuda", reason="needs WARPWIRE_DEVICE=cuda")
def test_a_calls_memory_is_not_reused_before_it_is_over():
    processes(2, on_group(reuses_memory))


def streams_and_graphs(rank, size):
    dist.all_reduce(tensor := ones(1001))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.cuda._sleep(200_000_000)
        tensor.fill_(rank + 1)
        dist.all_reduce(tensor)
        assert tensor.tolist() == [3] * 1001
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    for _ in range(3):
        graph.replay()
    assert tensor.tolist() == [24] * 1001


@pytest.mark.skipif(DEVICE != "cuda", reason="needs WARPWIRE_DEVICE=cuda")
def test_calls_follow_the_current_stream_and_can_be_captured():
    processes(2, on_group(streams_and_graphs))
