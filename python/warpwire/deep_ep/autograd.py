"""Dispatch and combine for training. Each is the other's gradient.

The backward pass is collective too, so all ranks must run it through the same calls.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from warpwire.deep_ep._buffer import Buffer

__all__ = ["Dispatched", "combine", "dispatch"]


class Dispatched(NamedTuple):
    """The result of `dispatch`: one row for each token that selects any of this rank's experts."""

    #: [rows, hidden]
    x: Tensor
    #: [rows, topk]: local experts, or -1.
    topk_idx: Tensor
    #: [rows, topk]: their weights, or 0.
    topk_weights: Tensor
    #: How many rows each local expert takes.
    counts: list[int]
    #: For `combine`.
    handle: object


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, buffer: Buffer, x: Tensor, ids: Tensor, weights: Tensor, experts: int
    ) -> tuple[Any, ...]:
        per_expert = buffer.get_dispatch_layout(ids, experts)[2]
        results = buffer.dispatch(
            x, num_tokens_per_expert=per_expert, topk_idx=ids, topk_weights=weights
        )[:5]
        ctx.buffer, ctx.handle = buffer, results[4]
        ctx.mark_non_differentiable(results[1])
        ctx.save_for_backward(ids, results[1])
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows: Tensor, _: object, weights: Tensor, *__: object) -> Any:
        ids, local_ids = ctx.saved_tensors
        weights = weights.masked_fill(local_ids < 0, 0)
        x, weights, _ = ctx.buffer.combine(rows, ctx.handle, topk_weights=weights)
        # The weight of a repeated id was added to its first, so it has that one's gradient.
        first = (ids.unsqueeze(2) == ids.unsqueeze(1)).byte().argmax(2)
        return None, x, None, weights.gather(1, first), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Buffer, x: Tensor, handle: object) -> Tensor:
        ctx.buffer, ctx.handle = buffer, handle
        return buffer.combine(x, handle)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, y: Tensor) -> Any:
        return None, ctx.buffer.dispatch(y, ctx.handle)[0], None


def dispatch(
    buffer: Buffer, x: Tensor, topk_idx: Tensor, topk_weights: Tensor, num_experts: int
) -> Dispatched:
    """Sends the BF16 tokens of `x` to their experts' ranks, as `Buffer.dispatch` does.

    `x` is `[tokens, hidden]`; `topk_idx` is int64 and `topk_weights` float32, both
    `[tokens, topk]`. `x` and the weights get gradients. DeepEP has no differentiable equivalent.

    Raises as `Buffer.dispatch` does, and in the backward pass as `Buffer.combine` does.
    """
    function: Any = _Dispatch
    return Dispatched(*function.apply(buffer, x, topk_idx, topk_weights, num_experts))


def combine(buffer: Buffer, x: Tensor, handle: object) -> Tensor:
    """Returns the sum of each token's rows of `x`, as `Buffer.combine` does.

    `x` is BF16 `[rows, hidden]`, to which the experts have applied the weights, and gets a
    gradient. The result is `[tokens, hidden]`.

    Raises as `Buffer.combine` does, and in the backward pass as `Buffer.dispatch` does.
    """
    function: Any = _Combine
    y: Tensor = function.apply(buffer, x, handle)
    return y
