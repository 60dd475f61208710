"""What a forked child does with its parent's objects."""

import os
import weakref
from typing import Protocol

from ._errors import InvalidError


class ParentOwned(Protocol):
    def _disown(self) -> object:
        """Refuses all later calls, and returns what the child must neither use nor free."""


_parent_owned: weakref.WeakSet[ParentOwned] = weakref.WeakSet()
_kept: list[object] = []


def disown_in_children(owned: ParentOwned) -> None:
    _parent_owned.add(owned)


def refusal() -> InvalidError:
    return InvalidError(
        "this process is a forked child, and the communicator belongs to its parent; "
        "connect a new one here"
    )


def _disown_all() -> None:
    _kept.extend([owned._disown() for owned in list(_parent_owned)])
    _parent_owned.clear()


os.register_at_fork(after_in_child=_disown_all)
