"""The host's time for an eager 1 KiB all-reduce from PyTorch, against NCCL in the same run.

Two ranks share one GPU, so start MPS first. NCCL then has only its sockets. A host's speed drifts,
so all sides' processes run together, and take turns.
"""

import statistics
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from nccl_jobs import ROUTES, SOCKETS, Job, Library, run
from targets import Row, report

RANKS, TURNS, BATCHES, CALLS = 2, 101, 5, 50
#: The most host time, as a multiple of NCCL's.
TARGETS: dict[Library, float] = {"drop-in": 0.9, "backend": 1.25}


def one_rank(backend: str, path: str, rank: int) -> None:
    x, store = torch.zeros(256, device="cuda"), dist.FileStore(path, RANKS)
    timeout = timedelta(seconds=60)
    dist.init_process_group(backend, store=store, rank=rank, world_size=RANKS, timeout=timeout)

    def batch() -> float:
        began = time.perf_counter()
        for _ in range(CALLS):
            dist.all_reduce(x)
        seconds = time.perf_counter() - began
        torch.cuda.synchronize()
        return seconds / CALLS * 1e6

    for _ in sys.stdin:
        print(statistics.median(batch() for _ in range(BATCHES)), flush=True)
    dist.destroy_process_group()


def main() -> int:
    jobs = {("NCCL", "TCP"): Job(__file__, RANKS, SOCKETS, "NCCL")}
    for library in TARGETS:
        jobs |= {(library, name): Job(__file__, RANKS, ROUTES[name], library) for name in ROUTES}
    turns = [[job.turn() for job in jobs.values()] for _ in range(TURNS)]
    for job in jobs.values():
        job.result()
    us = dict(zip(jobs, map(statistics.median, zip(*turns, strict=True)), strict=True))
    rows = [Row(f"{library}, {route}, us", us[library, route]) for library, route in us]
    for library, most in TARGETS.items():
        for route in ROUTES:
            ratio = us[library, route] / us["NCCL", "TCP"]
            rows.append(Row(f"{library}, {route}, over NCCL's", ratio, most=most))
    print(torch.cuda.get_device_name())
    return report(rows)


if __name__ == "__main__":
    run(main, one_rank)
