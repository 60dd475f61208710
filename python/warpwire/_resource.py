"""What belongs to a communicator, and is closed with it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, TypeVar

from . import _native

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._communicator import Communicator

Native = TypeVar("Native")
Fallible = TypeVar(
    "Fallible", _native.DevComm, _native.Rma, _native.Collectives, _native.Moe, _native.FusedNorm
)


class Resource(Generic[Native]):
    """Wraps a native object that belongs to a communicator."""

    def __init__(self, comm: Communicator, native: Native) -> None:
        self._comm = comm
        self._held: Native | None = native
        comm._adopt(self)

    @property
    def _raw(self) -> Native:
        native = self._held
        if native is None:
            raise self._comm._closed_error(self)
        return native

    def close(self) -> None:
        """Releases the object, as dropping its last reference would. Enqueued work goes on.

        Later calls on it raise `InvalidError`.
        """
        self._held = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class DevCommResource(Resource[Fallible]):
    """A resource with a devcomm. A fault poisons it on all ranks; make a new one to go on."""

    def check(self) -> None:
        """Reports whether it has been poisoned so far, like `ncclCommGetAsyncError`.

        It waits for no kernel.

        Raises the cause, if there is one: `KernelError`, `MismatchError`, `DeadlineError`,
        `PeerFailedError` or `AbortedError`. Once it is closed, it raises `InvalidError`.
        """
        self._raw.check()

    def abort(self, reason: str) -> None:
        """Poisons it, and ends its waits on all ranks with `reason`. Any thread can call it.

        It is like `ncclCommAbort` for this object alone: the communicator stays usable.

        Raises `InvalidError` if it is closed.
        """
        self._raw.abort(reason)
