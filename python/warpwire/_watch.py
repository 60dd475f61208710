"""Ending the wait for ranks to connect, when another communicator knows that one is gone."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_checks: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("warpwire_checks", default=())


@contextlib.contextmanager
def watching(check: Callable[[], None] | None) -> Iterator[None]:
    """Within the block, waits call `check` periodically, and end with what it raises."""
    before = _checks.set((*_checks.get(), check) if check else _checks.get())
    try:
        yield
    finally:
        _checks.reset(before)


def poll() -> None:
    """Runs the checks of the enclosing `watching` blocks. The native module's waits call it too."""
    for check in _checks.get():
        check()
