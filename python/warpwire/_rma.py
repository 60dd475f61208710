"""Puts, gets and signals without writing a kernel."""

from collections.abc import Iterable
from typing import Any

from . import _native
from ._call import Call
from ._errors import InvalidError
from ._memory import Window
from ._resource import DevCommResource


def remote(name: str, window: object) -> Window:
    if not isinstance(window, Window):
        raise InvalidError(f"{name} is a {type(window).__name__}, and should be a window")
    return window


class Rma(DevCommResource[_native.Rma]):
    """One-sided puts, gets and signals in stream order, like NCCL's `ncclPutSignal` family.

    A call that is refused enqueues nothing, and leaves the object usable.

    Raises, besides what each method lists: `InvalidError` at once if a peer or signal is out of
    range, or an array or stream is on another device. A call in flight fails with `DeadlineError`
    if a peer is late, `PeerFailedError` if one has failed or left, and `AbortedError` after an
    abort. The next synchronisation, `check` or call raises that.
    """

    def put(
        self,
        peer: int,
        to: Window,
        source: Any,
        *,
        signal: int | None = None,
        stream: object = None,
    ) -> None:
        """Copies `source` into the window `to` on `peer`, and then sends `signal` if it is given.

        It is like `ncclPutSignal`, or without a signal `nvshmemx_putmem_on_stream`. The peer can
        rely on the data only after a signal or a barrier.

        Raises `InvalidError` if `to` is no window, or differs from `source` in type or size.
        """
        with Call(self._comm, stream) as call:
            local = call.reads("source", source)
            local.expect(remote("to", to).dtype)
            self._raw.put(call.stream(), peer, to._raw, local.place, signal)
            if signal is not None:
                self._comm._raw.count_signals(True, [peer], 1)

    def get(self, peer: int, to: Any, source: Window, *, stream: object = None) -> None:
        """Copies the window `source` on `peer` into `to`, like `nvshmemx_getmem_on_stream`.

        Raises `InvalidError` if `source` is no window, or `to` is read-only or differs from it in
        type or size.
        """
        with Call(self._comm, stream) as call:
            local = call.writes("to", to)
            local.expect(remote("source", source).dtype)
            self._raw.get(call.stream(), peer, local.place, source._raw)

    def signal(self, peer: int, signal: int, *, stream: object = None) -> None:
        """Sends signal number `signal` to `peer`, like `ncclSignal`.

        It arrives after this `Rma`'s earlier puts and signals to that peer.

        Raises only the errors that the class lists.
        """
        with Call(self._comm, stream) as call:
            self._raw.signal(call.stream(), peer, signal)
            self._comm._raw.count_signals(True, [peer], 1)

    def wait_signal(
        self, peers: Iterable[int], signal: int, count: int = 1, *, stream: object = None
    ) -> None:
        """Blocks the stream until each of `peers` has sent `signal` another `count` times.

        It is like `ncclWaitSignal`. Later work on the stream sees those peers' earlier puts.

        Raises `InvalidError` if a peer is listed twice, or `count` is 2^62 or more.
        """
        with Call(self._comm, stream) as call:
            call.awaits_peers()
            senders = list(peers)
            self._raw.wait_signal(call.stream(), senders, signal, count)
            self._comm._raw.count_signals(False, senders, count)

    def barrier(self, *, stream: object = None) -> None:
        """Collective: blocks the stream until every rank's stream has come this far.

        It is like `nvshmemx_barrier_all_on_stream`. Later work on the stream sees all earlier puts
        to this rank.

        Raises only the errors that the class lists.
        """
        with Call(self._comm, stream) as call:
            call.awaits_peers()
            call.add_to_ledger()
            self._raw.barrier(call.stream())
