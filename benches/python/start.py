"""The time from `init_process_group` to the first sum, against NCCL's in the same run.

The driver's cache of compiled kernels is off, and each sample has processes of its own, which have
their CUDA context already. They share one GPU, so start MPS first. NCCL then has only its sockets
for two ranks, and its direct route is measured with one.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from targets import Row, report

import warpwire.torch  # noqa: F401

SAMPLES = 3
SOCKETS = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}
TCP = {"WARPWIRE_HOSTS": "2", "WARPWIRE_NET": "tcp"}


def one_rank(backend: str, rank: int, size: int, path: str) -> None:
    # Ranks that seem to be on different hosts may share a GPU.
    os.environ["NCCL_HOSTID"] = f"host-{rank}"
    x = torch.ones(1024, device="cuda")
    torch.cuda.synchronize()
    store = dist.FileStore(path, size)
    store.add("ready", 1)
    while store.add("ready", 0) < size:
        time.sleep(0.001)
    began = time.perf_counter()
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    dist.all_reduce(x)
    sums = x.tolist()
    print(time.perf_counter() - began)
    assert sums == [size] * len(sums)
    dist.destroy_process_group()


def sample(backend: str, size: int, settings: dict[str, str]) -> float:
    """The seconds of the slowest rank."""
    env = os.environ | settings | {"CUDA_CACHE_DISABLE": "1"}
    with tempfile.TemporaryDirectory() as folder:
        commands = [
            ["timeout", "100", sys.executable, __file__, backend, str(rank), str(size), f"{folder}/s"]
            for rank in range(size)
        ]
        ranks = [subprocess.Popen(one, env=env, stdout=subprocess.PIPE) for one in commands]
        printed = [rank.communicate()[0] for rank in ranks]
    if any(rank.returncode for rank in ranks):
        raise SystemExit(f"a rank of {backend} failed")
    return max(float(text.split()[-1]) for text in printed)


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
    if len(sys.argv) > 1:
        one_rank(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    else:
        sys.exit(main())
