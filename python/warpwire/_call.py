"""What every stream-ordered call does before and after it is enqueued."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import _native
from ._errors import Error, describe
from ._operands import Operand
from ._pending import Pending

if TYPE_CHECKING:
    from ._communicator import Communicator


class Call:
    """In a `with` block: name the arrays, take `stream()`, and enqueue on it.

    Without a stream of the caller's, a call goes on the current CUDA stream, and on the emulator it
    is over when the block ends. If the block fails, `abort` tells the peers, who would wait for it.
    """

    def __init__(
        self, comm: Communicator, stream: object, abort: Callable[[str], None] | None = None
    ) -> None:
        self._comm, self._given, self._abort = comm, stream, abort
        self._stream: _native.Stream | None = None
        self._operands: dict[int, Operand] = {}
        self._staged: list[Operand] = []
        self._pending: list[Pending] = []
        self._transfers: Sequence[tuple[bool, int]] | None = None

    def add_to_ledger(self, transfers: Sequence[tuple[bool, int]] = ()) -> None:
        """Has the call counted once it is enqueued: as `transfers`, or else as a collective."""
        self._transfers = transfers

    def awaits_peers(self) -> None:
        """Notes that peers may have written to any window by the end of the call."""
        self._pending.append(self._comm._streams.arrivals)

    def reads(self, name: str, array: Any) -> Operand:
        return self._add(name, array, written=False)

    def writes(self, name: str, array: Any) -> Operand:
        return self._add(name, array, written=True)

    def _add(self, name: str, array: Any, written: bool) -> Operand:
        # An array that is named twice is staged once, so that the call stays in place.
        operand = self._operands.get(id(array))
        if operand is None:
            operand = self._operands[id(array)] = Operand(self._comm, name, array)
            if operand.native:
                self._pending.append(array._pending)
        if written:
            operand.will_write()
        return operand

    def _copies_done(self) -> None:
        for stream in self._comm._streams.currents().values():
            stream.synchronize()

    def stream(self, library: str | None = None) -> _native.Stream:
        """Returns the call's stream, after copying the operands that are not contiguous.

        By default that is the current one of `library`, or else of the operands' library.
        """
        given, streams = self._given is not None, self._comm._streams
        if given:
            self._stream = streams.given(self._comm, self._given)
        else:
            foreign = [one for one in self._operands.values() if not one.native]
            libraries = {"torch" if one.is_tensor else "cupy" for one in foreign}
            self._stream = streams.current({library} if library else libraries)
        self._staged = [one for one in self._operands.values() if not one.contiguous]
        # The arrays' own library makes the copies, on its current stream.
        if self._staged and given:
            self._stream.synchronize()
        for operand in self._staged:
            operand.stage()
        if self._staged and given:
            self._copies_done()
        return self._stream

    def __enter__(self) -> Call:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None and self._abort:
            self._abort(describe(error))
        if self._stream is None:
            return
        if error is None:
            self._finish(self._stream)
            return
        # A call of several launches can fail after some of them, which go on using its arrays.
        # Their fault is the error that is being raised, and must not fail the next call.
        with suppress(Error):
            self._keep_operands(self._stream)
            if self._given is None and self._comm._gpu is None:
                self._stream.synchronize()

    def _keep_operands(self, stream: _native.Stream) -> None:
        # On its own current stream, a library reuses memory only in stream order.
        if self._given is not None or self._comm._gpu is None:
            stream.keep([(one.used, one.native) for one in self._operands.values()])

    def _finish(self, stream: _native.Stream) -> None:
        if self._transfers is not None:
            self._comm._count(self._transfers)
        given, emulated = self._given is not None, self._comm._gpu is None
        self._keep_operands(stream)
        if self._pending and (given or not emulated) and (end := stream.point()):
            for pending in self._pending:
                pending.add(stream, end)
        results = [one for one in self._staged if one.written]
        if results if given else emulated:
            stream.synchronize()
        for operand in results:
            operand.copy_back()
        if results and given:
            self._copies_done()
