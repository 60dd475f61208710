"""Kernels in CUDA C++, which include `warpwire.cuh`, and which CuPy compiles and loads.

`DevComm.launch` launches one. It passes the devcomm as the first argument, a `warpwire::DevComm`.
A window becomes a `warpwire::View<T>`, and any other array a pointer. Numbers follow CuPy's rule:
an `int` has 64 bits, a `float` is a `double`, and a NumPy scalar has its own type.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from . import _native
from ._errors import InvalidError
from ._foreign import PREFIX, Launch, admitted, functions_for, gpu_of
from ._memory import Window, extents
from ._operands import Operand

if TYPE_CHECKING:
    from ._communicator import Communicator
    from ._kernels import DevComm

__all__ = ["Function", "Module", "compile"]

#: The dynamic shared memory that a kernel can have without asking.
PLAIN_SHARED_BYTES = 48 << 10


def compile(
    comm: Communicator, source: str, *, options: Sequence[str] = (), filename: str = "kernel.cu"
) -> Module:
    """Compiles `source` with NVRTC, links warpwire's device functions, and loads the result.

    It is like `cupy.RawModule`. A fault's report names `filename`. Compile before any rank launches
    a kernel that waits, since the driver stalls meanwhile.

    Raises CuPy's `CompileException`, `InvalidError` if the link fails, and `UnavailableError` on
    the emulator.
    """
    gpu = gpu_of(comm)
    import cupy.cuda.compiler

    with cupy.cuda.Device(gpu) as device:
        flags = ("-rdc=true", f"-I{PREFIX / 'include'}", *options)
        named = f"#line 1 {json.dumps(filename, ensure_ascii=False)}\n{source}"
        cubin, _ = cupy.cuda.compiler.compile_using_nvrtc(named, flags, cache_in_memory=True)
        functions = functions_for(int(device.compute_capability), "ptx").read_text()
        return Module(comm, _native.link(comm._raw, cubin, functions))


class Module:
    """A loaded cubin, which `compile` has made, or `nvcc --cubin --device-link`."""

    def __init__(self, comm: Communicator, cubin: bytes) -> None:
        self._gpu = gpu_of(comm)
        import cupy

        with cupy.cuda.Device(self._gpu):
            self._module = cupy.cuda.Module()
            self._module.load(cubin)

    def function(self, name: str, *, never_waits: bool = False) -> Function:
        """Returns the `extern "C"` kernel called `name`, like `cuModuleGetFunction`.

        `never_waits` declares that no block waits for another block or rank, so that not all need
        be resident at once.

        Raises CuPy's `CUDADriverError` if there is no such kernel.
        """
        import cupy

        with cupy.cuda.Device(self._gpu):
            return Function(name, self._gpu, self._module.get_function(name), not never_waits)


class Function:
    """A kernel of a `Module`."""

    def __init__(self, name: str, gpu: int, function: Any, waits: bool) -> None:
        self._name, self._gpu, self._function, self._waits = name, gpu, function, waits

    def _launch(
        self, devcomm: DevComm, arguments: Sequence[Any], grid: tuple[Any, Any, int], stream: object
    ) -> None:
        import cupy
        import numpy

        def by_value(data: bytes) -> Any:
            return numpy.frombuffer(data, f"V{len(data)}")

        comm, blocks, threads, shared = devcomm._comm, extents(grid[0]), extents(grid[1]), grid[2]
        if gpu_of(comm) != self._gpu:
            raise InvalidError(f"kernel `{self._name}` is on cuda:{self._gpu}, not {comm.device}")
        words, numbers = devcomm._raw.handle()
        given, arrays = [by_value(struct.pack("4Q6I", *words, *numbers))], []
        for index, one in enumerate(arguments):
            if isinstance(one, int | float | numpy.generic):
                given.append(one)
                continue
            arrays.append(one)
            if isinstance(one, Window):
                given.append(by_value(struct.pack("5Q", *one._raw.handle())))
            else:
                given.append(numpy.uint64(Operand(comm, f"argument {index}", one).address))

        function, driver = self._function, cupy.cuda.driver
        sizes = math.prod(blocks), math.prod(threads), shared
        with cupy.cuda.Device(self._gpu):
            if shared > PLAIN_SHARED_BYTES:
                most = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.funcSetAttribute(function.ptr, most, shared)
            launch = Launch(self._name, function.ptr, self._waits, *sizes)
            with admitted(launch, [devcomm], arrays, stream) as ready:
                function(blocks, threads, tuple(given), shared, SimpleNamespace(ptr=ready.handle()))
