"""Checking tensors, and finding the stream of a call."""

import torch
from torch import Tensor

from .. import _native
from .._communicator import Communicator
from .._errors import InvalidError
from .._operands import with_memory

TORCH = torch._C


class KernelLauncher:
    """Checks a call's tensors, finds its stream, and on the emulator waits for it."""

    def __init__(self, comm: Communicator) -> None:
        self.comm, self.device = comm, torch.device(comm.device)
        self.emulated = comm._gpu is None
        #: Whether the last call's stream is one that a graph can capture. CUDA's default is not.
        self.capturable = False
        self._gpu = comm._gpu
        #: The stream of the last call: its handle, and our wrapper.
        self._last: tuple[int, _native.Stream] | None = None

    def check(self, name: str, tensor: Tensor, dtype: torch.dtype | None, axes: int) -> Tensor:
        """Checks the type, device and number of axes of `tensor`, and returns it contiguous."""
        if not isinstance(tensor, Tensor):
            raise InvalidError(f"{name} is a {type(tensor).__name__}, and should be a tensor")
        tensor = with_memory(name, tensor)
        if tensor.dtype is not dtype and dtype is not None:
            raise InvalidError(f"{name} is {tensor.dtype}, and should be {dtype}")
        if tensor.device != self.device:
            raise InvalidError(f"{name} is on {tensor.device}, and the Buffer on {self.device}")
        if tensor.ndim != axes:
            raise InvalidError(f"{name} is {list(tensor.shape)}, and should have {axes} axes")
        return tensor if tensor.is_contiguous() else tensor.detach().contiguous()

    def check_exact(
        self, name: str, tensor: Tensor, dtype: torch.dtype | None, shape: tuple[int, ...]
    ) -> Tensor:
        """Checks the type, device and shape of `tensor`, and returns it contiguous."""
        if (
            type(tensor) is Tensor
            and tensor.dtype is dtype
            and tensor.device == self.device
            and tensor.shape == shape
            and tensor.is_contiguous()
        ):
            return tensor
        tensor = self.check(name, tensor, dtype, len(shape))
        if tensor.shape != shape:
            raise InvalidError(f"{name} is {list(tensor.shape)}, and should be {list(shape)}")
        return tensor

    def stream(self) -> _native.Stream:
        """Returns the current stream."""
        gpu, last = self._gpu, self._last
        if gpu is None:
            return self.comm._streams.current()
        if (ordinal := TORCH._cuda_getDevice()) != gpu:
            raise InvalidError(
                f"the current device is cuda:{ordinal}, and the Buffer is on cuda:{gpu}"
            )
        handle = TORCH._cuda_getCurrentRawStream(gpu)
        if last and last[0] == handle:
            return last[1]
        self._last = last = handle, self.comm._streams.wrap(handle)
        self.capturable = handle != 0
        return last[1]

    def finish(self, stream: _native.Stream, *tensors: object) -> None:
        """On the emulator, waits for the call. `tensors` stay alive even if that is interrupted."""
        if self.emulated:
            stream.keep(tensors)
            stream.synchronize()
