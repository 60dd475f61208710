"""What a kernel gets in place of a devcomm or a window.

Each is a tuple of scalars, so that the direct route loads nothing that a Rust kernel would not.
"""

from typing import Any, NamedTuple

import triton.language as tl

from .. import _dtypes
from .._errors import InvalidError
from .._kernels import DevComm
from .._memory import Buffer, Window

#: The types that Triton names differently.
RENAMED = {"float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5", "bool": "int1"}


class Comm(NamedTuple):
    """A kernel is compiled for the counts and routes of its devcomm, which are constants."""

    resources: Any
    timeout_ns: Any
    shape0: Any
    shape1: Any
    size: Any
    contexts: Any


class View(NamedTuple):
    """`start` counts bytes, and the lengths count elements."""

    local: Any
    table: Any
    start: Any
    len: Any
    common: Any


class Pointer:
    """What Triton takes for a tensor."""

    def __init__(self, address: int, dtype: str) -> None:
        self.dtype = getattr(tl, RENAMED.get(dtype, dtype), None)
        if self.dtype is None:
            raise InvalidError(f"Triton has no {dtype}; pass a view of another type")
        self._address = address

    def data_ptr(self) -> int:
        return self._address


def handle(argument: DevComm | Buffer | Window) -> Comm | Pointer | View:
    if isinstance(argument, DevComm):
        (resources, *shape, timeout_ns), (_, size, contexts, *_) = argument._raw.handle()
        return Comm(resources, timeout_ns, *map(tl.constexpr, (*shape, size, contexts)))
    if isinstance(argument, Buffer):
        return Pointer(argument._raw.address(), argument.dtype)
    table, start, local, longest, common = argument._raw.handle()
    size = _dtypes.lookup(argument.dtype).size
    return View(Pointer(local, argument.dtype), table, start, longest // size, common // size)
