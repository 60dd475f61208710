"""Devcomms, and the kernels that they launch."""

import operator
import struct
from typing import Any

from . import _native
from ._call import Call
from ._dtypes import DTYPES
from ._errors import InvalidError
from ._operands import Operand
from ._resource import DevCommResource
from .cuda import Function

#: The names of Rust's types that arrays have too.
ELEMENTS = {dtype.rust: name for name, dtype in DTYPES.items() if dtype.rust}
ELEMENTS |= {"usize": "uint64", "isize": "int64"}
FLOATS = {"float64": "d", "float32": "f", "float16": "e"}


class Kernel:
    """A `#[kernel]` function from `Communicator.load`, like a `CUfunction`."""

    def __init__(self, native: _native.Kernel) -> None:
        self._raw = native
        self._parameters = [
            (name, is_memory, ELEMENTS.get(element.rpartition("::")[2]))
            for name, is_memory, element in native.parameters()
        ]

    def __repr__(self) -> str:
        return f"<Kernel {self._raw.name()}({', '.join(one[0] for one in self._parameters)})>"


def encode(name: str, dtype: str | None, value: Any) -> bytes:
    """Returns a number as the bytes of its parameter's type. Bytes are passed on as they are."""
    if isinstance(value, bytes):
        return value
    try:
        if dtype in FLOATS:
            return struct.pack(FLOATS[dtype], value)
        if dtype and (kind := DTYPES[dtype].kind):
            return operator.index(value).to_bytes(DTYPES[dtype].size, "little", signed=kind == "i")
    except (TypeError, OverflowError, struct.error) as cause:
        raise InvalidError(f"{name} is {value!r}, which is no {dtype}") from cause
    raise InvalidError(f"{name} is a {type(value).__name__}, and should be the bytes of its type")


class DevComm(DevCommResource[_native.DevComm]):
    """The contexts, signals, counters and barriers that kernels use, like `ncclDevComm`."""

    def launch(
        self,
        kernel: Kernel | Function,
        *arguments: Any,
        blocks: Any,
        threads: Any,
        shared_bytes: int = 0,
        stream: object = None,
    ) -> None:
        """Enqueues `kernel` on this devcomm with `arguments`, like `nvshmemx_collective_launch`.

        A `View` takes a window, and a `Span` any array. Plain data takes a number, or its bytes. A
        launch that is refused leaves the devcomm usable. `warpwire.cuda` says what a kernel in
        CUDA C++ takes, and only there can `blocks` and `threads` have several dimensions.

        Raises `InvalidError` if the arguments do not suit the kernel's parameters, or the grid does
        not fit the device. A kernel in flight fails with `KernelError`, `DeadlineError`,
        `PeerFailedError` or `AbortedError`, which the next synchronisation, `check` or launch
        raises.
        """
        if isinstance(kernel, Function):
            kernel._launch(self, arguments, (blocks, threads, shared_bytes), stream)
            return
        if len(arguments) != len(kernel._parameters):
            raise InvalidError(f"{kernel!r} cannot take {len(arguments)} arguments")
        with Call(self._comm, stream) as call:
            given: list[bytes | Operand] = []
            for (name, is_memory, dtype), value in zip(kernel._parameters, arguments, strict=True):
                if is_memory:
                    given.append(operand := call.writes(name, value))
                    operand.expect(dtype or operand.dtype)
                else:
                    given.append(encode(name, dtype, value))
            call.awaits_peers()
            ready = call.stream()
            places = [one if isinstance(one, bytes) else one.place for one in given]
            self._raw.launch(ready, kernel._raw, places, (blocks, threads, shared_bytes))
