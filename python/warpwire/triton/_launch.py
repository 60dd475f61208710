"""Lets every `@triton.jit` kernel take our objects. Triton has no hook that sees a launch's grid
and arguments, so this wraps `JITFunction.run`."""

import contextlib
import contextvars
import functools
import hashlib
import itertools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import triton
from triton.runtime import JITFunction, driver

from .._errors import InvalidError
from .._foreign import Launch, admitted, functions_for, gpu_of
from .._kernels import DevComm
from .._memory import Buffer, Window
from ._handles import handle
from ._lowering import KERNEL, symbol

OURS = frozenset({DevComm, Window, Buffer})
#: The functions that wait for another program or rank.
WAITS = [
    symbol(f"{name}_block")
    for name in ("wait", "wait_until", "try_wait", "read", "atomic", "barrier", "hybrid_barrier")
]

#: CUDA cannot load a kernel while another waits, so ranks that are threads must share each one.
_loading = threading.Lock()
_is_dry = contextvars.ContextVar("_is_dry", default=False)
_waits: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


@functools.cache
def _arch_of(_current_device: int) -> int:
    return int(driver.active.get_current_target().arch)


@functools.cache
def _library(arch: int) -> dict[str, str]:
    """Returns an entry of `extern_libs`, whose name keeps other releases out of Triton's cache."""
    functions = functions_for(arch, "ll")
    if symbol("version").encode() not in functions.read_bytes():
        raise InvalidError(
            f"{functions} is of another version of warpwire; install the package again"
        )
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return {f"warpwire-{hashlib.sha256(sources).hexdigest()[:16]}": str(functions)}


def _inspect(kernel: Any) -> bool:
    """Loads a compiled kernel, and returns whether it waits."""
    if kernel.metadata.num_ctas > 1 or "ttg.warp_specialize" in kernel.asm["ttgir"]:
        raise InvalidError(
            f"kernel `{kernel.name}` has several CTAs or specialised warps, but all threads of one "
            "block must make each of warpwire's calls"
        )
    kernel._init_handles()
    return any(f'"{name}"' in kernel.asm["ttgir"] for name in WAITS)


def _run(
    run: Callable[..., Any],
    function: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    grid: Any,
    warmup: bool,
) -> Any:
    ours = [one for one in (*args, *kwargs.values()) if type(one) in OURS]
    devcomms = [one for one in ours if isinstance(one, DevComm)]
    if not warmup:
        _check_device(function.__name__, devcomms)
    args = tuple(handle(one) if type(one) in OURS else one for one in args)
    kwargs = {name: handle(one) if type(one) in OURS else one for name, one in kwargs.items()}
    library = _library(_arch_of(driver.active.get_current_device()))
    kwargs["extern_libs"] = dict(kwargs.get("extern_libs") or ()) | library
    with _loading:
        KERNEL.set(function.__name__)
        kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
        if warmup:
            return kernel
        if kernel not in _waits:
            _waits[kernel] = _inspect(kernel)

    if callable(grid):
        given = {name: kwargs[name] for name in function.arg_names if name in kwargs}
        bound = function.signature.bind(*args, **given)
        bound.apply_defaults()
        grid = grid(bound.arguments)
    sizes = math.prod(grid), 32 * kernel.metadata.num_warps, kernel.metadata.shared
    launch = Launch(function.__name__, kernel.function, _waits[kernel], *sizes)
    memory = [one for one in ours if not isinstance(one, DevComm)]
    with admitted(launch, devcomms, memory, library="torch"):
        return run(function, *args, grid=grid, warmup=_is_dry.get(), **kwargs)


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """Has the block's launches compiled, loaded and checked, but not made."""
    token = _is_dry.set(True)
    try:
        yield
    finally:
        _is_dry.reset(token)


def _check_device(name: str, devcomms: list[DevComm]) -> None:
    if not devcomms:
        raise InvalidError(
            f"kernel `{name}` has no DevComm; pass one, or pass `torch.from_dlpack(window)`"
        )
    for devcomm in devcomms:
        if (gpu := gpu_of(devcomm._comm)) != (current := driver.active.get_current_device()):
            raise InvalidError(
                f"kernel `{name}` would run on cuda:{current}, and its devcomm is on cuda:{gpu}; "
                "call `torch.cuda.set_device` first"
            )


def install() -> None:
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
        raise ImportError(f"warpwire.triton needs Triton 3.6 or later, not {triton.__version__}")
    run = JITFunction.run

    @untraced
    @functools.wraps(run)
    def wrapped(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if OURS.isdisjoint(map(type, itertools.chain(args, kwargs.values()))):
            return run(self, *args, grid=grid, warmup=warmup, **kwargs)
        return _run(run, self, args, kwargs, grid, warmup)

    JITFunction.run = wrapped


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `torch.compile` out of a function, without the seconds that importing it takes."""
    disabled = None

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal disabled
        if disabled is None and "torch._dynamo" in sys.modules:
            disabled = sys.modules["torch"].compiler.disable(function)
        return (disabled or function)(*args, **kwargs)

    return call
