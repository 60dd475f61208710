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

    def allocate(self, sizes: list[int]) -> tuple[list[Any], list[Any]]:
        """Returns new frames, and the same memory as flat arrays."""
        arrays = [numpy.empty(size, numpy.uint8) for size in sizes]
        return [array.data for array in arrays], arrays


class Gpu:
    """Frames on a GPU.

    Where RMM is installed they are its `DeviceBuffer`s, as with UCX: its pool may hold all of the
    GPU's memory, and Dask takes no other frame for a `DeviceBuffer`. Otherwise they are CuPy's.
    """

    def __init__(self, ordinal: int) -> None:
        import cupy

        self._cupy, self._gpu = cupy, cupy.cuda.Device(ordinal)
        self.device = f"cuda:{self._gpu.id}"
        self._rmm = importlib.import_module("rmm") if importlib.util.find_spec("rmm") else None

    def flatten(self, frames: list[Any]) -> list[Any]:
        with self._gpu:
            arrays = [self._cupy.asarray(frame).ravel("K").view("u1") for frame in frames]
            return self._synchronized(arrays)

    def allocate(self, sizes: list[int]) -> tuple[list[Any], list[Any]]:
        with self._gpu:
            if self._rmm:
                frames = [self._rmm.DeviceBuffer(size=size) for size in sizes]
            else:
                frames = [self._cupy.empty(size, "u1") for size in sizes]
            return frames, self._synchronized([self._cupy.asarray(frame) for frame in frames])

    def _synchronized(self, arrays: list[Any]) -> list[Any]:
        """Waits for the default stream, whose kernels may still be using the arrays' memory."""
        self._cupy.cuda.Stream.null.synchronize()
        return arrays


def memory(kind: str, gpu: int) -> Host | Gpu:
    return Gpu(gpu) if kind == "cuda" else Host()
