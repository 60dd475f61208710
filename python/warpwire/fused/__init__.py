"""Communication and computation in one kernel, as PyTorch operators for tensor parallelism.

They work with `torch.compile` and in CUDA graphs, and the two products with autograd.
"""

from __future__ import annotations

import torch

from .._communicator import Communicator
from . import _operators
from ._workspace import Workspace

__all__ = ["Fused"]


class Fused:
    """The fused operations among the ranks of `comm`.

    Every call is collective, and all ranks give the same shapes and type, which is BF16 or F16.
    Calls run in the order in which they were made, on whatever streams. The first with a new shape
    may allocate memory, so make one before you capture a graph. Keep the object until the last
    backward pass is over.

    On the emulator, a product is a collective and `torch.matmul`, one after the other.

    Raises `InvalidError` at once if a tensor's device, type or shape does not fit. That poisons the
    object, and ends the peers' waits. A call in flight fails as those of `Collectives` do.
    """

    def __init__(self, comm: Communicator) -> None:
        self._workspace = Workspace(comm)
        self._key, self._ranks = _operators.register(self._workspace), comm.size

    def all_gather_matmul(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Returns `all_gather(x) @ weight`, gathered along the first axis.

        `x` is `[m, ..., k]`, `weight` is `[k, n]`, and the result `[ranks * m, ..., n]`. Each tile
        is computed as soon as its rows have arrived. For an `nn.Linear`, pass its weight's `.T`.
        """
        keep = torch.is_grad_enabled() and weight.requires_grad
        return _operators.all_gather_matmul(x, weight, self._key, self._ranks, keep)[0]  # type: ignore[no-any-return]

    def matmul_reduce_scatter(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Returns this rank's rows of the sum of all ranks' `x @ weight`.

        `x` is `[ranks * m, ..., k]`, `weight` is `[k, n]`, and the result `[m, ..., n]`. Each tile
        leaves as soon as it is computed. The ranks' products are rounded, and then added up as a
        reduce-scatter does. `k` can differ by rank.
        """
        return _operators.matmul_reduce_scatter(x, weight, self._key, self._ranks)  # type: ignore[no-any-return]

    def all_reduce_rms_norm(
        self,
        x: torch.Tensor,
        residual: torch.Tensor,
        weight: torch.Tensor,
        eps: float = 1e-6,
        *,
        scale: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns `rms_norm(r) * weight` and `r`, where `r` is `all_reduce(x) + residual`.

        The norm is over the last axis. With a `scale` of one `float32`, the first result is divided
        by that, and saturated to `float8_e4m3fn`. It is for inference, and has no gradient.
        """
        return _operators.all_reduce_rms_norm(x, residual, weight, eps, scale, self._key)  # type: ignore[no-any-return]
