"""The fused operations, against our collectives followed by cuBLAS or by PyTorch's compiled norm.

The ranks share one GPU, so start MPS first. A time is the slowest rank's, while all do the same
work, and the variants take turns.
"""

import importlib
import json
import os
import statistics
import tempfile
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from launched import launch, own_ranks, run
from targets import Row, report

import warpwire
from warpwire.fused import Fused

TOKENS, HIDDEN, INTERMEDIATE = 8192, 8192, 28672
NORM_TOKENS, NORM_HIDDEN, NORMS_IN_A_GRAPH = 32, 7168, 100
TURNS, CALLS = 7, 3
PRODUCTS = "all-gather + matmul", "matmul + reduce-scatter"


def random(*shape: int, scale: float = 1) -> torch.Tensor:
    return (torch.randn(*shape, device="cuda") * scale).bfloat16()


def assert_close(found: torch.Tensor, wanted: torch.Tensor) -> None:
    assert (found - wanted).float().norm() < 5e-3 * wanted.float().norm()


def milliseconds(
    comm: warpwire.Communicator, variants: Mapping[str, Callable[[], object]]
) -> dict[str, float]:
    def once(work: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        comm.barrier()
        start.record()
        for _ in range(CALLS):
            work()
        end.record()
        comm.synchronize()
        times = comm.all_gather(json.dumps(start.elapsed_time(end) / CALLS).encode())
        return float(max(map(json.loads, times)))

    turns = [[once(work) for work in variants.values()] for _ in range(TURNS + 1)][1:]
    return dict(zip(variants, map(statistics.median, zip(*turns, strict=True)), strict=True))


def products(comm: warpwire.Communicator, store: str) -> list[dict[str, float]]:
    """The weights are laid out as `nn.Linear` keeps them."""
    fused, ours, width = Fused(comm), comm.collectives(), INTERMEDIATE // comm.size
    x, up = random(TOKENS // comm.size, HIDDEN), random(2 * width, HIDDEN, scale=0.01).T
    h, down = random(TOKENS, width), random(HIDDEN, width, scale=0.01).T
    gathered, partial, mine = random(TOKENS, HIDDEN), random(TOKENS, HIDDEN), torch.empty_like(x)

    def gather_then_multiply() -> torch.Tensor:
        ours.all_gather(gathered, x)
        return gathered @ up

    def multiply_then_scatter() -> torch.Tensor:
        ours.reduce_scatter(mine, h @ down)
        return mine

    both: list[dict[str, Callable[[], object]]] = [
        {
            "fused": lambda: fused.all_gather_matmul(x, up),
            "unfused": gather_then_multiply,
            "cuBLAS": lambda: gathered @ up,
            "transfer": lambda: ours.all_gather(gathered, x),
        },
        {
            "fused": lambda: fused.matmul_reduce_scatter(h, down),
            "unfused": multiply_then_scatter,
            "cuBLAS": lambda: h @ down,
            "transfer": lambda: ours.reduce_scatter(mine, partial),
        },
    ]
    assert_close(fused.all_gather_matmul(x, up), gather_then_multiply())
    assert_close(fused.matmul_reduce_scatter(h, down), multiply_then_scatter())
    if store:
        importlib.import_module("torch.distributed._symmetric_memory")
        dist.init_process_group("gloo", f"file://{store}", rank=comm.rank, world_size=comm.size)
        theirs, group = torch.ops.symm_mem, dist.group.WORLD.group_name  # type: ignore[union-attr]
        both[0]["symm_mem"] = lambda: theirs.fused_all_gather_matmul(
            x, [up], 0, group, return_A=False
        )
        both[1]["symm_mem"] = lambda: theirs.fused_matmul_reduce_scatter(h, down, "sum", 0, group)
    return [milliseconds(comm, variants) for variants in both]


def norm(comm: warpwire.Communicator) -> dict[str, float]:
    fused, ours = Fused(comm), comm.collectives()
    x, residual, weight = (
        random(NORM_TOKENS, NORM_HIDDEN),
        random(NORM_TOKENS, NORM_HIDDEN),
        random(NORM_HIDDEN),
    )
    total = torch.empty_like(x)

    @torch.compile
    def add_and_norm(total: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        new = total + residual
        return torch.nn.functional.rms_norm(new, [NORM_HIDDEN], weight, 1e-6), new

    def unfused() -> tuple[torch.Tensor, torch.Tensor]:
        ours.all_reduce(total, x)
        return add_and_norm(total)

    def graph_of(work: Callable[[], object]) -> Callable[[], None]:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(NORMS_IN_A_GRAPH):
                work()
        return graph.replay

    def one_call() -> tuple[torch.Tensor, torch.Tensor]:
        return fused.all_reduce_rms_norm(x, residual, weight)

    for found, wanted in zip(one_call(), unfused(), strict=True):
        assert_close(found, wanted)
    times = milliseconds(comm, {"fused": graph_of(one_call), "unfused": graph_of(unfused)})
    return {name: 1e3 * time / NORMS_IN_A_GRAPH for name, time in times.items()}


def one_rank(comm: warpwire.Communicator, store: str) -> object:
    torch.manual_seed(comm.rank)
    return {"norm": norm(comm) if comm.size == 4 else None, "products": products(comm, store)}


def rows_of(ranks: int, route: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        store = os.path.join(folder, "store") if route == "direct" else ""
        found = launch(ranks, route, own_ranks(store), TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1")
    rows = []
    for name, ms in zip(PRODUCTS, found["products"], strict=True):
        case = f"{route}, {ranks} ranks, {name}"
        rows += [Row(f"{case}: {variant}, ms", value) for variant, value in ms.items()]
        if route == "direct":
            rows.append(Row(f"{case}: over unfused", ms["fused"] / ms["unfused"], most=1.1))
        else:
            slower = max(ms["cuBLAS"], ms["transfer"])
            rows.append(Row(f"{case}: over the slower part", ms["fused"] / slower, most=1.2))
    if us := found["norm"]:
        rows += [Row(f"{route}, norm: {variant}, us", value) for variant, value in us.items()]
        most = 0.7 if route == "direct" else None
        rows.append(Row(f"{route}, norm: over unfused", us["fused"] / us["unfused"], most=most))
    return rows


def main() -> int:
    rows = [row for route in ("direct", "tcp") for ranks in (2, 4) for row in rows_of(ranks, route)]
    print(torch.cuda.get_device_name())
    return report(rows)


if __name__ == "__main__":
    run(main, one_rank)
