"""Arrays of any library as the arguments of a call."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from . import _dtypes, _native
from ._errors import InvalidError
from ._memory import Buffer, Window

if TYPE_CHECKING:
    from torch import Tensor

    from ._communicator import Communicator


def with_memory(name: str, tensor: Any) -> Tensor:
    """Returns `tensor` as a dense one with memory of its own, or raises `InvalidError`.

    It waits for the result of a functional collective. Other wrapper tensors are refused.
    """
    if hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()
    if tensor.layout != sys.modules["torch"].strided:
        raise InvalidError(f"{name} has the layout {tensor.layout}, and should be dense")
    if tensor.numel() and not tensor.is_meta and not tensor.data_ptr():
        raise InvalidError(f"{name} is a {type(tensor).__name__} with no memory of its own")
    return cast("Tensor", tensor)


class Operand:
    """An array that has been checked. If it is not contiguous, `stage` makes a copy that is."""

    def __init__(self, comm: Communicator, name: str, array: Any) -> None:
        self.name, self.array = name, array
        self.written = self._read_only = False
        self.native: _native.Buffer | _native.Window | None = None
        self.is_tensor = False
        self.contiguous = True
        #: What the kernel uses.
        self.used = array
        self._address: Callable[[Any], int]

        torch = sys.modules.get("torch")
        if torch and isinstance(array, torch.Tensor):
            device = self._read_tensor(torch)
        elif isinstance(array, Buffer | Window):
            device, self.native = array._comm.device, array._raw
            self.dtype, self.itemsize = array.dtype, _dtypes.lookup(array.dtype).size
            self._address = lambda memory: memory._local().address()
        elif hasattr(array, "__cuda_array_interface__"):
            device = self._read_array("__cuda_array_interface__")
        elif hasattr(array, "__array_interface__"):
            device = self._read_array("__array_interface__")
        else:
            raise InvalidError(
                f"{name} is a {type(array).__name__}, and should be a window, a buffer, "
                "or an array of NumPy, CuPy or PyTorch"
            )
        if device != comm.device:
            raise InvalidError(f"{name} is on {device}, and the communicator on {comm.device}")
        self.shape: tuple[int, ...] = tuple(array.shape)

    def _read_tensor(self, torch: Any) -> str:
        tensor = self.array = self.used = with_memory(self.name, self.array)
        self.is_tensor = True
        self.dtype, self.itemsize = _dtypes.name_of(tensor.dtype), tensor.element_size()
        self.contiguous = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
        self._address = torch.Tensor.data_ptr
        return str(tensor.device)

    def _read_array(self, interface: str) -> str:
        array = self.array
        if array.dtype.hasobject:
            raise InvalidError(f"{self.name} holds Python objects")
        self._read_only = getattr(array, interface)["data"][1]
        self.dtype, self.itemsize = _dtypes.name_of(array.dtype), array.dtype.itemsize
        self.contiguous = array.flags.c_contiguous
        self._address = lambda array: getattr(array, interface)["data"][0]
        if interface == "__array_interface__":
            return "cpu"
        return f"cuda:{array.__dlpack_device__()[1]}"

    @property
    def address(self) -> int:
        return self._address(self.used)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def place(self) -> _native._Place:
        return self.native or (self.address, self.size * self.itemsize)

    def will_write(self) -> None:
        if self._read_only:
            raise InvalidError(f"{self.name} is read-only")
        self.written = True

    def stage(self) -> None:
        if self.is_tensor:
            self.used = self.array.new_empty(self.shape).copy_(self.array.detach())
        else:
            self.used = self.array.copy(order="C")

    def copy_back(self) -> None:
        (self.array.detach() if self.is_tensor else self.array)[...] = self.used

    def expect(self, dtype: str, shape: tuple[int, ...] | None = None) -> None:
        """Checks its type and shape. The bits of a type that NumPy lacks may come as integers."""
        known = _dtypes.DTYPES.get(dtype)
        bits = known and known.kind is None and self.dtype == f"uint{8 * known.size}"
        if self.dtype != dtype and not bits:
            raise InvalidError(f"{self.name} is {self.dtype}, and should be {dtype}")
        if shape is not None and self.shape != shape:
            raise InvalidError(f"{self.name} is {list(self.shape)}, and should be {list(shape)}")
