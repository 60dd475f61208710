"""Leaving in good order when the interpreter exits."""

import atexit
import logging
import os
import sys
import weakref
from typing import Protocol

from ._errors import Error, describe


class Member(Protocol):
    def _leave(self, failure: str | None) -> None: ...


#: With the process that made each: a forked child must not speak for its parent.
_members: weakref.WeakKeyDictionary[Member, int] = weakref.WeakKeyDictionary()


def leave_at_exit(member: Member) -> None:
    """The latest leaves first, so a user of a communicator leaves before that does."""
    _members[member] = os.getpid()
    # Handlers run last to first, and ours needs the libraries that have been imported by now.
    atexit.unregister(_leave_all)
    atexit.register(_leave_all)


def _leave_all() -> None:
    uncaught = getattr(sys, "last_value", None)
    for member, process in reversed(list(_members.items())):
        if process == os.getpid():
            try:
                member._leave(uncaught and describe(uncaught))
            except Error as error:
                logging.getLogger("warpwire").error("warpwire: work left at exit failed: %s", error)
