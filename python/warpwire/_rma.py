"""Puts, gets and signals without writing a kernel."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from . import _native
from ._call import Call
from ._errors import InvalidError, PeerFailedError
from ._memory import Window
from ._pages import Pages
from ._resource import DevCommResource
from ._settings import milliseconds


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

    def put_pages(
        self,
        peer: int,
        to: Window,
        source: Any,
        to_pages: Any,
        source_pages: Any,
        *,
        signal: int | None = None,
        stream: object = None,
    ) -> None:
        """Does `to[to_pages] = source[source_pages]` with `to` on `peer`, as one `put`.

        A page is one index of the first axis. The lists are integers on the host, which the call
        checks and copies, or int64 arrays on the device, which are read whenever it runs. It is
        like a NIXL transfer of a descriptor list.

        Raises `InvalidError` if `to` is no window, the pages differ in type or size, or the lists
        in length. It does so too if a list on the host has a page that is out of range, or a target
        twice. On the device, a page out of range is a `KernelError`.
        """
        with Call(self._comm, stream) as call:
            local = call.reads("source", source)
            pages = Pages(call, local, remote("to", to), to_pages, source_pages)
            self._raw.put_pages(call.stream(), peer, (to._raw, local.place), pages.native(), signal)
            if signal is not None:
                self._comm._raw.count_signals(True, [peer], 1)

    def get_pages(
        self,
        peer: int,
        to: Any,
        source: Window,
        to_pages: Any,
        source_pages: Any,
        *,
        stream: object = None,
    ) -> None:
        """Does `to[to_pages] = source[source_pages]` with `source` on `peer`, as one `get`.

        Across a network, `to` should be a window too: only then do the pages overlap fully.

        Raises as `put_pages` does, and `InvalidError` if `to` is read-only.
        """
        with Call(self._comm, stream) as call:
            local = call.writes("to", to)
            pages = Pages(call, local, remote("source", source), to_pages, source_pages)
            self._raw.get_pages(call.stream(), peer, (local.place, source._raw), pages.native())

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

    def poll_signal(self, peer: int, signal: int) -> int:
        """Returns how many times `peer` has sent `signal`, less what waits have consumed.

        It is like `nvshmem_signal_fetch` from the host: it consumes nothing, and waits for no peer
        and none of your streams. Later work sees the puts that came before those signals.

        Raises only the errors that the class lists.
        """
        return self._raw.poll_signal(peer, signal)

    def wait_any(
        self,
        signals: Iterable[tuple[int, int]],
        count: int = 1,
        *,
        timeout: float | timedelta | None = None,
    ) -> tuple[int, int] | None:
        """Blocks this thread until one `(peer, signal)` has come `count` times, and returns it.

        It is like `nvshmem_uint64_wait_until_any` from the host. It consumes those signals, and
        later work sees the puts that came before them. It returns `None` after `timeout` seconds,
        which can be zero, or else after the communicator's deadline. No kernel waits meanwhile.

        Raises `InvalidError` if `signals` is empty or `count` is zero, and `PeerFailedError`, with
        its `rank`, if nothing has come and one of the peers is gone. Neither that nor a timeout
        poisons the `Rma`.
        """
        listed = [(peer, signal) for peer, signal in signals]
        limit = self._comm.timeout if timeout is None else timeout
        patience = timedelta(milliseconds=milliseconds(limit) if limit else 0)
        ended = self._raw.wait_any(listed, count, patience)
        if ended is None:
            return None
        (peer, signal), came = listed[ended[0]], ended[1]
        if not came:
            error = PeerFailedError(f"rank {peer} has failed or left, without sending {signal=}")
            error.rank = peer
            raise error
        self._comm._raw.count_signals(False, [peer], count)
        return peer, signal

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
