"""Putting a process group's calls into their call queues."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import TypeAlias

import torch

from .._collectives import Collectives
from .._errors import Error, InvalidError, describe
from ._batches import Transfer
from ._board import ON_CPU, ON_GPU, looks
from ._callbacks import slots
from ._connection import ALL, BATCHES, Connection, Guard
from ._cuda import CudaCallQueue
from ._mailbox import checked_tag
from ._monitor import await_arrivals, follow
from ._operations import Plan
from ._work import CpuCallQueue, CpuWork, Work

#: Whether it sends, and the peer.
Direction: TypeAlias = tuple[bool, int]


class Engine(Connection):
    """Runs one process group's calls."""

    #: How many collectives the program has made, and how many monitored barriers.
    collectives = _monitored = 0

    def submit(self, plan: Plan, options: object) -> Work:
        """Queues a collective, which torch has called with `options`."""
        used = plan.results or plan.inputs
        if used and used[0].is_cuda:
            self.collectives += 1
            return self._on_gpu(ALL, (), plan, getattr(options, "asyncOp", True))
        return self._cpu_collective(plan.run, plan.results)

    def _cpu_collective(
        self, task: Callable[[Collectives], None], results: Sequence[torch.Tensor]
    ) -> CpuWork:
        def counted(coll: Collectives) -> None:
            self._board.words[ON_CPU] += 1
            too_late = coll._comm.failed_ranks()
            task(coll)
            # A peer that gave up on this call has left its data, and so no wait has noticed.
            if too_late:
                coll._comm.check()

        self.collectives += 1
        return self._on_cpu(ALL, (), counted, results)

    def transfer(self, transfers: list[Transfer]) -> Work:
        """Queues transfers on the GPU, which run together, or one on the CPU."""
        directions = [(sends, peer) for sends, _, peer, _ in transfers]
        plan = Plan(lambda coll: coll._transfer(transfers), [one[1] for one in transfers])
        self.check_devices(plan.results)
        for _, peer in directions:
            if not 0 <= peer < (size := self._cpu.comm.size):
                raise InvalidError(f"the peer is {peer}, and the group has {size} ranks")
        sends, tensor, peer, tag = transfers[0]
        if tensor.is_cuda:
            return self._on_gpu(BATCHES if len(transfers) > 1 else directions[0], directions, plan)
        if not sends:
            return self.receive(tensor, peer, tag)
        tag = checked_tag(tag)
        return self._on_cpu(
            directions[0],
            directions,
            lambda coll: self._mailbox.send(coll, tensor, peer, tag),
            [tensor],
        )

    def receive(self, tensor: torch.Tensor, source: int | None, tag: int) -> Work:
        """Queues a receive on the CPU. Without a `source`, it takes any."""
        tag = checked_tag(tag)

        def task(coll: Collectives) -> int:
            sender = self._mailbox.receive(coll, tensor, source, tag, self._timeout)
            if source is None:
                coll._comm._raw.count([(False, sender)])
            return sender

        counted = None if source is None else [(False, source)]
        return self._on_cpu((False, source, tag), counted, task, [tensor])

    def refuse(self, error: BaseException) -> None:
        """Takes the place of a collective that has raised `error` before it was queued.

        The group ends with that error unless every rank refuses the call. No later collective runs
        until that is known, since a peer would take it for this one.
        """
        cause = error if isinstance(error, Exception) else Error(describe(error))

        def give_up() -> None:
            self._reported |= not self._failure
            self.fail(cause)

        def task(coll: Collectives) -> None:
            self._refusals.asking = True
            try:
                with contextlib.suppress(Error):
                    if self._refusals.are_alike(coll, self._timeout):
                        return
                give_up()
            finally:
                self._refusals.asking = False

        if self._failure or self._closed:
            return
        if not self._counts_all:
            # Nothing can hold back the replay of a graph.
            give_up()
            return
        # The callbacks that have been added may make calls on the GPU, which come first.
        slots.await_earlier(None, True)
        with contextlib.suppress(Error):
            self._refusals.last = self._on_cpu(ALL, (), task, ())

    def _on_cpu(
        self,
        key: Hashable,
        counted: Sequence[Direction] | None,
        task: Callable[[Collectives], int | None],
        results: Sequence[torch.Tensor],
    ) -> CpuWork:
        """Queues `task`. The ledger gets the transfers in `counted`, or if empty a collective."""
        state = self._cpu

        def guarded() -> int | None:
            # In this mode, tensors of every kind can be written in place.
            with Guard(self, reports=False), torch.inference_mode():
                streams = state.comm._streams
                try:
                    return task(state.collectives)
                finally:
                    streams.forget_own()

        own = self._cpu_queues.get(key)
        slots.await_earlier(own, key == ALL)
        with self._lock, self.guard():
            self._check_open()
            slots.admit(own, [(state, key)])
            if counted is not None:
                state.comm._raw.count(counted)
            if (queue := self._cpu_queues.get(key)) is None:
                queue = CpuCallQueue(key == ALL, self._note_report, self._note_unnoticed)
                self._cpu_queues[key] = queue
            return queue.submit(guarded, results)

    def _on_gpu(
        self, key: Hashable, directions: Sequence[Direction], plan: Plan, overlaps: bool = True
    ) -> Work:
        """Enqueues `plan`, which is a collective, or else the transfers in `directions`."""
        if slots.open:
            slots.await_earlier(None, not directions)
        with self.guard():
            if self._refusals.last is not None and not directions:
                self._refusals.last.wait()
                self._refusals.last = None
            with self._lock:
                self._check_open()
                if not directions:
                    self._board.words[ON_GPU] += 1
                state = self._cuda or self.connect((plan.results or plan.inputs)[0].device)
                if slots.open:
                    slots.admit(None, [(state, one) for one in directions] or [(state, ALL)])
                if torch.cuda.is_current_stream_capturing():
                    self._counts_all = False
                else:
                    self._cpu.comm._raw.count(directions)
                if (queue := self._cuda_queues.get(key)) is None:
                    queue = self._cuda_queues[key] = CudaCallQueue(state.collectives, self.check)
                try:
                    self._launcher = threading.get_ident()
                    return queue.submit(plan, overlaps)
                finally:
                    self._launcher = None

    def monitored_barrier(self, timeout: timedelta | None, name_all: bool) -> None:
        """Blocks until all ranks have called it. Rank 0 names those that miss `timeout`."""
        comm, board = self._cpu.comm, self._board

        def barrier() -> None:
            self._cpu_collective(Collectives.barrier, ()).wait()

        with self.guard():
            self._check_open()
            self._monitored += 1
            if comm.rank:
                follow(comm, board, self._monitored, barrier)
                return
            patience = self.timeout if timeout is None else timeout
            await_arrivals(comm, board, self._monitored, patience, name_all)
            barrier()

    def barrier(self) -> Work:
        """Queues a barrier on the CPU.

        If the group has used a GPU, it first waits for the current stream and earlier collectives.
        """
        ends = []
        if cuda := self._cuda:
            with self._lock:
                queue = self._cuda_queues.get(ALL)
                usable = self._launcher is None and not self._closed
                streams = [queue.catch_up()] if queue and usable else []
            streams.append(torch.cuda.current_stream(cuda.device))
            points = (cuda.comm._streams.given(cuda.comm, one).point() for one in streams)
            ends = [point for point in points if point]

        def task(collectives: Collectives) -> None:
            for _ in looks(math.inf):
                reached = all(end.is_reached() for end in ends)
                self.check()
                if reached:
                    break
            collectives.barrier()

        def release() -> None:
            """Releases the streams that a failed kernel blocks, just before the error is raised."""
            for end in ends:
                with contextlib.suppress(Error):
                    end.wait(None)

        try:
            work = self._cpu_collective(task, ())
        except Error:
            release()
            raise
        work.before_raising = release
        return work
