"""The fabric route against libfabric's own benchmarks, on the same provider and in host memory.

    python fabric.py [PROVIDER ...]

`fi_rma_bw` and `fi_rma_pingpong`, from fabtests, must be on the PATH. Each of our two ranks has a
kernel's thread and a proxy, so it takes four cores. The sides take turns, and each figure is a
median.
"""

import socket
import statistics
import subprocess
import sys
import time

import numpy
from launched import launch, own_ranks, run
from targets import Row, report

import warpwire

BYTES, IN_FLIGHT, ROUNDS, TURNS = 4 << 20, 16, 8, 3


def one_rank(comm: warpwire.Communicator) -> float:
    """Returns the GB/s of puts between windows, with an answer after each `IN_FLIGHT`."""
    window, rma = comm.window("data", (IN_FLIGHT, BYTES), "uint8"), comm.rma()
    data = numpy.random.default_rng(0).integers(256, size=(IN_FLIGHT, BYTES), dtype="uint8")
    numpy.asarray(window)[:] = 0 if comm.rank else data
    pages, times = range(IN_FLIGHT), []
    comm.barrier()
    for _ in range(1 + ROUNDS):
        began = time.perf_counter()
        if comm.rank == 0:
            rma.put_pages(1, window, window, pages, pages, signal=0)
            rma.wait_signal([1], 0)
        else:
            rma.wait_signal([0], 0)
            rma.signal(0, 0)
        comm.synchronize()
        times.append(time.perf_counter() - began)
    assert numpy.array_equal(numpy.asarray(window), data)
    return IN_FLIGHT * BYTES * ROUNDS / sum(times[1:]) / 1e9


def fabtest(provider: str, program: str, *options: object) -> dict[str, float]:
    """Runs a server and its client on loopback, and returns the client's row."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "-p", provider, "-e", "rdm", f"-E={port}", *map(str, options)]
    with subprocess.Popen([*command, "-s", "127.0.0.1"], stdout=subprocess.DEVNULL) as server:
        try:
            time.sleep(0.3)
            table = subprocess.check_output([*command, "127.0.0.1"], text=True, timeout=60)
        finally:
            server.kill()
    names, values = (line.split()[-3:] for line in table.splitlines()[-2:])
    return dict(zip(names, map(float, values), strict=True))


def turn(provider: str) -> list[float]:
    settings = {"WARPWIRE_DEVICE": "cpu", "WARPWIRE_FABRIC_PROVIDER": provider}
    latency = [sys.executable, "-m", "warpwire", "bench", "latency", "--iters", "3", "--json"]
    rows = launch(2, "fabric", latency, **settings)["rows"]
    stream = ["-o", "write", "-S", BYTES, "-W", IN_FLIGHT, "-I", IN_FLIGHT * ROUNDS]
    rally = ["-o", "writedata", "-S", 8, "-I", 5000]
    return [
        launch(2, "fabric", own_ranks(), **settings),
        fabtest(provider, "fi_rma_bw", *stream)["MB/sec"] / 1e3,
        next(row["value"] for row in rows if row["parameters"]["bytes"] == 8),
        2 * fabtest(provider, "fi_rma_pingpong", *rally)["usec/xfer"],
    ]


def main() -> int:
    rows = []
    for provider in sys.argv[1:] or ["tcp", "shm"]:
        turns = zip(*(turn(provider) for _ in range(TURNS)), strict=True)
        puts, writes, ours, theirs = map(statistics.median, turns)
        rows += [
            Row(f"{provider}, puts of 4 MiB, GB/s", puts),
            Row(f"{provider}, fi_rma_bw, GB/s", writes),
            Row(f"{provider}, bandwidth over libfabric's", puts / writes, least=0.85),
            Row(f"{provider}, round trip of 8 B, us", ours),
            Row(f"{provider}, fi_rma_pingpong, us", theirs),
            Row(f"{provider}, round trip over libfabric's", ours / theirs, most=1.5),
        ]
    return report(rows)


if __name__ == "__main__":
    run(main, one_rank)
