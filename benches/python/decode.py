"""MoE decode through `warpwire.deep_ep` on one GPU, against `warpwire moe` in the same run.

Both take one rank, FP8 dispatch and BF16 combine, and rotate through four sets of buffers.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from targets import Row, report

import warpwire.torch  # noqa: F401
from warpwire import deep_ep

EXPERTS, HIDDEN, TOPK, SETS, CALLS = 32, 7168, 8, 4, 24


def in_rust(tokens: int) -> float:
    sizes = f"--experts {EXPERTS} --tokens {tokens} --hidden {HIDDEN} --topk {TOPK}"
    command = f"-m warpwire moe --device cuda --ranks 1 --dtype fp8 {sizes} --json".split()
    done = subprocess.run([sys.executable, *command], check=True, stdout=subprocess.PIPE)
    return float(json.loads(done.stdout)["dispatch_combine"]["us"])


class Set:
    def __init__(self, buffer: deep_ep.Buffer, tokens: int) -> None:
        self.buffer, self.tokens = buffer, tokens
        self.x = torch.randn(tokens, HIDDEN, device="cuda").bfloat16()
        self.weights, self.ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOPK)
        self.outputs = torch.randn(EXPERTS, tokens, HIDDEN, device="cuda").bfloat16()
        self.got: Any = None
        self.y: Any = None

    def dispatch(self) -> None:
        self.got = None
        self.got = self.buffer.low_latency_dispatch(self.x, self.ids, self.tokens, EXPERTS)

    def combine(self) -> None:
        self.y = None
        self.y = self.buffer.low_latency_combine(self.outputs, self.ids, self.weights, self.got[2])

    def check(self) -> None:
        """With experts that return their input."""
        self.dispatch()
        rows, scales = self.got[0]
        self.outputs.copy_(rows.float() * scales.repeat_interleave(128, 2))
        self.combine()
        wanted = self.x * self.weights.sum(1, keepdim=True)
        assert ((self.y[0] - wanted).norm(dim=1) < 0.07 * wanted.norm(dim=1)).all()


def in_a_graph(sets: list[Set]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for turn in range(CALLS):
            sets[turn % SETS].dispatch()
            sets[turn % SETS].combine()
    samples = []
    for _ in range(200):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1000 / CALLS)
    return float(statistics.median(samples))


def host_time(call: Callable[[], None]) -> float:
    """With freeing the last result, and few enough calls that the launch queue never fills."""
    samples = []
    for _ in range(50):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(100):
            call()
        samples.append((time.perf_counter() - began) * 1e4)
    return statistics.median(samples)


def main() -> int:
    reference = {tokens: in_rust(tokens) for tokens in (8, 128)}
    dist.init_process_group("warpwire", store=dist.HashStore(), rank=0, world_size=1)
    rows = []
    for tokens, rust in reference.items():
        size = deep_ep.Buffer.get_low_latency_rdma_size_hint(tokens, HIDDEN, 1, EXPERTS)
        buffer = deep_ep.Buffer(dist.group.WORLD, 0, size, True, device="cuda")
        sets = [Set(buffer, tokens) for _ in range(SETS)]
        for one in sets:
            one.check()
        eager = host_time(sets[0].dispatch), host_time(sets[0].combine)
        with torch.cuda.stream(torch.cuda.Stream()):
            aside = host_time(sets[0].dispatch)
        python = in_a_graph(sets)
        sets[0].check()
        buffer.destroy()
        rows += [
            Row(f"{tokens} tokens, from Rust, us", rust),
            Row(f"{tokens} tokens, from Python in a graph, us", python),
            Row(f"{tokens} tokens, Python over Rust", python / rust, most=1.1),
            Row(f"{tokens} tokens, host time of an eager dispatch, us", eager[0], most=15),
            Row(f"{tokens} tokens, the same on a stream not the default, us", aside),
            Row(f"{tokens} tokens, host time of an eager combine, us", eager[1], most=15),
        ]
    print(torch.cuda.get_device_name())
    return report(rows)


if __name__ == "__main__":
    sys.exit(main())
