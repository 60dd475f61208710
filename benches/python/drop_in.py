"""PyTorch's "nccl" backend on our libnccl.so.2, against NCCL itself in the same run.

Two ranks share one GPU, so start MPS first. NCCL then has only its sockets. Each side trains the
same models by DDP, FSDP2 and a 1F1B pipeline, and times the host's part of a small all-reduce.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from nccl_jobs import DIRECT, SOCKETS, job
from targets import Row, report
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

RANKS, STEPS, WIDTH = 2, 5, 512


def layers(seed: int) -> nn.Sequential:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)).cuda()


def train(model: nn.Module, step: Callable[[Tensor], list[Tensor]], seed: int) -> list[float]:
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    torch.manual_seed(seed)
    losses = []
    for _ in range(STEPS):
        optimiser.zero_grad()
        losses += [loss.item() for loss in step(torch.randn(32, WIDTH, device="cuda"))]
        optimiser.step()
    return losses


def data_parallel(model: nn.Module) -> list[float]:
    def step(x: Tensor) -> list[Tensor]:
        loss = nn.functional.mse_loss(model(x), x)
        loss.backward()
        return [loss]

    return train(model, step, dist.get_rank())


def pipelined() -> list[float]:
    rank = dist.get_rank()
    model = layers(rank)
    stage = PipelineStage(model, rank, RANKS, torch.device("cuda", 0))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)

    def step(x: Tensor) -> list[Tensor]:
        losses: list[Tensor] = []
        schedule.step(*[x][: rank == 0], target=x, losses=losses)
        return losses

    return train(model, step, 0)


def host_microseconds(x: Tensor) -> float:
    def batch() -> float:
        began = time.perf_counter()
        for _ in range(50):
            dist.all_reduce(x)
        seconds = time.perf_counter() - began
        torch.cuda.synchronize()
        return seconds / 50 * 1e6

    return statistics.median(batch() for _ in range(21))


def one_rank(path: str, rank: int) -> dict[str, Any]:
    x, store = torch.zeros(256, device="cuda"), dist.FileStore(path, RANKS)

    def free_bytes(moment: str) -> int:
        torch.cuda.synchronize()
        for stage in "before", "after":
            free = torch.cuda.mem_get_info()[0]
            store.set(f"{moment}/{stage}/{rank}", "")
            store.wait([f"{moment}/{stage}/{other}" for other in range(RANKS)])
        return free

    before = free_bytes("start")
    timeout = timedelta(seconds=60)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    results: dict[str, Any] = {"us": host_microseconds(x)}
    results["MiB"] = (before - free_bytes("used")) / RANKS / 2**20
    sharded: Any = fully_shard(layers(0))
    sharded.set_gradient_divide_factor(4.0)
    results["losses"] = {
        "DDP": data_parallel(nn.parallel.DistributedDataParallel(layers(0))),
        "FSDP2": data_parallel(sharded),
        "1F1B": pipelined(),
    }
    dist.destroy_process_group()
    return results


def main() -> int:
    nccl = job(__file__, RANKS, SOCKETS, drop_in=False)
    rows = [Row("NCCL, host time, us", nccl["us"]), Row("NCCL, GPU memory, MiB", nccl["MiB"])]
    for route, settings in ("direct", DIRECT), ("TCP", SOCKETS):
        ours = job(__file__, RANKS, settings, drop_in=True)
        rows += [
            Row(f"{route}, host time, us", ours["us"]),
            Row(f"{route}, host time, over NCCL's", ours["us"] / nccl["us"], most=0.9),
            Row(f"{route}, GPU memory, MiB", ours["MiB"], most=nccl["MiB"]),
        ]
        for name, wanted in nccl["losses"].items():
            assert wanted
            pairs = zip(ours["losses"][name], wanted, strict=True)
            gap = max(abs(found / right - 1) for found, right in pairs)
            rows.append(Row(f"{route}, {name}, largest gap in the loss, ppm", gap * 1e6, most=1))
    print(torch.cuda.get_device_name())
    return report(rows)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(main())
    print(json.dumps(one_rank(sys.argv[1], int(sys.argv[2]))))
