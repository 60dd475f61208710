"""Lists of pages as the arguments of a call."""

from __future__ import annotations

import array
import math
import sys
from typing import TYPE_CHECKING, Any

from ._errors import InvalidError
from ._memory import Memory, Window
from ._operands import Operand

if TYPE_CHECKING:
    from . import _native
    from ._call import Call


def read_list(call: Call, name: str, pages: Any) -> bytes | Operand:
    """Returns a list on the host as 64-bit numbers, and one on the device as an operand."""
    torch = sys.modules.get("torch")
    is_tensor = torch and isinstance(pages, torch.Tensor)
    if is_tensor and pages.is_cpu:
        pages = pages.numpy()
    elif is_tensor or isinstance(pages, Memory) or hasattr(pages, "__cuda_array_interface__"):
        operand = call.reads(name, pages)
        operand.expect("int64", (operand.size,))
        return operand
    if hasattr(type(pages), "__array_interface__"):
        if pages.ndim != 1 or (pages.size and pages.dtype.kind not in "iu"):
            found = f"{pages.dtype}{list(pages.shape)}"
            raise InvalidError(f"{name} is {found}, and should be a list of integers")
        numbers: bytes = pages.astype("int64", copy=False).tobytes()
        return numbers
    try:
        return array.array("q", list(pages)).tobytes()
    except (TypeError, OverflowError) as error:
        raise InvalidError(f"{name} should be a list of integers: {error}") from None


class Pages:
    """The checked pages of a transfer between `local` and `remote`."""

    def __init__(
        self, call: Call, local: Operand, remote: Window, to_pages: Any, source_pages: Any
    ) -> None:
        local.expect(remote.dtype)
        if not local.shape or math.prod(local.shape[1:]) != math.prod(remote.shape[1:]):
            raise InvalidError(
                f"{local.name} is {list(local.shape)} and the window {list(remote.shape)}; "
                "a page is one index of the first axis, and has the same size in both"
            )
        self._bytes = math.prod(local.shape[1:]) * local.itemsize
        self._lists = (
            read_list(call, "to_pages", to_pages),
            read_list(call, "source_pages", source_pages),
        )
        if type(self._lists[0]) is not type(self._lists[1]):
            raise InvalidError("one list of pages is on the host, and the other on the device")

    def native(self) -> _native._Pages:
        """Returns them for the native call, once the call has its stream."""
        to, source = (one if isinstance(one, bytes) else one.place for one in self._lists)
        return self._bytes, (to, source)
