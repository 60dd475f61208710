"""Dask, from one worker process to another on this host: warpwire:// against other protocols.

    python transfers.py [--cupy] [PROTOCOL ...]

A transfer is a worker's own request for a key, up to the deserialised array. The clusters take
turns, and each figure is a median.
"""

import argparse
import contextlib
import importlib
import statistics
import sys
import time
from typing import Any

from distributed import Client, LocalCluster, wait
from distributed.worker import get_data_from_worker
from targets import Row, report

BYTES, TURNS = 256 << 20, 3


def make(library: str) -> Any:
    return importlib.import_module(library).arange(BYTES // 4, dtype="uint32")


async def fetch(key: str, holder: str, library: str, dask_worker: Any) -> list[float]:
    samples, wanted = [], make(library)
    for _ in range(4):
        began = time.perf_counter()
        answer: Any = await get_data_from_worker(dask_worker.rpc, [key], holder)
        found = answer["data"][key]
        # On a GPU, this waits until the array is there.
        int(found[-1])
        samples.append(time.perf_counter() - began)
        assert type(found) is type(wanted)
        assert (found == wanted).all()
        del answer, found
    return samples[1:]


async def ping(peer: str, dask_worker: Any) -> list[float]:
    samples = []
    for _ in range(500):
        began = time.perf_counter()
        await dask_worker.rpc(peer).echo(data=b"ping")
        samples.append(time.perf_counter() - began)
    return samples


def measure(client: Client, work: str) -> list[float]:
    holder, asker = sorted(client.nthreads())
    samples: dict[str, list[float]]
    if work == "ping":
        samples = client.run(ping, holder, workers=[asker])
    else:
        held = client.submit(make, work, workers=[holder], pure=False)
        wait(held)
        samples = client.run(fetch, held.key, holder, work, workers=[asker])
    return samples[asker]


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--cupy", action="store_true")
    parser.add_argument("others", nargs="*")
    args = parser.parse_args()
    protocols = ["warpwire", "tcp", *args.others]
    works = {"ping": None, "numpy": 2} | ({"cupy": 10} if args.cupy else {})
    rows = []
    with contextlib.ExitStack() as stack:
        clients = {}
        for protocol in protocols:
            cluster = LocalCluster(
                n_workers=2,
                threads_per_worker=1,
                protocol=protocol,
                memory_limit=0,
                dashboard_address="127.0.0.1:0",
            )
            clients[protocol] = stack.enter_context(Client(stack.enter_context(cluster)))
        for work, least in works.items():
            samples: dict[str, list[float]] = {protocol: [] for protocol in protocols}
            for protocol in protocols * TURNS:
                samples[protocol] += measure(clients[protocol], work)
            times = {protocol: statistics.median(samples[protocol]) for protocol in protocols}
            ratio = times["warpwire"] / times["tcp"]
            if least is None:
                rows += [Row(f"round trip, {name}, us", t * 1e6) for name, t in times.items()]
                rows.append(Row("round trip, over tcp's", ratio, most=1))
                for other in args.others:
                    ratio = times["warpwire"] / times[other]
                    rows.append(Row(f"round trip, over {other}'s", ratio, most=1))
            else:
                rows += [Row(f"{work}, {name}, GB/s", BYTES / t / 1e9) for name, t in times.items()]
                rows.append(Row(f"{work}, over tcp's", 1 / ratio, least=least))
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
