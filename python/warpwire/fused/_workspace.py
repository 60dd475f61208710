"""Checks the fused operations' arguments, and keeps what their kernels need."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import _native
from .._call import Call
from .._communicator import Communicator
from .._errors import InvalidError, describe
from .._resource import DevCommResource

if TYPE_CHECKING:
    from ._products import Products

TYPES = (torch.bfloat16, torch.float16)


class Workspace:
    def __init__(self, comm: Communicator) -> None:
        self._comm, self._collectives = comm, comm._collectives(grows=True)
        self._norms: dict[int, DevCommResource[_native.FusedNorm]] = {}

    @functools.cached_property
    def _products(self) -> "Products":
        """Only the products on a GPU need Triton."""
        from ._products import Products

        return Products(self._comm)

    @contextlib.contextmanager
    def _aborting(self) -> Iterator[None]:
        """If the block fails, ends the peers' waits for this rank."""
        self._collectives.check()
        try:
            yield
        except Exception as error:
            self._collectives.abort(reason := describe(error))
            for norm in self._norms.values():
                norm.abort(reason)
            if "_products" in vars(self):
                self._products.devcomm.abort(reason)
            raise

    def _check(self, x: Tensor, **others: Tensor) -> None:
        if x.dtype not in TYPES:
            raise InvalidError(f"x is {x.dtype}; it can be torch.bfloat16 or torch.float16")
        for name, one in ({"x": x} | others).items():
            if str(one.device) != self._comm.device or one.dtype != x.dtype:
                raise InvalidError(
                    f"{name} is {one.dtype} on {one.device}, and should be {x.dtype} on "
                    f"{self._comm.device}"
                )

    def _check_product(self, x: Tensor, weight: Tensor) -> None:
        self._check(x, weight=weight)
        if x.dim() < 2 or weight.dim() != 2 or x.shape[-1] != weight.shape[0]:
            raise InvalidError(
                f"x is {list(x.shape)} and weight {list(weight.shape)}; they should be "
                "[rows, ..., k] and [k, n]"
            )

    def all_gather_matmul(self, x: Tensor, weight: Tensor, keep: bool) -> tuple[Tensor, Tensor]:
        with self._aborting():
            self._check_product(x, weight)
            rows = self._comm.size * len(x)
            if x.is_cuda:
                output = x.new_empty(rows, *x.shape[1:-1], weight.shape[1])
                kept = x.new_empty(rows * keep, *x.shape[1:])
                self._products.all_gather_matmul(flat(output), flat(kept), flat(x), weight)
                return output, kept
            self._collectives.all_gather(gathered := x.new_empty(rows, *x.shape[1:]), x)
            return gathered @ weight, gathered if keep else x.new_empty(0, *x.shape[1:])

    def matmul_reduce_scatter(self, x: Tensor, weight: Tensor) -> Tensor:
        with self._aborting():
            self._check_product(x, weight)
            rows, rest = divmod(len(x), self._comm.size)
            if rest:
                raise InvalidError(f"x has {len(x)} rows, for {self._comm.size} ranks to share")
            output = x.new_empty(rows, *x.shape[1:-1], weight.shape[1])
            if x.is_cuda:
                self._products.matmul_reduce_scatter(flat(output), flat(x), weight)
            else:
                self._collectives.reduce_scatter(output, x @ weight)
            return output

    def all_reduce_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, scale: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        with self._aborting(), Call(self._comm, None) as call:
            self._check(x, residual=residual, weight=weight)
            if x.dim() < 1 or residual.shape != x.shape or weight.shape != x.shape[-1:]:
                raise InvalidError(
                    f"x is {list(x.shape)}, residual {list(residual.shape)} and weight "
                    f"{list(weight.shape)}; they should be [..., hidden] twice, and [hidden]"
                )
            if (hidden := len(weight)) not in self._norms:
                native = _native.FusedNorm(self._comm._raw, hidden)
                self._norms[hidden] = DevCommResource(self._comm, native)
            dtype = x.dtype if scale is None else torch.float8_e4m3fn
            output, new_residual = x.new_empty(x.shape, dtype=dtype), x.new_empty(x.shape)
            arrays = [call.writes("output", output), call.writes("new residual", new_residual)]
            arrays += map(call.reads, ("x", "residual", "weight"), (x, residual, weight))
            scale_place = None
            if scale is not None:
                (factor := call.reads("scale", scale)).expect("float32")
                scale_place = factor.place
            stream, form = call.stream(), (x.dtype == torch.float16, eps)
            places, collectives = [one.place for one in arrays], self._collectives._raw
            self._norms[hidden]._raw.run(stream, collectives, places, scale_place, form)
        return output, new_residual


def flat(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
