"""The order of the calls that the callbacks of CPU futures make.

NCCL's futures are complete from the start, so a callback runs where it is added, and its calls have
the same place on every rank. Here it runs later, on another thread. So adding it reserves a *slot*
in the call queue of its future: the callback's calls run there, and later calls wait behind it.

Only torch's own class of futures can carry an error to C++ callers such as DDP, and it has no hook.
So its two methods that add callbacks are wrapped, and so is `collect_all`. They leave other
backends' futures as they are.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import queue
import threading
import weakref
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from .._deadlines import within
from .._errors import InvalidError
from ._workers import SerialQueue, Task

Future: Any = torch._C.Future

#: How long a call waits for a callback whose future may in turn be waiting for that call.
GRACE_SECONDS = 2.0


@dataclass
class Reservation:
    """A callback's right to make its calls before all later ones of the thread that added it."""

    number: int
    sequencer: Sequencer
    thread_id: int
    code: object
    #: The targets, as in `Slots.admit`, for which later calls have gone first.
    overtaken_in: set[Hashable] = field(default_factory=set)
    refused: bool = False


class Slot:
    """A place in a call queue for one callback's calls, and for the callbacks that it adds."""

    def __init__(self, sequencer: Sequencer, reservation: Reservation, outer: Slot | None) -> None:
        #: A nested slot shares the reservation of the slot around it.
        self.sequencer, self.reservation = sequencer, reservation
        self.calls: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self.callbacks = SerialQueue()
        #: That outer slot, which stays open for this one's calls unless a transfer could block it.
        self.outer = outer if sequencer.of_collectives else None
        self._holds, self._lock, self._outermost = 1, threading.Lock(), outer is None
        if self.outer:
            self.outer.hold(1)

    def hold(self, change: int) -> None:
        with self._lock:
            self._holds += change
            over = not self._holds
        if over:
            self.calls.put(None)
            if self.outer:
                self.outer.hold(-1)
            elif self._outermost:
                slots.end(self.reservation)


class Slots:
    """The process's open slots, in all call queues and groups."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._numbers, self._changed = itertools.count(), threading.Condition()
        self.open: dict[int, Reservation] = {}
        #: The code of callbacks that later calls have overtaken with no harm.
        self._harmless: set[object] = set()
        self.thread = threading.local()

    def current(self) -> Slot | None:
        """Returns the slot of the callback that this thread is running, if any."""
        return getattr(self.thread, "slot", None)

    def within(self, sequencer: Sequencer | None) -> Slot | None:
        """Returns the slot that this thread's calls have in `sequencer`, if any."""
        slot = self.current()
        while slot and slot.sequencer is not sequencer:
            slot = slot.outer
        return slot

    def begin(self, sequencer: Sequencer, code: object) -> Reservation:
        with self._changed:
            reservation = Reservation(next(self._numbers), sequencer, threading.get_ident(), code)
            self.open[reservation.number] = reservation
            return reservation

    def end(self, reservation: Reservation) -> None:
        with self._changed:
            if reservation.overtaken_in and not reservation.refused:
                self._harmless.add(reservation.code)
            del self.open[reservation.number]
            self._changed.notify_all()

    def _earlier(self, sequencer: Sequencer | None) -> list[Reservation]:
        """Returns the reservations that precede this thread's call, with no slot in `sequencer`."""
        slot, thread = self.current(), threading.get_ident()
        if slot:
            return [one for one in self.open.values() if one.number < slot.reservation.number]
        return [
            one
            for one in self.open.values()
            if one.sequencer is not sequencer and one.thread_id == thread
        ]

    def await_earlier(self, sequencer: Sequencer | None, collective: bool) -> None:
        """Before a call in `sequencer`, waits for earlier callbacks that have no slot there.

        They may yet make calls in it. A collective always waits for the callbacks of collectives.
        Where either is a transfer, the callback's future may be waiting for this very call, so the
        call goes first after `GRACE_SECONDS`.
        """
        if not self.open or self.within(sequencer):
            return

        def followed() -> bool:
            return not any(
                collective and one.sequencer.of_collectives for one in self._earlier(sequencer)
            )

        def clear() -> bool:
            return all(
                one.overtaken_in or one.code in self._harmless for one in self._earlier(sequencer)
            )

        with self._changed:
            self._changed.wait_for(followed)
            within(GRACE_SECONDS, lambda left: self._changed.wait_for(clear, left))

    def admit(self, sequencer: Sequencer | None, targets: Collection[Hashable]) -> None:
        """Notes which callbacks a call to `targets` overtakes, and refuses it if it was overtaken.

        A target is a device's collectives, or its transfers in one direction with one peer.
        """
        if not self.open or self.within(sequencer):
            return
        with self._changed:
            if (slot := self.current()) and not slot.reservation.overtaken_in.isdisjoint(targets):
                slot.reservation.refused = True
                self._harmless.discard(slot.reservation.code)
                raise InvalidError(
                    "a callback's call has been passed by one that was made after the callback was "
                    "added, so peers would take each for the other; wait for the callback before "
                    "the later call"
                )
            for reservation in self._earlier(sequencer):
                reservation.overtaken_in.update(targets)


slots = Slots()


class Sequencer:
    """Runs calls in the order in which they were made, or their callbacks added."""

    def __init__(self, of_collectives: bool) -> None:
        self.of_collectives = of_collectives
        self.calls, self.callbacks = SerialQueue(), SerialQueue()

    def put(self, call: Task) -> None:
        self._place().calls.put(call)

    def adopt(self, future: Any) -> Any:
        """Gives the callbacks of `future` their slots here."""
        _sequencers[future] = self
        return future

    def _place(self) -> Slot | Sequencer:
        return slots.within(self) or self

    def call_back(self, future: Any, callback: Task, given: object) -> None:
        """Runs `callback` in a slot once `future` is done. It wraps the program's `given`."""
        place, outer = self._place(), slots.current()
        if future.done() and not place.callbacks.busy() and (outer or not slots.open):
            callback()
            return
        code = getattr(getattr(given, "func", given), "__code__", type(given))
        slot = Slot(self, outer.reservation if outer else slots.begin(self, code), outer)

        def serve() -> None:
            for call in iter(slot.calls.get, None):
                call()

        def run() -> None:
            with contextlib.suppress(Exception):
                future.wait()
            slots.thread.slot = slot
            try:
                callback()
            finally:
                slots.thread.slot = None
                slot.hold(-1)

        place.callbacks.put(run)
        place.calls.put(serve)


_sequencers: weakref.WeakKeyDictionary[Any, Sequencer] = weakref.WeakKeyDictionary()
original_then, original_add = Future.then, Future.add_done_callback
original_collect = torch._C._collect_all


class Failed(torch.futures.Future[Any]):
    """Stands in for a future that has failed, and notes whether it was asked."""

    asked = False

    def value(self) -> Any:
        self.asked = True
        return super().value()

    def wait(self) -> Any:
        return self.value()


def run_on(future: Any, callback: Callable[[Any], object]) -> object:
    """Calls `callback` on `future`, and raises the future's error if the callback ignores it.

    Such a callback has taken the failed call's tensors for valid ones.
    """
    try:
        future.value()
    except Exception as error:
        failed = Failed()
        failed.set_exception(error)
        result = callback(failed)
        if not failed.asked:
            raise
        return result
    return callback(future)


@functools.wraps(original_then)
def then(self: Any, callback: Callable[[Any], object]) -> Any:
    if (sequencer := _sequencers.get(self)) is None:
        return original_then(self, callback)
    start = Future([])
    result = sequencer.adopt(original_then(start, lambda _: run_on(self, callback)))
    sequencer.call_back(self, lambda: start.set_result(None), callback)
    return result


@functools.wraps(original_add)
def add_done_callback(self: Any, callback: Callable[[Any], object]) -> None:
    def logged() -> None:
        try:
            run_on(self, callback)
        except BaseException:
            logging.getLogger("warpwire").exception("a future or its callback failed")

    if sequencer := _sequencers.get(self):
        sequencer.call_back(self, logged, callback)
    else:
        original_add(self, callback)


@functools.wraps(original_collect)
def collect_all(futures: list[Any]) -> Any:
    result = original_collect(futures)
    sequencers = [
        sequencer
        for future in futures
        if future is not None and (sequencer := _sequencers.get(future))
    ]
    # A call queue of transfers blocks no collective, and so is chosen if there is one.
    return (
        min(sequencers, key=lambda sequencer: sequencer.of_collectives).adopt(result)
        if sequencers
        else result
    )


Future.then, Future.add_done_callback = then, add_done_callback
torch._C._collect_all = collect_all
