"""A get of 4,096 scattered pages of 32 KiB, against one get of as many bytes.

    python pages.py [ROUTE ...]

Rank 0 gets from a pool of twice as many pages on rank 1, into scattered pages of its own. A time
runs on the host, from the call until its stream has been waited for, and so includes checking the
lists. The sides take turns, and each figure is a median. On a GPU, start MPS first.
"""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable

import numpy
import torch
from launched import launch, own_ranks, run
from targets import Row, report

import warpwire

PAGES, PAGE_BYTES = 4096, 32 << 10


def one_rank(comm: warpwire.Communicator) -> dict[str, float]:
    def numbered(first: int) -> torch.Tensor:
        end = first + 2 * PAGES * PAGE_BYTES // 4
        return torch.arange(first, end, dtype=torch.int32, device=comm.device).view(2 * PAGES, -1)

    pool = numbered(comm.rank).share_memory_()
    window, rma = comm.register("pool", pool), comm.rma()
    if comm.rank == 1:
        return {}
    chance, theirs = numpy.random.default_rng(0), numbered(1)
    to, source = (chance.permutation(2 * PAGES)[:PAGES] for _ in range(2))
    half, lists = window[:PAGES], [torch.from_numpy(one).to(comm.device) for one in (to, source)]
    sides: dict[str, tuple[Callable[[], None], object, object]] = {
        "one get": (lambda: rma.get(1, half, half), slice(PAGES), slice(PAGES)),
        "pages": (lambda: rma.get_pages(1, window, window, to, source), to, source),
    }
    if pool.is_cuda:
        sides["pages, lists on the GPU"] = (
            lambda: rma.get_pages(1, window, window, *lists),
            to,
            source,
        )
    direct, samples = comm.route(1) == "direct", defaultdict(list)
    for calls in [1, 8] if direct and pool.is_cuda else [1]:
        for name in list(sides) * (2 + (51 if direct else 11)):
            began = time.perf_counter()
            for _ in range(calls):
                sides[name][0]()
            comm.synchronize()
            took = (time.perf_counter() - began) / calls
            samples[name if calls == 1 else f"{name}, {calls} in a row"].append(took)
    for get, here, there in sides.values():
        pool.zero_()
        get()
        assert torch.equal(pool[here], theirs[there])  # type: ignore[index]
    return {name: statistics.median(times[2:]) * 1e6 for name, times in samples.items()}


def main() -> int:
    rows = []
    for route in sys.argv[1:] or ["direct", "tcp"]:
        us = launch(2, route, own_ranks())
        rows += [Row(f"{route}, {side}, us", value) for side, value in us.items()]
        rows.append(Row(f"{route}, pages over one get", us["pages"] / us["one get"], most=1.2))
    return report(rows)


if __name__ == "__main__":
    run(main, one_rank)
