"""Keeps registered arrays for as long as direct peers can still write to them."""

from __future__ import annotations

import threading
import time

from . import _native

_NAP = 0.05


def outlast_peers(arrays: list[object], mailboxes: list[bytes] | None) -> None:
    """Lets go of `arrays` once the ranks with `mailboxes` have left: now, or else on a thread.

    An allocator would give their memory to another array, in which a late put would then land.
    Without `mailboxes` there is no telling when, so they are kept.
    """

    def is_reachable() -> bool:
        return mailboxes is None or any(map(_native.mailbox_exists, mailboxes))

    def hold() -> None:
        while is_reachable():
            time.sleep(_NAP)
        arrays.clear()

    if arrays and is_reachable() and threading.main_thread().is_alive():
        threading.Thread(target=hold, name="warpwire-registered", daemon=True).start()
