"""Dask's frames as flat arrays of bytes, on the host or on a GPU."""

import functools
import importlib.util
from typing import Any

import numpy
from distributed.utils import ensure_memoryview


def on_gpu(frame: object) -> bool:
    return hasattr(frame, "__cuda_array_interface__")


@functools.cache
def has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


class Host:
    device = "cpu"

    def flatten(self, frames: list[Any]) -> list[Any]:
        return [numpy.frombuffer(ensure_memoryview(frame), numpy.uint8) for frame in frames]

    def allocate(self, sizes: list[int]) -> list[Any]:
        return [numpy.empty(size, numpy.uint8) for size in sizes]

    def deliver(self, array: Any) -> Any:
        return array.data


class Gpu:
    """Frames on a GPU. Memory comes from CuPy's allocator, or RMM's."""

    def __init__(self, ordinal: int) -> None:
        import cupy

        self._cupy, self._gpu = cupy, cupy.cuda.Device(ordinal)
        self.device = f"cuda:{self._gpu.id}"

    def flatten(self, frames: list[Any]) -> list[Any]:
        with self._gpu:
            arrays = [self._cupy.asarray(frame).ravel("K").view("u1") for frame in frames]
            return self._synchronized(arrays)

    def allocate(self, sizes: list[int]) -> list[Any]:
        with self._gpu:
            return self._synchronized([self._cupy.empty(size, "u1") for size in sizes])

    def deliver(self, array: Any) -> Any:
        return array

    def _synchronized(self, arrays: list[Any]) -> list[Any]:
        """Waits for the default stream, whose kernels may still be using the arrays' memory."""
        self._cupy.cuda.Stream.null.synchronize()
        return arrays


def memory(kind: str, gpu: int) -> Host | Gpu:
    return Gpu(gpu) if kind == "cuda" else Host()
