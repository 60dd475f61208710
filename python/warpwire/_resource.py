"""What belongs to a communicator, and is closed with it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, TypeVar

from . import _native

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._communicator import Communicator

Native = TypeVar("Native")
Fallible = TypeVar("Fallible", _native.DevComm, _native.Rma, _native.Collectives, _native.Moe)


class Resource(Generic[Native]):
    def __init__(self, comm: Communicator, native: Native) -> None:
        self._comm = comm
        self._held: Native | None = native
        comm._adopt(self)

    @property
    def _raw(self) -> Native:
        native = self._held
        if native is None:
            raise self._comm._refusal(self)
        return native

    def close(self) -> None:
        """Lets it go, as its last reference would. Work that has been enqueued goes on."""
        self._held = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Exchange(Resource[Fallible]):
    """What has a devcomm. A fault poisons it on all ranks; make a new one to go on."""

    def check(self) -> None:
        """Raises the fault or abort that poisoned it, if any so far. It waits for no kernel."""
        self._raw.check()

    def abort(self, reason: str) -> None:
        """Poisons it, from any thread. Its waits, here and on the peers, end with `reason`."""
        self._raw.abort(reason)
