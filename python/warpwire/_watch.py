"""Ending the wait for ranks to connect, when another communicator knows that one is gone."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_check: ContextVar[Callable[[], None] | None] = ContextVar("warpwire_check", default=None)


@contextlib.contextmanager
def watching(check: Callable[[], None] | None) -> Iterator[None]:
    """Within the block, waits call `check` now and then, and end with what it raises."""
    before = _check.set(check or _check.get())
    try:
        yield
    finally:
        _check.reset(before)


def poll() -> None:
    """The native module's waits call it too."""
    if check := _check.get():
        check()
