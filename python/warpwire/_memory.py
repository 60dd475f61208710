"""Buffers and windows, which other libraries see as arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from . import _dtypes, _native
from ._errors import InvalidError
from ._indexing import Index, select
from ._pending import Pending
from ._resource import Resource

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._communicator import Communicator

Bytes = TypeVar("Bytes", bound=_native.Buffer | _native.Window)

#: DLPack's kinds of device.
CPU, CUDA = 1, 2
#: Its numbers for "wait for nothing", and for CUDA's default stream.
NO_STREAM, LEGACY_STREAM = -1, 1


def extents(shape: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))


def size_in_bytes(shape: tuple[int, ...], dtype: str) -> int:
    size = math.prod(shape) * _dtypes.lookup(dtype).size
    if not shape or min(shape) < 0 or size >= 1 << 48:
        raise InvalidError(
            f"shape is {shape}; it needs an axis, none negative, and under 2^48 bytes"
        )
    return size


class Memory(Resource[Bytes]):
    """What buffers and windows share: slicing, views, and export to array libraries."""

    #: The extents of this rank's elements, which are contiguous.
    shape: tuple[int, ...]
    #: The name of their type, such as "float32".
    dtype: str

    def __init__(
        self,
        comm: Communicator,
        native: Bytes,
        shape: tuple[int, ...],
        dtype: str,
        pending: Pending | None = None,
    ) -> None:
        super().__init__(comm, native)
        self.shape, self.dtype = shape, dtype
        self._exported: _native.Buffer | None = None
        #: The calls that have named it, or any other view of its memory.
        self._pending = pending or Pending()

    def _local(self) -> _native.Buffer:
        raise NotImplementedError

    def _await_calls(self, consumer: int | None) -> bool:
        """Waits as `Pending.wait` does, for all the work that can change this memory."""
        return self._pending.wait(consumer)

    def _rows(self) -> int:
        """Returns how many rows can be indexed."""
        return self.shape[0]

    @property
    def nbytes(self) -> int:
        """Returns the size of this rank's elements in bytes."""
        return size_in_bytes(self.shape, self.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Index) -> Self:
        """Returns a view of the same memory, as NumPy does for integers, slices and `...`.

        A single element gives a view with one axis.

        Raises `IndexError` if an integer is out of range or there are too many, and `InvalidError`
        for any other kind of index, or if the elements would not be contiguous.
        """
        start, shape, rows = select((self._rows(), *self.shape[1:]), index)
        size = _dtypes.lookup(self.dtype).size
        native: Any = self._raw.slice(start * size, (start + math.prod(shape)) * size)
        # Of an uneven window, this rank may have only the first rows.
        mine = len(range(rows.start, min(rows.stop, self.shape[0])))
        if mine < len(rows):
            shape = (mine, *shape[1:])
        return type(self)(self._comm, native, shape, self.dtype, self._pending)

    def view(self, dtype: object, shape: int | Sequence[int] | None = None) -> Self:
        """Returns the same bytes as another type or shape, like `torch.Tensor.view`.

        Without `shape`, the last axis grows or shrinks to fit.

        Raises `InvalidError` if the dtype is unknown, the size in bytes would change, or the
        address is not aligned for the new type.
        """
        name = _dtypes.name_of(dtype)
        size = _dtypes.lookup(name).size
        last = self.shape[-1] * _dtypes.lookup(self.dtype).size // size
        wanted = (*self.shape[:-1], last) if shape is None else extents(shape)
        if size_in_bytes(wanted, name) != self.nbytes or self._local().address() % size:
            raise InvalidError(f"{self!r} has the wrong size or address for {name}{list(wanted)}")
        return type(self)(self._comm, self._raw, wanted, name, self._pending)

    def __dlpack_device__(self) -> tuple[int, int]:
        gpu = self._comm._gpu
        return (CPU, 0) if gpu is None else (CUDA, gpu)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Exports this rank's elements through DLPack. The array keeps the memory alive.

        `stream` waits for the calls so far that have used this memory, and for a window also for
        the signals and barriers that were awaited. On the emulator, this thread does.

        Raises `BufferError` if a copy or another device is asked for, and any fault of those calls
        that has not been raised yet.
        """
        device, dtype = self.__dlpack_device__(), _dtypes.lookup(self.dtype)
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError(f"{self!r} is exported only in place, on its own device")
        if stream != NO_STREAM:
            self._await_calls(None if device[0] == CPU else stream or LEGACY_STREAM)
        versioned = max_version is not None and max_version[0] >= 1
        description = (self.shape, (dtype.dlpack_code, 8 * dtype.size), device)
        return self._local().dlpack(description, versioned)

    def _interface(self, device: int) -> dict[str, Any]:
        dtype = _dtypes.lookup(self.dtype)
        if self.__dlpack_device__()[0] != device:
            raise AttributeError(f"{self!r} is on another device")
        if dtype.kind is None:
            raise TypeError(f"this library has no {self.dtype}; use view('uint{8 * dtype.size}')")
        # Such an array holds this object, and would outlive the memory after `close`.
        self._exported = self._local()
        data, typestr = (self._exported.address(), False), f"<{dtype.kind}{dtype.size}"
        interface = {"version": 3, "shape": self.shape, "typestr": typestr, "data": data}
        if device == CPU:
            self._await_calls(None)
        elif self._await_calls(LEGACY_STREAM):
            interface["stream"] = LEGACY_STREAM
        return interface

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if self._comm._gpu is not None:
            # NumPy would otherwise take it for a sequence.
            raise TypeError(f"{self!r} is not in host memory; use CuPy or PyTorch")
        return self._interface(CPU)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._interface(CUDA)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.dtype}{list(self.shape)} on {self._comm.device}>"


class Buffer(Memory[_native.Buffer]):
    """Memory that is private to this rank, like `cudaMalloc`'s.

    It serves programs that have no array library.
    """

    def _local(self) -> _native.Buffer:
        return self._raw


class Window(Memory[_native.Window]):
    """Symmetric memory, which peers can put to and get from, like `ncclWindow_t`.

    As an array it is this rank's part. Where sizes differ by rank, indices reach as far as the
    longest part.
    """

    def _local(self) -> _native.Buffer:
        return self._raw.local()

    def _await_calls(self, consumer: int | None) -> bool:
        if self._held is None:
            raise self._comm._closed_error(self)
        return super()._await_calls(consumer) | self._comm._streams.arrivals.wait(consumer)

    def _rows(self) -> int:
        row_bytes = size_in_bytes((1, *self.shape[1:]), self.dtype)
        return self._raw.sizes()[0] // row_bytes if row_bytes else self.shape[0]

    def unregister(self) -> None:
        """Collective: ends a window from `Communicator.register`, and closes all its views.

        It is like `ncclCommWindowDeregister`, but waits until all puts so far have arrived. No peer
        can touch the array afterwards.

        Raises `InvalidError` if the window was not registered, and the errors of a collective call
        of `Communicator`.
        """
        native, comm = self._raw, self._comm
        if self._pending not in comm._registered:
            raise InvalidError(f"{self!r} is no registered array; close it instead")
        comm._count()
        native.unregister()
        with comm._lock:
            windows = [one for one in comm._resources if isinstance(one, Window)]
        for window in windows:
            if window._pending is self._pending:
                window.close()
        del comm._registered[self._pending]

    def multimem(self) -> bool:
        """Collective: gives the whole window a multicast address, and returns whether that worked.

        A kernel's `multimem_` calls on it then take one access for all direct peers. Without one
        they give the same results, except for the last bits of a sum.

        Raises `InvalidError` if it is registered or suspended, or has several segments or one on
        the host, and the errors of a collective call of `Communicator`.
        """
        return self._raw.multimem()

    def suspend(self, *, keep: bool = True) -> None:
        """Collective: frees the whole window's memory, and keeps its addresses.

        It is like `ncclCommSuspend` for one window. Its arrays must not be touched until `resume`.
        It then has its old contents, or without `keep`, zeroes.

        Raises `InvalidError` if it is already suspended, `SystemCallError` if the host has no
        memory for the contents, and the errors of a collective call of `Communicator`.
        """
        self._raw.suspend(keep)

    def resume(self) -> None:
        """Collective: maps memory at a suspended window's addresses again, like `ncclCommResume`.

        Raises `InvalidError` if it is not suspended, and the errors of a collective call of
        `Communicator`. A rank that lacks the memory raises `SystemCallError`; the window then stays
        suspended on all ranks, and the call can be repeated.
        """
        self._raw.resume()
