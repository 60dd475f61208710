"""What runs a process group's calls: a communicator for the CPU, and one for a GPU."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import torch

from .. import _fork
from .._collectives import Collectives
from .._communicator import Communicator
from .._errors import AbortedError, Error, InvalidError, describe
from .._exit import leave_at_exit
from .._ledger import LEDGER_SECONDS
from .._settings import Options
from .._store import address_towards_master
from .._watch import watching
from ._callbacks import turns
from ._work import CpuLane, CudaLane, Work
from ._workers import workers

#: The lanes of collectives, and of batches. Each direction between two ranks has its own.
ALL, BATCHES = "all", "batches"

#: An abort waits this long for the group to be freed, which the work of another can hold up.
ABORT_SECONDS = 2.0
LONGEST_NAP = 0.05

#: Whether it sends, and the peer.
Direction: TypeAlias = tuple[bool, int]


class Side:
    def __init__(self, comm: Communicator) -> None:
        comm._counts = False
        self.comm, self.collectives = comm, comm.collectives()
        self.device = torch.device(comm.device)
        self.lanes: dict[Hashable, CpuLane | CudaLane] = {}


class Engine:
    """Any failure ends it on all ranks, since they could no longer agree on the next call."""

    def __init__(self, store: Any, rank: int, size: int, options: Options) -> None:
        self._options = options
        leave_at_exit(workers)
        self._cpu = Side(Communicator.from_store(store, rank, size, **options | {"device": "cpu"}))
        self._cuda: Side | None = None
        self._lock = threading.RLock()
        self._failure: Exception | None = None
        #: Whether the program has been given that error.
        self._reported = False
        #: Whether it struck calls whose results the program takes for good ones, as on the GPU.
        self._spoilt = False
        #: Not once a call has been captured, since its replays are unseen.
        self._counts_all = True
        self._closed = False
        leave_at_exit(self)
        _fork.disown_in_children(self)

    def side(self, device: torch.device) -> Side:
        """The first call for a GPU is collective."""
        if device.type == "cpu":
            return self._cpu
        if device.type != "cuda":
            raise InvalidError(f"the tensor is on {device}; warpwire serves cpu and cuda")
        if self._cuda is None:
            cpu = self._cpu.comm
            with watching(functools.partial(self.check_present, range(cpu.size))):
                comm = Communicator.connect(
                    lambda part, _: cpu.all_gather(part),
                    cpu.rank,
                    cpu.size,
                    address=address_towards_master(),
                    **self._options | {"device": device},
                )
            self._cuda = Side(comm)
            leave_at_exit(self)
        if device != self._cuda.device:
            raise InvalidError(f"the tensor is on {device}, and the group uses {self._cuda.device}")
        return self._cuda

    def submit(
        self,
        task: Callable[[Collectives], None],
        results: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor] = (),
        directions: Sequence[Direction] = (),
    ) -> Work:
        """Runs a collective, or else the transfers in `directions`."""
        used = [*results, *inputs]

        def guarded() -> None:
            # In this mode, tensors of every kind can be written in place.
            with Guard(self, reports=False), torch.inference_mode():
                streams = side.comm._streams
                try:
                    task(side.collectives)
                finally:
                    streams.forget_own()

        key = BATCHES if len(directions) > 1 else directions[0] if directions else ALL
        on_gpu = bool(used) and used[0].is_cuda
        own = None if on_gpu else self._cpu.lanes.get(key)
        order = own.order if isinstance(own, CpuLane) else None
        turns.await_earlier(order, key == ALL)
        with self._lock, self.guard():
            if self._failure:
                raise self._failure
            if self._closed:
                raise InvalidError("the process group has been destroyed")
            side = self.side(used[0].device) if used else self._cpu
            turns.admit(order, [(side, one) for one in directions] or [side])
            self._count(directions, side)
            if key not in side.lanes:
                side.lanes[key] = (
                    CudaLane(side.comm, self.check)
                    if on_gpu
                    else CpuLane(key == ALL, self._note_report, self._note_mistake)
                )
            return side.lanes[key].submit(guarded, results, used)

    def barrier(self) -> Work:
        """Also waits for the current CUDA stream and earlier collectives, if it has used a GPU."""
        ends = []
        if cuda := self._cuda:
            lane = cuda.lanes.get(ALL)
            streams = [lane.stream] if isinstance(lane, CudaLane) else []
            streams.append(torch.cuda.current_stream(cuda.device))
            points = (cuda.comm._streams.given(cuda.comm, one).point() for one in streams)
            ends = [point for point in points if point]

        def task(collectives: Collectives) -> None:
            began = time.monotonic()
            while not all(end.is_reached() for end in ends):
                self.check()
                time.sleep(min((time.monotonic() - began) / 16, LONGEST_NAP))
            self.check()
            collectives.barrier()

        def release() -> None:
            """A failed kernel holds its stream until the program is about to get the error."""
            for end in ends:
                with contextlib.suppress(Error):
                    end.wait(None)

        try:
            work = self.submit(task, [])
        except Error:
            release()
            raise
        work.before_raising = release
        return work

    def _count(self, directions: Sequence[Direction], side: Side) -> None:
        comm = self._cpu.comm
        for _, peer in directions:
            if not 0 <= peer < comm.size:
                raise InvalidError(f"the peer is {peer}, and the group has {comm.size} ranks")
        if side is self._cuda and torch.cuda.is_current_stream_capturing():
            self._counts_all = False
        else:
            comm._raw.count(directions)

    def check_present(self, ranks: Sequence[int]) -> None:
        """Raises if one of `ranks` has died or left. The group itself may have failed."""
        if held := self._cpu.comm._held:
            held[0].check_present(ranks)

    def check(self) -> None:
        """Raises the fault of a kernel on the GPU, if any so far."""
        if self._cuda and not self._closed:
            with self.guard():
                self._cuda.collectives.check()

    def guard(self) -> Guard:
        return Guard(self, reports=True)

    def fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        for side in filter(None, (self._cpu, self._cuda)):
            side.comm.abort(describe(error))

    def _note_report(self) -> None:
        self._reported |= not self._closed

    def _note_mistake(self) -> None:
        self._spoilt = True

    def abort(self) -> None:
        """Ends the calls in flight, and frees what `destroy` does."""
        self._reported = True
        self.fail(AbortedError("the process group was aborted"))
        self._close_elsewhere().wait(ABORT_SECONDS)

    def destroy(self) -> None:
        """Lets the calls in flight end, and raises a fault whose results may have been used."""
        if turns.current():
            # The calls in flight include the rest of this callback.
            self._close_elsewhere()
        elif lost := self._close():
            if self._spoilt:
                raise lost
            logging.getLogger("warpwire").warning(
                "warpwire: a call that nobody waited for failed: %s", describe(lost)
            )

    def _leave(self, failure: str | None) -> None:
        """At the interpreter's exit, also raises the error of a call that nobody waited for."""
        if failure is not None:
            self._reported = True
            self.fail(AbortedError(failure))
        if lost := self._close():
            raise lost

    def _close_elsewhere(self) -> threading.Event:
        done = threading.Event()

        def close() -> None:
            with contextlib.suppress(Exception):
                self._close()
            done.set()

        workers.run(close)
        return done

    def _close(self) -> Exception | None:
        """Returns the group's failure, unless the program has been given it."""
        with self._lock:
            if self._closed:
                return None
            self._closed = True
        try:
            with self.guard():
                self._drain()
                if self._cuda:
                    self._cuda.comm.close()
        finally:
            self._cpu.comm.close()
        return None if self._reported else self._failure

    def _drain(self) -> None:
        """A peer may be waiting for a call that this rank never made, while this one waits for the
        peer. So the peers get this rank's count of calls, and fail it if they need more."""
        lanes = [lane for side in (self._cpu, self._cuda) if side for lane in side.lanes.values()]
        comm, began, asked = self._cpu.comm, time.monotonic(), False
        while busy := [lane for lane in lanes if lane.busy()]:
            if any(isinstance(lane, CudaLane) for lane in busy) and self._gpu_has_failed():
                # Those hold their streams until the communicator waits for them, as it closes.
                lanes, self._spoilt = [lane for lane in busy if isinstance(lane, CpuLane)], True
            waited = time.monotonic() - began
            if waited > LEDGER_SECONDS and self._counts_all and not asked:
                comm._raw.close_ledger()
                asked = True
            if asked and not self._failure and comm.rank in comm.failed_ranks():
                try:
                    comm.check()
                except Error as error:
                    self.fail(error)
            time.sleep(min(0.0002 + waited / 8, LONGEST_NAP))

    def _gpu_has_failed(self) -> bool:
        assert self._cuda
        try:
            self._cuda.collectives.check()
        except Error as error:
            self.fail(error)
            return True
        return False

    def _disown(self) -> None:
        self._lock, self._failure = threading.RLock(), _fork.refusal()
        self._closed = self._reported = True


class Guard:
    """Tells the peers of an exception, and replaces the echo of an abort with its cause.

    It `reports` if the exception goes on to the program.
    """

    def __init__(self, engine: Engine, reports: bool) -> None:
        self._engine, self._reports = engine, reports

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            return
        if self._reports:
            self._engine._note_report()
        cause = self._engine._failure
        self._engine.fail(error if isinstance(error, Exception) else Error(describe(error)))
        if cause and cause is not error and isinstance(error, AbortedError):
            raise cause from None
