"""Closing or aborting communicators when the interpreter exits."""

import atexit
import contextlib
import os
import sys
import threading
import weakref
from typing import Protocol

from . import _native
from ._errors import describe


class Member(Protocol):
    def _leave(self, failure: str | None) -> None: ...


class Abortable(Protocol):
    def abort(self, reason: str) -> None: ...


_abortable: weakref.WeakSet[Abortable] = weakref.WeakSet()
_hooked = False
#: With the process that made each: a forked child must not close its parent's.
_members: weakref.WeakKeyDictionary[Member, int] = weakref.WeakKeyDictionary()


def leave_at_exit(member: Member) -> None:
    """Has `member` closed at exit. The latest goes first, so users precede their communicators."""
    _members[member] = os.getpid()
    # Handlers run last to first, and ours needs the libraries that have been imported by now.
    atexit.unregister(_leave_all)
    atexit.register(_leave_all)


def abort_on_uncaught(comm: Abortable) -> None:
    """Tells the peers before the exit waits for this process's threads and children."""
    global _hooked
    _abortable.add(comm)
    if not _hooked:
        _hooked = True
        with contextlib.suppress(AttributeError, RuntimeError):
            threading._register_atexit(_abort_all)  # type: ignore[attr-defined]


def _abort_all() -> None:
    if uncaught := getattr(sys, "last_value", None):
        for comm in list(_abortable):
            comm.abort(describe(uncaught))


def notice_exit() -> None:
    """Called from a `__del__`: tells the native module if the interpreter is exiting.

    `SystemExit` frees the locals of the frames that it unwinds before the `atexit` handlers run.
    The main thread then has no frame left.
    """
    if not sys._getframe(1).f_back and threading.current_thread() is threading.main_thread():
        _native.exiting(False)


def _leave_all() -> None:
    _native.exiting(False)
    uncaught, failed = getattr(sys, "last_value", None), False
    for member, process in reversed(list(_members.items())):
        if process == os.getpid():
            try:
                member._leave(uncaught and describe(uncaught))
            except Exception as error:
                failed = True
                _native.exiting(True)
                with contextlib.suppress(OSError, ValueError):
                    print("warpwire: work left at exit failed:", describe(error), file=sys.stderr)
    if failed and _skips_c_exit():
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stderr.flush()
            sys.stdout.flush()
        os._exit(1)


def _skips_c_exit() -> bool:
    """The children that multiprocessing forks end with `os._exit`."""
    module = sys.modules.get("multiprocessing")
    return bool(module and module.parent_process() and module.get_start_method() != "spawn")
