"""PyTorch on our libnccl.so.2 and on our own backend, against NCCL itself in the same run.

Two ranks share one GPU, so start MPS first. NCCL then has only its sockets. Each side trains the
same models by DDP, FSDP2 and a 1F1B pipeline, and measures the GPU memory of its groups.
"""

import itertools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from nccl_jobs import ROUTES, SOCKETS, Job, Library, run
from targets import Row, report
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

RANKS, GROUPS, STEPS, WIDTH = 2, 4, 5, 512
MEMORY = {"MiB": "the first group", "MiB more": "each further group"}
OURS: list[Library] = ["drop-in", "backend"]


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


def one_rank(backend: str, path: str, rank: int) -> dict[str, Any]:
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
    dist.init_process_group(backend, store=store, rank=rank, world_size=RANKS, timeout=timeout)
    dist.all_reduce(x)
    results: dict[str, Any] = {"MiB": (before - free_bytes("used")) / RANKS / 2**20}
    before = free_bytes("one")
    for _ in range(GROUPS):
        group: Any = dist.new_group(timeout=timeout)
        dist.all_reduce(x, group=group)
    results["MiB more"] = (before - free_bytes("many")) / GROUPS / RANKS / 2**20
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
    nccl = Job(__file__, RANKS, SOCKETS, "NCCL").result()
    rows = [Row(f"NCCL, {which}, MiB", nccl[key]) for key, which in MEMORY.items()]
    for library, (route, settings) in itertools.product(OURS, ROUTES.items()):
        ours, side = Job(__file__, RANKS, settings, library).result(), f"{library}, {route}"
        rows += [Row(f"{side}, {MEMORY[key]}, MiB", ours[key], most=nccl[key]) for key in MEMORY]
        for name, wanted in nccl["losses"].items():
            assert wanted
            pairs = zip(ours["losses"][name], wanted, strict=True)
            gap = max(abs(found / right - 1) for found, right in pairs)
            rows.append(Row(f"{side}, {name}, largest gap in the loss, ppm", gap * 1e6, most=1))
    print(torch.cuda.get_device_name())
    return report(rows)


if __name__ == "__main__":
    run(main, one_rank)
