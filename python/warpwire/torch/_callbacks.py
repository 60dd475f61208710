"""The order of the calls that the callbacks of CPU futures make.

NCCL's futures are complete from the start, so a callback runs where it is added, and its calls have
the same place on every rank. Here it runs later, on another thread, and so adding it reserves that
place: a *turn* in the lane of its future, which later calls queue behind.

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
from ._workers import Series, Task

Future: Any = torch._C.Future

#: How long a call waits for a callback whose future may in turn be waiting for that call.
GRACE_SECONDS = 2.0


@dataclass
class Claim:
    """A callback's place before all later calls of the thread that added it."""

    number: int
    order: Order
    adder: int
    code: object
    #: The lanes in which later calls have gone first.
    lost: set[Hashable] = field(default_factory=set)
    refused: bool = False


class Turn:
    """The calls of one callback, and the callbacks that it adds."""

    def __init__(self, order: Order, claim: Claim, outer: Turn | None) -> None:
        #: It has the claim of the turn that it lies in, if any.
        self.order, self.claim = order, claim
        self.calls: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self.callbacks = Series()
        #: That turn, which stays open for this one's calls unless a transfer could hold it up.
        self.outer = outer if order.of_collectives else None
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
                turns.end(self.claim)


class Turns:
    """The process's turns that are not over, in all lanes and groups."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._numbers, self._changed = itertools.count(), threading.Condition()
        self.open: dict[int, Claim] = {}
        #: The code of callbacks that later calls have passed with no harm.
        self._harmless: set[object] = set()
        self.thread = threading.local()

    def current(self) -> Turn | None:
        """That of the callback which this thread is in."""
        return getattr(self.thread, "turn", None)

    def within(self, order: Order | None) -> Turn | None:
        """The turn that this thread's calls have in `order`."""
        turn = self.current()
        while turn and turn.order is not order:
            turn = turn.outer
        return turn

    def begin(self, order: Order, code: object) -> Claim:
        with self._changed:
            claim = Claim(next(self._numbers), order, threading.get_ident(), code)
            self.open[claim.number] = claim
            return claim

    def end(self, claim: Claim) -> None:
        with self._changed:
            if claim.lost and not claim.refused:
                self._harmless.add(claim.code)
            del self.open[claim.number]
            self._changed.notify_all()

    def _earlier(self, order: Order | None) -> list[Claim]:
        """Those that come before this thread's call in `order`, and have no turn there."""
        turn, thread = self.current(), threading.get_ident()
        if turn:
            return [one for one in self.open.values() if one.number < turn.claim.number]
        return [one for one in self.open.values() if one.order is not order and one.adder == thread]

    def await_earlier(self, order: Order | None, collective: bool) -> None:
        """Before a call in `order`, which callbacks with no turn there may yet make calls in.

        A collective follows the callbacks of collectives. Where either is a transfer, the
        callback's future may be waiting for this very call, so that goes first after a while.
        """
        if not self.open or self.within(order):
            return

        def followed() -> bool:
            return not any(collective and one.order.of_collectives for one in self._earlier(order))

        def clear() -> bool:
            return all(one.lost or one.code in self._harmless for one in self._earlier(order))

        with self._changed:
            self._changed.wait_for(followed)
            within(GRACE_SECONDS, lambda left: self._changed.wait_for(clear, left))

    def admit(self, order: Order | None, lanes: Collection[Hashable]) -> None:
        """Notes whom a call in `lanes` passes, and refuses it if a later one has passed it."""
        if not self.open or self.within(order):
            return
        with self._changed:
            if (turn := self.current()) and not turn.claim.lost.isdisjoint(lanes):
                turn.claim.refused = True
                self._harmless.discard(turn.claim.code)
                raise InvalidError(
                    "a callback's call has been passed by one that was made after the callback was "
                    "added, so peers would take each for the other; wait for the callback before "
                    "the later call"
                )
            for claim in self._earlier(order):
                claim.lost.update(lanes)


turns = Turns()


class Order:
    """Runs calls in the order in which they were made, or their callbacks added."""

    def __init__(self, of_collectives: bool) -> None:
        self.of_collectives = of_collectives
        self.calls, self.callbacks = Series(), Series()

    def put(self, call: Task) -> None:
        self._place().calls.put(call)

    def adopt(self, future: Any) -> Any:
        """Gives the callbacks of `future` their turns here."""
        _orders[future] = self
        return future

    def _place(self) -> Turn | Order:
        return turns.within(self) or self

    def call_back(self, future: Any, callback: Task, given: object) -> None:
        """`callback` runs the program's, which is `given`."""
        place, outer = self._place(), turns.current()
        if future.done() and not place.callbacks.busy() and (outer or not turns.open):
            callback()
            return
        code = getattr(getattr(given, "func", given), "__code__", type(given))
        turn = Turn(self, outer.claim if outer else turns.begin(self, code), outer)

        def serve() -> None:
            for call in iter(turn.calls.get, None):
                call()

        def run() -> None:
            with contextlib.suppress(Exception):
                future.wait()
            turns.thread.turn = turn
            try:
                callback()
            finally:
                turns.thread.turn = None
                turn.hold(-1)

        place.callbacks.put(run)
        place.calls.put(serve)


_orders: weakref.WeakKeyDictionary[Any, Order] = weakref.WeakKeyDictionary()
plain_then, plain_add = Future.then, Future.add_done_callback
plain_collect = torch._C._collect_all


class Failed(torch.futures.Future[Any]):
    """Stands in for a future that has failed, and notes whether it was asked."""

    asked = False

    def value(self) -> Any:
        self.asked = True
        return super().value()

    def wait(self) -> Any:
        return self.value()


def run_on(future: Any, callback: Callable[[Any], object]) -> object:
    """A callback that does not ask for the error has taken the call's tensors for good ones."""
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


@functools.wraps(plain_then)
def then(self: Any, callback: Callable[[Any], object]) -> Any:
    if (order := _orders.get(self)) is None:
        return plain_then(self, callback)
    start = Future([])
    result = order.adopt(plain_then(start, lambda _: run_on(self, callback)))
    order.call_back(self, lambda: start.set_result(None), callback)
    return result


@functools.wraps(plain_add)
def add_done_callback(self: Any, callback: Callable[[Any], object]) -> None:
    def logged() -> None:
        try:
            run_on(self, callback)
        except BaseException:
            logging.getLogger("warpwire").exception("a future or its callback failed")

    if order := _orders.get(self):
        order.call_back(self, logged, callback)
    else:
        plain_add(self, callback)


@functools.wraps(plain_collect)
def collect_all(futures: list[Any]) -> Any:
    result = plain_collect(futures)
    orders = [order for future in futures if future is not None and (order := _orders.get(future))]
    # A lane of transfers holds up no collective, and so is taken if there is one.
    return min(orders, key=lambda order: order.of_collectives).adopt(result) if orders else result


Future.then, Future.add_done_callback = then, add_done_callback
torch._C._collect_all = collect_all
