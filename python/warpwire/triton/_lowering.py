"""Turns a call in a kernel into one of a C function of the device API."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import triton.language as tl
from triton.language import core

from .._native import DEVICE_VERSION
from ._handles import Comm, View

#: The kernel that is being compiled.
KERNEL = contextvars.ContextVar("KERNEL", default="?")
#: The length of memory outside windows, which has no bounds.
BOUNDLESS = 1 << 62


def symbol(function: str) -> str:
    return f"warpwire{DEVICE_VERSION}_{function}"


def _is(value: Any, kind: type[Comm | View]) -> bool:
    return isinstance(value, core.tuple) and tuple(value.type.fields or ()) == kind._fields


def _string(name: str, text: str) -> str:
    numbers = ", ".join(map(str, text.encode(errors="replace") + b"\0"))
    return f".global .b8 {name}[] = {{{numbers}}};"


class Call:
    """One call, while Triton generates its code."""

    def __init__(self, comm: Any, semantic: Any, generator: Any) -> None:
        if not _is(comm, Comm):
            raise TypeError("the first argument must be a DevComm that the kernel was given")
        self.comm, self.semantic = comm, semantic
        self._file = generator.file_name
        self._line = generator.begin_line + generator.cur_node.lineno

    def scalar(self, value: Any) -> Any:
        tensor = self.semantic.to_tensor(value)
        if tensor.type.is_block():
            raise TypeError(f"a program makes the call once, with scalars, and not {tensor.type}")
        return tensor

    def word(self, value: Any) -> Any:
        """Returns an integer or a pointer in 64 bits."""
        tensor = self.scalar(value)
        if not (tensor.dtype.is_int() or tensor.dtype.is_ptr()):
            raise TypeError(f"an index or a count is an integer, and not {tensor.dtype}")
        return self.semantic.cast(tensor, tl.int64)

    def assembly(self, text: str, is_pure: bool) -> Any:
        return core.inline_asm_elementwise(
            text, "=l", [], tl.int64, is_pure, 1, _semantic=self.semantic
        )

    def string(self, text: str) -> Any:
        """Returns the address of a constant, for which Triton has only assembly."""
        return self.assembly(f"{{ {_string('text', text)} cvta.global.u64 $0, text; }}", True)

    def _site(self) -> Any:
        strings = _string("kernel", KERNEL.get()) + _string("file", self._file)
        site = f".global .u64 site[] = {{generic(kernel), generic(file), {self._line}}};"
        return self.assembly(f"{{ {strings} {site} cvta.global.u64 $0, site; }}", True)

    def window(self, name: str, window: Any) -> Any:
        if not _is(window, View):
            raise TypeError(f"`{name}` must be a Window that the kernel was given")
        return window

    def _aligned(self, pointer: Any) -> Any:
        """Returns the address in a form that shows its alignment, to spare a copy some tests."""
        mask = -max(1, pointer.dtype.element_ty.primitive_bitwidth // 8)
        return self.semantic.and_(self.word(pointer), self.word(mask))

    def memory(self, name: str, memory: Any, offset: Any) -> tuple[Any, list[Any]]:
        """Returns the element type of a window or a pointer, and the words that describe it."""
        if _is(memory, View):
            local = self._aligned(memory.local)
            words = [memory.table, memory.start, local, memory.len, memory.common, offset]
            return memory.local.dtype.element_ty, words
        if not (isinstance(memory, tl.tensor) and memory.dtype.is_ptr()):
            raise TypeError(f"`{name}` must be a Window or a pointer")
        start = self.semantic.add(memory, self.word(offset), False)
        return memory.dtype.element_ty, [0, 0, self._aligned(start), BOUNDLESS, BOUNDLESS, 0]

    def __call__(
        self, function: str, *arguments: Any, timeout: Any = None, pure: bool = False
    ) -> Any:
        comm = self.comm
        timeout_ns = comm.timeout_ns if timeout is None else _nanoseconds(timeout)
        head = comm.resources, comm.shape0, comm.shape1, timeout_ns, self._site()
        words = [self.word(one) for one in (*head, *arguments)]
        table = {(tl.int64,) * len(words): (symbol(function), tl.int64)}
        return core.extern_elementwise("", "", words, table, pure, _semantic=self.semantic)

    def group(self, function: str, *arguments: Any, timeout: Any = None) -> Any:
        """Calls a function for the whole program.

        Triton's own barrier stops it from pipelining the enclosing loop, which would move loads
        ahead of a wait.
        """
        self.semantic.debug_barrier()
        return self(f"{function}_block", *arguments, timeout=timeout)

    def acquiring(self, function: str, *arguments: Any, timeout: Any = None) -> Any:
        """Calls a function after which the program may read what peers have written."""
        result = self.group(function, *arguments, timeout=timeout)
        if int(self.semantic.builder.options.arch.removeprefix("sm")) >= 90:
            # A tensor descriptor's loads go through another proxy than those stores.
            self.assembly("fence.proxy.async.global; mov.u64 $0, 0;", False)
        return result


def _nanoseconds(seconds: Any) -> int:
    if not isinstance(seconds, int | float) or not 0 < seconds < 1e9:
        raise ValueError("`timeout` is a constant number of seconds, above zero")
    return round(seconds * 1e9)


def builtin(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a function of a `Call` into one of a devcomm that kernels can call."""

    def lowered(comm: Any, *args: Any, _semantic: Any, _generator: Any, **kwargs: Any) -> Any:
        def plain(value: Any) -> Any:
            return value.value if isinstance(value, tl.constexpr) else value

        keywords = {name: plain(value) for name, value in kwargs.items()}
        return function(Call(comm, _semantic, _generator), *map(plain, args), **keywords)

    first, *rest = inspect.signature(function).parameters.values()
    hidden = [
        first.replace(name=name, kind=first.KEYWORD_ONLY) for name in ("_semantic", "_generator")
    ]
    wrapper: Any = functools.wraps(function)(lowered)
    wrapper.__signature__ = inspect.Signature([first.replace(name="comm"), *rest, *hidden])
    return cast("Callable[..., Any]", core.builtin(wrapper))
