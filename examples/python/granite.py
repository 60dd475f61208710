"""One MoE layer of IBM's Granite with its experts spread over the ranks, against one process.

pip install torch transformers
torchrun --nproc_per_node=4 examples/python/granite.py

It downloads the model (2.7 GB) from Hugging Face. The tokens are the layer's real input.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear, silu

import warpwire.torch  # noqa: F401
from warpwire import deep_ep

MODEL, LAYER, TOPK = "ibm-granite/granite-3.1-1b-a400m-instruct", 12, 8
SAMPLE = Path(__file__).parents[1] / "data/granite-layer12.safetensors"
#: Of each row, by norm. Rows are rounded to BF16 on their way back.
TOLERANCE = 0.01


class Layer:
    """The router, and this rank's experts."""

    def __init__(self, device: str) -> None:
        rank, ranks = dist.get_rank(), dist.get_world_size()
        prefix = f"model.layers.{LAYER}.block_sparse_moe"
        with safe_open(hf_hub_download(MODEL, "model.safetensors"), "pt") as weights:
            self.router = weights.get_tensor(f"{prefix}.router.layer.weight").to(device).float()
            self.experts = len(self.router)
            share = -(-self.experts // ranks)
            mine = slice(rank * share, (rank + 1) * share)
            self.up, self.down = (
                weights.get_tensor(f"{prefix}.{name}_linear.weight")[mine].to(device).float()
                for name in ("input", "output")
            )

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, ids = linear(x.float(), self.router).topk(TOPK)
        return ids, logits.softmax(1)

    def expert(self, index: int, rows: Tensor) -> Tensor:
        gate, value = linear(rows.float(), self.up[index]).chunk(2, 1)
        return linear(silu(gate) * value, self.down[index])

    def prefill(self, buffer: deep_ep.Buffer, x: Tensor) -> Tensor:
        ids, weights = self.route(x)
        got = deep_ep.autograd.dispatch(buffer, x, ids, weights, self.experts)
        outputs = torch.zeros_like(got.x, dtype=torch.float32)
        for index in range(len(self.up)):
            row, choice = torch.where(got.topk_idx == index)
            outputs[row] += self.expert(index, got.x[row]) * got.topk_weights[row, choice, None]
        return deep_ep.autograd.combine(buffer, outputs.bfloat16(), got.handle)

    def decode(self, buffer: deep_ep.Buffer, x: Tensor, most: int) -> Tensor:
        ids, weights = self.route(x)
        rows, counts, handle, _, _ = buffer.low_latency_dispatch(
            x, ids, most, self.experts, use_fp8=False
        )
        for index, count in enumerate(counts.tolist()):
            rows[index, :count] = self.expert(index, rows[index, :count])
        return buffer.low_latency_combine(rows, ids, weights, handle)[0]


def in_one_process(x: Tensor) -> Tensor:
    """The model's own code, in float32."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    y: Tensor = model.model.layers[LAYER].block_sparse_moe.float()(x.float().unsqueeze(0))[0]
    return y.view(x.shape)


def main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("warpwire")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    layer, tokens = Layer(device), load_file(SAMPLE)["x"]
    shares = tokens.tensor_split(ranks)
    x, most = shares[rank].to(device), len(shares[0])
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(most, x.shape[1], ranks, layer.experts)
    buffer = deep_ep.Buffer(dist.group.WORLD, num_rdma_bytes=size, low_latency_mode=True)

    results = {}
    for mode, y in ("prefill", layer.prefill(buffer, x)), ("decode", layer.decode(buffer, x, most)):
        parts = [torch.empty_like(share) for share in shares]
        dist.all_gather(parts, y.cpu())
        results[mode] = torch.cat(parts)
    buffer.destroy()
    dist.destroy_process_group()
    if rank != 0:
        return 0

    wanted = in_one_process(tokens)
    errors = {
        mode: ((y - wanted).norm(dim=1) / wanted.norm(dim=1)).max() for mode, y in results.items()
    }
    for mode, error in errors.items():
        print(
            f"{mode}: {len(tokens)} tokens on {ranks} {device} ranks; the worst is {error:.2%} off"
        )
    return 0 if all(error < TOLERANCE for error in errors.values()) else 1


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main())
