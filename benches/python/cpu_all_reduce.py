"""A 16 MiB all-reduce of CPU tensors on one host, against gloo's in the same processes.

    python cpu_all_reduce.py [--ranks N]

The backends take turns, and each figure is the median time of the slowest rank.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from targets import Row, report

import warpwire.torch  # noqa: F401

BYTES, TURNS, WARM_UP = 16 << 20, 40, 5
BACKENDS = "warpwire", "gloo"
TIMEOUT = timedelta(seconds=100)


def one_rank(size: int, path: str, rank: int) -> list[list[float]]:
    """The seconds of each call, for each backend."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(path, size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    groups: list[Any] = [dist.new_group(backend=backend, timeout=TIMEOUT) for backend in BACKENDS]
    samples: list[list[float]] = [[] for _ in groups]
    x = torch.empty(BYTES // 4)
    for _ in range(WARM_UP + TURNS):
        for group, seconds in zip(groups, samples, strict=True):
            x.fill_(rank)
            dist.barrier()
            began = time.perf_counter()
            dist.all_reduce(x, group=group)
            seconds.append(time.perf_counter() - began)
            dist.barrier()
            assert x.eq(sum(range(size))).all()
    dist.destroy_process_group()
    return [seconds[WARM_UP:] for seconds in samples]


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--ranks", type=int, default=2)
    size, context = parser.parse_args().ranks, multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, context) as ranks:
        everyone = list(ranks.map(partial(one_rank, size, f"{folder}/s"), range(size)))
    ours, gloo = (
        statistics.median(map(max, zip(*samples, strict=True)))
        for samples in zip(*everyone, strict=True)
    )
    rows = [Row("warpwire, ms", ours * 1e3), Row("gloo, ms", gloo * 1e3)]
    return report([*rows, Row("over gloo's", ours / gloo, most=1)])


if __name__ == "__main__":
    sys.exit(main())
