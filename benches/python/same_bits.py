"""Whether a row's sum has the same bits in an all-reduce of any size, and what that costs.

Our libnccl.so.2 runs against NCCL, both by default and pinned as vLLM's batch-invariant mode pins
it. Four ranks share one GPU, so start MPS first. NCCL then has only its sockets.
"""

import statistics
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from nccl_jobs import DIRECT, SOCKETS, Job, run
from targets import Row, report

RANKS, ROW = 4, 256
SIZES = [4 << 2 * step for step in range(14)]
TIMED = {1 << 10: "1 KiB", 1 << 20: "1 MiB", 1 << 24: "16 MiB", 1 << 28: "256 MiB"}
PINNED = {
    "NCCL_MIN_NCHANNELS": "1",
    "NCCL_MAX_NCHANNELS": "1",
    "NCCL_PROTO": "Simple",
    "NCCL_ALGO": "allreduce:tree",
    "NCCL_NTHREADS": "1",
    "NCCL_SOCKET_NTHREADS": "1",
}


def microseconds(x: torch.Tensor) -> float:
    calls = max(1, min(20, (1 << 24) // x.nbytes))

    def batch() -> float:
        began = time.perf_counter()
        for _ in range(calls):
            dist.all_reduce(x)
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / calls * 1e6

    # Over TCP, some of the first calls of a size take several times as long.
    return statistics.median([batch() for _ in range(10)][5:])


def one_rank(backend: str, path: str, rank: int) -> dict[str, Any]:
    store, timeout = dist.FileStore(path, RANKS), timedelta(seconds=60)
    dist.init_process_group(backend, store=store, rank=rank, world_size=RANKS, timeout=timeout)
    torch.manual_seed(rank)
    row = torch.randn(ROW, device="cuda")
    wanted = row.clone()
    dist.all_reduce(wanted)
    results: dict[str, Any] = {"differing": 0, "us": {}}
    for size in SIZES:
        width = min(ROW, size // 4)
        rows = row[:width].repeat(size // 4 // width, 1)
        dist.all_reduce(rows)
        results["differing"] += bool((rows != wanted[:width]).any())
        if size in TIMED:
            results["us"][TIMED[size]] = microseconds(rows)
    dist.destroy_process_group()
    return results


def main() -> int:
    rows = []
    for name, settings, ours in (
        ("NCCL", SOCKETS, False),
        ("NCCL, pinned", SOCKETS | PINNED, False),
        ("warpwire, TCP", SOCKETS, True),
        ("warpwire, direct", DIRECT, True),
    ):
        results = Job(__file__, RANKS, settings, "drop-in" if ours else "NCCL").result()
        most = 0 if ours else None
        rows.append(Row(f"{name}, sizes with other bits", results["differing"], most=most))
        rows += [Row(f"{name}, {size}, us", us) for size, us in results["us"].items()]
    print(torch.cuda.get_device_name())
    return report(rows)


if __name__ == "__main__":
    run(main, one_rank)
