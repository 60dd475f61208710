"""The round trip of an 8-byte put with a signal from Triton and CUDA C++, against Rust and NVSHMEM.

The argument is `benches/peers/run`. All sides rotate through the same placements in memory and on
SMs, as `warpwire bench latency` does. Two ranks have half of one GPU each, so start MPS first.
"""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from launched import launch, own_ranks, run
from targets import Row, report

import warpwire
import warpwire.cuda
import warpwire.triton as ww

PLACEMENTS, WORDS_APART, SIGNALS_APART, LAUNCHES, SAMPLES = 173, 528, 66, 8, 21
HALF = {"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "50"}

CUDA = """
#include <warpwire.cuh>
using namespace warpwire;
typedef long long i64;

__device__ i64 now() {
    i64 ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
    return ns;
}

extern "C" __global__ void rally(
        DevComm comm, i64 *message, View<i64> inbox, View<i64> echo, i64 *ns,
        i64 at, i64 signal, i64 played, i64 rounds, i64 player) {
    if (blockIdx.x != player) return;
    comm.barrier(Block(), Team::world, 0).sync();
    if (threadIdx.x != 0) return;
    const Gin gin = comm.gin();
    const Signal ping = comm.signal(signal), pong = comm.signal(signal + 1);
    const i64 began = now(), last = played + rounds;
    if (comm.rank() == 0) {
        for (i64 round = played; round != last;) {
            gin.put(Thread(), 1, inbox + at, message + at, 1, ping.add(1));
            gin.wait(Thread(), pong, ++round);
        }
    } else {
        for (i64 round = played; round != last;) {
            gin.wait(Thread(), ping, ++round);
            gin.put(Thread(), 0, echo + at, inbox + at, 1, pong.add(1));
        }
    }
    *ns = now() - began;
}
"""


@triton.jit(do_not_specialize=["at", "signal", "played", "rounds", "player"])
def rally(
    comm: warpwire.DevComm,
    message: tl.tensor,
    inbox: warpwire.Window,
    echo: warpwire.Window,
    ns: tl.tensor,
    at: tl.tensor,
    signal: tl.tensor,
    played: tl.tensor,
    rounds: tl.tensor,
    player: tl.tensor,
) -> None:
    if tl.program_id(0) == player:
        ww.barrier(comm, 0)
        began = tl.extra.cuda.globaltimer()
        if ww.rank(comm) == 0:
            for count in range(played + 1, played + rounds + 1):
                ww.put(comm, 1, inbox, at, message, at, 1, signal=signal)
                ww.wait(comm, signal + 1, count)
        else:
            for count in range(played + 1, played + rounds + 1):
                ww.wait(comm, signal, count)
                ww.put(comm, 0, echo, at, inbox, at, 1, signal=signal + 1)
        tl.store(ns, tl.extra.cuda.globaltimer() - began)


def microseconds(comm: warpwire.Communicator, start: Callable[..., None]) -> float:
    words, rounds = PLACEMENTS * WORDS_APART, 125 if comm.route(1 - comm.rank) == "direct" else 25
    devcomm = comm.devcomm(signals=PLACEMENTS * SIGNALS_APART, barriers=1)
    inbox, echo = comm.window("inbox", words, "int64"), comm.window("echo", words, "int64")
    message, ns = (
        torch.empty(words, dtype=torch.int64).cuda(),
        torch.zeros(1, dtype=torch.int64).cuda(),
    )
    times = []
    for count in range(LAUNCHES * (SAMPLES + 1)):
        laps, place = divmod(count, PLACEMENTS)
        at, player = place * WORDS_APART, count * (1 + 6 * comm.rank) % comm.sms
        message.fill_(count + 1)
        start(
            devcomm,
            message,
            inbox,
            echo,
            ns,
            at,
            place * SIGNALS_APART,
            laps * rounds,
            rounds,
            player,
        )
        comm.synchronize()
        assert torch.from_dlpack(inbox if comm.rank else echo)[at] == count + 1
        times.append(int(ns) / rounds / 1e3)
    samples = [times[first : first + LAUNCHES] for first in range(LAUNCHES, len(times), LAUNCHES)]
    return statistics.median(map(statistics.mean, samples))


def one_rank(comm: warpwire.Communicator) -> dict[str, float]:
    kernel = warpwire.cuda.compile(comm, CUDA).function("rally")

    def from_cuda(devcomm: warpwire.DevComm, *arguments: Any) -> None:
        devcomm.launch(kernel, *arguments, blocks=comm.sms, threads=32)

    return {
        "C++": microseconds(comm, from_cuda),
        "Triton": microseconds(comm, lambda *all: rally[(comm.sms,)](*all, num_warps=1)),
        "Triton, 4 warps": microseconds(comm, rally[(comm.sms,)]),
    }


def best(measured: Any) -> float:
    return float(min(row["value"] for row in measured["rows"] if row["parameters"]["bytes"] == 8))


def main() -> int:
    rows = []
    for route in "direct", "tcp", "gdaki-soft":
        rust = [sys.executable, "-m", "warpwire", "bench", "latency", "--json"]
        us = {"Rust": best(launch(2, route, rust, **HALF))} | launch(2, route, own_ranks(), **HALF)
        if route == "direct":
            us["NVSHMEM"] = best(
                json.loads(subprocess.check_output([sys.argv[1], "nvshmem", "2", "latency"]))
            )
            rows.append(Row("direct, C++ over NVSHMEM", us["C++"] / us["NVSHMEM"], most=1))
        rows.append(Row(f"{route}, Triton over Rust", us["Triton"] / us["Rust"], most=1.1))
        rows += [Row(f"{route}, {side}, us", value) for side, value in us.items()]
    print(torch.cuda.get_device_name())
    return report(rows)


if __name__ == "__main__":
    run(main, one_rank)
