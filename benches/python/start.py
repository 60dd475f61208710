"""The time from `init_process_group` to the first sum, against NCCL's in the same run.

The driver's cache of compiled kernels is off, and each sample has processes of its own, which have
their CUDA context already. They share one GPU, so start MPS first. NCCL then has only its sockets
for two ranks, and its direct route is measured with one.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from targets import Row, report

import warpwire.torch  # noqa: F401

SAMPLES = 3
TIMEOUT = timedelta(seconds=100)
SOCKETS = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}
TCP = {"WARPWIRE_HOSTS": "2", "WARPWIRE_NET": "tcp"}

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["torch", "warpwire.torch"])


def one_rank(backend: str, size: int, settings: dict[str, str], path: str, rank: int) -> float:
    # Ranks that seem to NCCL to be on different hosts may share a GPU.
    os.environ.update(settings, CUDA_CACHE_DISABLE="1", NCCL_HOSTID=f"host-{rank}")
    x = torch.ones(1024, device="cuda")
    torch.cuda.synchronize()
    store = dist.FileStore(path, size)
    store.set(f"ready/{rank}", "")
    store.wait([f"ready/{other}" for other in range(size)], TIMEOUT)
    began = time.perf_counter()
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    dist.all_reduce(x)
    sums = x.tolist()
    seconds = time.perf_counter() - began
    assert sums == [size] * len(sums)
    dist.destroy_process_group()
    return seconds


def sample(backend: str, size: int, settings: dict[str, str]) -> float:
    """The seconds of the slowest rank."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, context) as ranks:
        return max(
            ranks.map(partial(one_rank, backend, size, settings, f"{folder}/s"), range(size))
        )


def main() -> int:
    def seconds(backend: str, size: int, settings: dict[str, str]) -> float:
        return statistics.median(sample(backend, size, settings) for _ in range(SAMPLES))

    nccl = {size: seconds("nccl", size, SOCKETS) for size in (1, 2)}
    rows = [Row("NCCL, 1 rank, s", nccl[1]), Row("NCCL, 2 ranks, sockets, s", nccl[2])]
    for name, size, settings in ("1 rank", 1, {}), ("2 ranks", 2, {}), ("2 ranks, TCP", 2, TCP):
        ours = seconds("warpwire", size, settings)
        rows += [Row(f"{name}, s", ours), Row(f"{name}, over NCCL", ours / nccl[size], most=1)]
    print(torch.cuda.get_device_name())
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
