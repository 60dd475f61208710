"""MoE prefill through `warpwire.deep_ep`, on 8 ranks that share one GPU. Start MPS first.

If DeepEP is installed, its V1 `Buffer` is timed in the same run, and the targets are checked.
"""

import importlib
import importlib.util
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from warpwire import deep_ep

RANKS, EXPERTS, HIDDEN, TOPK, TOKENS = 8, 256, 7168, 8, 4096
#: For each number of SMs: the most time for a dispatch and a combine, over DeepEP's with 16.
TARGETS = {16: 0.65, 4: 1.0}
CALLS, ROUNDS = 5, 7


def time(call: Callable[[], object]) -> float:
    """Returns the slowest rank's median in µs, over rounds of eager calls."""
    times = []
    for _ in range(ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        dist.barrier()
        call()
        start.record()
        for _ in range(CALLS):
            call()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / CALLS)
    slowest = torch.tensor(statistics.median(times))
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)


def batch(tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    weights, ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOPK)
    return torch.randint(-8, 9, (tokens, HIDDEN), device="cuda").bfloat16(), ids, weights


def report(
    name: str, route: Callable[[], Any], dispatch: Callable[[], Any], combine: Callable[[], Any]
) -> float:
    times = [time(call) for call in (route, dispatch, combine, lambda: (dispatch(), combine()))]
    if dist.get_rank() == 0:
        print(f"{name:<42}", *(f"{one:9.0f}" for one in times), flush=True)
    return times[-1]


def first_interface(name: str, library: Any, buffer: Any, sms: int) -> float:
    (x, ids, weights), buffer_type = batch(TOKENS), library.Buffer
    buffer_type.set_num_sms(sms)
    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)

    def route() -> Any:
        return buffer.dispatch(x, None, per_rank, None, in_rank, per_expert, ids, weights)

    handle = route()[4]
    outputs = buffer.dispatch(x, handle)[0].clone()
    assert torch.equal(buffer.combine(outputs, handle)[0], x * in_rank.sum(1, keepdim=True))
    calls = lambda: buffer.dispatch(x, handle), lambda: buffer.combine(outputs, handle)
    return report(f"{name}, {sms} SMs", route, *calls)


def second_interface(tokens: int, expand: bool) -> None:
    sizes: Any = {"num_max_tokens_per_rank": tokens, "hidden": HIDDEN, "num_topk": TOPK}
    buffer, (x, ids, weights) = deep_ep.ElasticBuffer(dist.group.WORLD, **sizes), batch(tokens)

    def route() -> Any:
        exact = tokens == TOKENS
        return buffer.dispatch(x, ids, weights, None, EXPERTS, do_expand=expand, do_cpu_sync=exact)

    handle = route()[3]
    outputs = buffer.dispatch(x, handle=handle, do_expand=expand)[0].clone()
    copies = TOPK if expand else torch.eye(RANKS, device="cuda")[ids // (EXPERTS // RANKS)].amax(1)
    wanted = x * (copies if isinstance(copies, int) else copies.sum(1, keepdim=True).bfloat16())
    assert torch.equal(buffer.combine(outputs, handle)[0], wanted)
    calls: list[Callable[[], Any]] = [
        route,
        lambda: buffer.dispatch(x, handle=handle, do_expand=expand),
        lambda: buffer.combine(outputs, handle),
    ]
    name = f"ElasticBuffer, {tokens} tokens" + ", expanded" * expand
    report(name, *(calls if tokens == TOKENS else map(captured, calls)))
    buffer.destroy()


def captured(call: Callable[[], object]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def one_rank(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    torch.manual_seed(rank)
    if rank == 0:
        print(f"{torch.cuda.get_device_name():<42}", "   routed  dispatch   combine      both")
    ours, hint = {}, deep_ep.Config().get_nvl_buffer_size_hint(2 * HIDDEN, RANKS)
    for name, size in ("Buffer, no num_nvl_bytes", 0), ("Buffer", hint):
        buffer = deep_ep.Buffer(dist.group.WORLD, size)
        ours = {sms: first_interface(name, deep_ep, buffer, sms) for sms in TARGETS}
        buffer.destroy()
    for tokens in TOKENS, 8:
        for expand in False, True:
            second_interface(tokens, expand)
    if not importlib.util.find_spec("deep_ep"):
        if rank == 0:
            print("DeepEP is not installed, so no target is checked")
        return
    library = importlib.import_module("deep_ep")
    theirs = first_interface("DeepEP", library, library.Buffer(dist.group.WORLD, 1 << 30), 16)
    dist.barrier()
    if rank == 0:
        for sms, most in TARGETS.items():
            print(f"{sms} SMs over DeepEP's 16: {ours[sms] / theirs:.2f}, and the target is {most}")
        assert all(ours[sms] <= most * theirs for sms, most in TARGETS.items())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as shared:
        torch.multiprocessing.start_processes(one_rank, (shared,), RANKS, start_method="fork")
