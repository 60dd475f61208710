"""torch's reductions in terms of ours."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._collectives import Op, factor_by_value
from .._dtypes import INTEGERS, NUMBERS, name_of
from .._errors import InvalidError
from .._operands import with_memory

NAMES: dict[str, Op] = {
    "SUM": "sum",
    "AVG": "avg",
    "MIN": "min",
    "MAX": "max",
    "PRODUCT": "product",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
    "PREMUL_SUM": "sum",
}
#: By the number of a `ReduceOp`, which is much quicker to get than its name.
KINDS = {int(getattr(dist.ReduceOp, name)): name for name in NAMES}
#: The reductions that any type of number can have, and that take no factor.
OF_ALL_NUMBERS: dict[int, str] = {
    number: NAMES[kind]
    for number, kind in KINDS.items()
    if kind in ("SUM", "AVG", "MIN", "MAX", "PRODUCT")
}
#: What complex numbers are made of.
PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


class Reduction(NamedTuple):
    op: Op
    #: The type that the kernels take the elements for.
    dtype: str
    factor: float | Tensor | None = None


_checked: dict[tuple[str, torch.dtype], Reduction] = {}


def kind_of(options: Any) -> str:
    """Returns the name of the `ReduceOp` in a call's options."""
    return "SUM" if options is None else KINDS[int(options.reduceOp.op)]


def reduction_of(options: Any, tensor: Tensor) -> Reduction:
    """Returns the reduction that `options` ask for, or raises if `tensor` cannot have it."""
    key = kind, _ = kind_of(options), tensor.dtype
    reduction = _checked.get(key) or _checked.setdefault(key, checked(kind, name_of(tensor.dtype)))
    if kind != "PREMUL_SUM":
        return reduction
    _, factor = options.reduceOp.__getstate__()
    return reduction._replace(factor=factor_for(factor, tensor.device, reduction.dtype))


def checked(kind: str, dtype: str) -> Reduction:
    op, taken_for = NAMES[kind], dtype
    if dtype == "bool" and kind not in ("AVG", "PREMUL_SUM"):
        taken_for = "uint8"
    elif op in ("sum", "avg"):
        taken_for = PARTS.get(dtype, dtype)
    if taken_for not in (INTEGERS if op in ("and", "or", "xor") else NUMBERS):
        raise InvalidError(f"the tensor is {dtype}, which cannot be reduced with ReduceOp.{kind}")
    return Reduction(op, taken_for)


def factor_for(given: float | Tensor, device: torch.device, dtype: str) -> float | Tensor:
    """Returns a factor as the collectives take it. One on `device` is read when the call runs."""
    if not isinstance(given, Tensor):
        return factor_by_value(given, dtype)
    factor = with_memory("the factor", given)
    if factor.numel() != 1 or factor.is_complex():
        raise InvalidError(f"the factor is {factor.dtype}{list(factor.shape)}, and not one number")
    if factor.device != device or (dtype in INTEGERS and name_of(factor.dtype) != dtype):
        return factor_by_value(factor.item(), dtype)
    converted: Tensor = factor.detach().to(getattr(torch, dtype))
    return converted
