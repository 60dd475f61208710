"""What a forked child does with its parent's objects."""

import os
import weakref
from typing import Protocol

from ._errors import InvalidError


class Heirloom(Protocol):
    def _disown(self) -> object:
        """Refuses all later calls, and returns what the child must neither use nor free."""


_heirlooms: weakref.WeakSet[Heirloom] = weakref.WeakSet()
_kept: list[object] = []


def disown_in_children(heirloom: Heirloom) -> None:
    _heirlooms.add(heirloom)


def refusal() -> InvalidError:
    return InvalidError(
        "this process is a forked child, and the communicator belongs to its parent; "
        "connect a new one here"
    )


def _disown_all() -> None:
    _kept.extend([heirloom._disown() for heirloom in list(_heirlooms)])
    _heirlooms.clear()


os.register_at_fork(after_in_child=_disown_all)
