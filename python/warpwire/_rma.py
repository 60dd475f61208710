"""Puts, gets and signals without writing a kernel."""

from collections.abc import Iterable
from typing import Any

from . import _native
from ._call import Call
from ._errors import InvalidError
from ._memory import Window
from ._resource import Exchange


def remote(name: str, window: object) -> Window:
    if not isinstance(window, Window):
        raise InvalidError(f"{name} is a {type(window).__name__}, and should be a window")
    return window


class Rma(Exchange[_native.Rma]):
    """One-sided calls in stream order. A call that is refused poisons nothing."""

    def put(
        self,
        peer: int,
        to: Window,
        source: Any,
        *,
        signal: int | None = None,
        stream: object = None,
    ) -> None:
        """Copies `source` into `to` on `peer`, and then sends `signal` if there is one."""
        with Call(self._comm, stream) as call:
            local = call.reads("source", source)
            local.expect(remote("to", to).dtype)
            self._raw.put(call.stream(), peer, to._raw, local.place, signal)
            if signal is not None:
                self._comm._raw.count_signals(True, [peer], 1)

    def get(self, peer: int, to: Any, source: Window, *, stream: object = None) -> None:
        """Copies `source` on `peer` into `to`."""
        with Call(self._comm, stream) as call:
            local = call.writes("to", to)
            local.expect(remote("source", source).dtype)
            self._raw.get(call.stream(), peer, local.place, source._raw)

    def signal(self, peer: int, signal: int, *, stream: object = None) -> None:
        """Sends `peer` one of `signal`, after this `Rma`'s earlier puts and signals to it."""
        with Call(self._comm, stream) as call:
            self._raw.signal(call.stream(), peer, signal)
            self._comm._raw.count_signals(True, [peer], 1)

    def wait_signal(
        self, peers: Iterable[int], signal: int, count: int = 1, *, stream: object = None
    ) -> None:
        """Holds the stream until each of `peers` has sent `count` more of `signal`."""
        with Call(self._comm, stream) as call:
            call.awaits_peers()
            senders = list(peers)
            self._raw.wait_signal(call.stream(), senders, signal, count)
            self._comm._raw.count_signals(False, senders, count)

    def barrier(self, *, stream: object = None) -> None:
        """Collective: holds the stream until all have come this far, and their puts have landed."""
        with Call(self._comm, stream) as call:
            call.awaits_peers()
            call.counts()
            self._raw.barrier(call.stream())
