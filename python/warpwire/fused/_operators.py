"""`torch.ops.warpwire`: each operation with its fake kernel and its gradient.

An operator can take no object, so it names its workspace by a key.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from .._errors import InvalidError
from ._workspace import Workspace, flat

_workspaces: weakref.WeakValueDictionary[int, Workspace] = weakref.WeakValueDictionary()
_keys = itertools.count()


def register(workspace: Workspace) -> int:
    key = next(_keys)
    _workspaces[key] = workspace
    return key


def _find(key: int) -> Workspace:
    if (workspace := _workspaces.get(key)) is None:
        raise InvalidError("the Fused object of this call is gone")
    return workspace


@torch.library.custom_op("warpwire::all_gather_matmul", mutates_args=())
def all_gather_matmul(
    x: Tensor, weight: Tensor, key: int, ranks: int, keep: bool
) -> tuple[Tensor, Tensor]:
    """With `keep`, the second result is the gathered `x`. Otherwise it has no rows."""
    return _find(key).all_gather_matmul(x, weight, keep)


@all_gather_matmul.register_fake
def _(x: Tensor, weight: Tensor, key: int, ranks: int, keep: bool) -> tuple[Tensor, Tensor]:
    rows, inner = ranks * x.shape[0], x.shape[1:]
    return x.new_empty(rows, *inner[:-1], weight.shape[1]), x.new_empty(rows * keep, *inner)


def _save_gathered(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, weight, ctx.key, ctx.ranks, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], weight)


def _gather_backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    (gathered, weight), (for_x, for_weight, *_) = ctx.saved_tensors, ctx.needs_input_grad
    dx = matmul_reduce_scatter(gradient, weight.T, ctx.key, ctx.ranks) if for_x else None
    return dx, flat(gathered).T @ flat(gradient) if for_weight else None, None, None, None


all_gather_matmul.register_autograd(_gather_backward, setup_context=_save_gathered)


@torch.library.custom_op("warpwire::matmul_reduce_scatter", mutates_args=())
def matmul_reduce_scatter(x: Tensor, weight: Tensor, key: int, ranks: int) -> Tensor:
    return _find(key).matmul_reduce_scatter(x, weight)


@matmul_reduce_scatter.register_fake
def _(x: Tensor, weight: Tensor, key: int, ranks: int) -> Tensor:
    return x.new_empty(x.shape[0] // ranks, *x.shape[1:-1], weight.shape[1])


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.key, ctx.ranks = inputs
    ctx.save_for_backward(x, weight)


def _scatter_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), for_weight = ctx.saved_tensors, ctx.needs_input_grad[1]
    dx, gathered = all_gather_matmul(gradient, weight.T, ctx.key, ctx.ranks, for_weight)
    return dx, flat(x).T @ flat(gathered) if for_weight else None, None, None


matmul_reduce_scatter.register_autograd(_scatter_backward, setup_context=_save_operands)


@torch.library.custom_op("warpwire::all_reduce_rms_norm", mutates_args=())
def all_reduce_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: Tensor | None, key: int
) -> tuple[Tensor, Tensor]:
    return _find(key).all_reduce_rms_norm(x, residual, weight, eps, scale)


@all_reduce_rms_norm.register_fake
def _(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: Tensor | None, key: int
) -> tuple[Tensor, Tensor]:
    dtype = x.dtype if scale is None else torch.float8_e4m3fn
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape)
