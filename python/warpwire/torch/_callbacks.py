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
from collections.abc import Callable
from typing import Any

import torch

from ._workers import Series, Task

Future: Any = torch._C.Future


class Turn:
    """The calls of one callback, and the callbacks that it adds."""

    def __init__(self, order: Order, number: int) -> None:
        #: It has the number of the turn that it lies in, if any.
        self.order, self.number = order, number
        self.calls: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self.callbacks = Series()


class Turns:
    """The process's turns that are not over, in all lanes and groups."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._numbers, self._changed = itertools.count(), threading.Condition()
        #: Each has its lane, and the thread that added its callback.
        self.open: dict[int, tuple[Order, int]] = {}
        self.thread = threading.local()

    def current(self) -> Turn | None:
        """That of the callback which this thread is in."""
        return getattr(self.thread, "turn", None)

    def begin(self, order: Order) -> int:
        with self._changed:
            self.open[number := next(self._numbers)] = order, threading.get_ident()
            return number

    def end(self, number: int) -> None:
        with self._changed:
            del self.open[number]
            self._changed.notify_all()

    def await_earlier(self, order: Order | None) -> None:
        """Before a collective in `order`, which callbacks with no turn there may yet make calls in.

        Such a callback follows all earlier ones. The program follows those that this thread has
        added to other lanes' collectives; not to transfers, which may be waiting for its next call.
        """
        turn, thread = self.current(), threading.get_ident()

        def is_earlier(number: int, lane: Order, adder: int) -> bool:
            if turn:
                return number < turn.number
            return lane.of_collectives and lane is not order and adder == thread

        if self.open and not (turn and turn.order is order):
            with self._changed:
                self._changed.wait_for(
                    lambda: not any(is_earlier(number, *rest) for number, rest in self.open.items())
                )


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
        turn = turns.current()
        return turn if turn and turn.order is self else self

    def call_back(self, future: Any, callback: Task) -> None:
        place, outer = self._place(), turns.current()
        if future.done() and not place.callbacks.busy() and (outer or not turns.open):
            callback()
            return
        turn = Turn(self, outer.number if outer else turns.begin(self))

        def serve() -> None:
            for call in iter(turn.calls.get, None):
                call()
            if not outer:
                turns.end(turn.number)

        def run() -> None:
            with contextlib.suppress(Exception):
                future.wait()
            turns.thread.turn = turn
            try:
                callback()
            finally:
                turns.thread.turn = None
                turn.calls.put(None)

        place.callbacks.put(run)
        place.calls.put(serve)


_orders: weakref.WeakKeyDictionary[Any, Order] = weakref.WeakKeyDictionary()
plain_then, plain_add = Future.then, Future.add_done_callback
plain_collect = torch._C._collect_all


@functools.wraps(plain_then)
def then(self: Any, callback: Callable[[Any], object]) -> Any:
    if (order := _orders.get(self)) is None:
        return plain_then(self, callback)
    start = Future([])
    result = order.adopt(plain_then(start, lambda _: callback(self)))
    order.call_back(self, lambda: start.set_result(None))
    return result


@functools.wraps(plain_add)
def add_done_callback(self: Any, callback: Callable[[Any], object]) -> None:
    def logged() -> None:
        try:
            callback(self)
        except BaseException:
            logging.getLogger("warpwire").exception("the callback of a future failed")

    if order := _orders.get(self):
        order.call_back(self, logged)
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
