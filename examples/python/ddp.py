"""An ordinary DDP training script. Only the import and the backend's name are warpwire's.

torchrun --nproc_per_node=2 examples/python/ddp.py [--device cuda] [--save weights.pt]
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import warpwire.torch  # noqa: F401


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--save")
    args = parser.parse_args()
    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("warpwire")

    # Each rank has its own data, and other weights until DDP broadcasts rank 0's.
    torch.manual_seed(dist.get_rank())
    layers = nn.Linear(33, 701), nn.BatchNorm1d(701), nn.Tanh(), nn.Linear(701, 403), nn.Tanh()
    network = nn.Sequential(*layers, nn.Linear(403, 1)).to(args.device)
    model = DistributedDataParallel(network, bucket_cap_mb=0.5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    for _ in range(10):
        x = torch.randn(16, 33).to(args.device)
        loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    if dist.get_rank() == 0:
        print(f"{dist.get_backend()}: the last loss is {loss.item():.4f}")
        if args.save:
            torch.save(network.state_dict(), args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
