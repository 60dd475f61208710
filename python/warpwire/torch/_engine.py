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
from ._callbacks import slots
from ._work import CpuCallQueue, CudaCallQueue, Work
from ._workers import workers

#: The keys of the call queues for collectives and for batches. Single transfers have a queue for
#: each `Direction`.
ALL, BATCHES = "all", "batches"

#: An abort waits this long for the group to be freed, which the work of another can hold up.
ABORT_SECONDS = 2.0
MAX_POLL_SECONDS = 0.05

#: Whether it sends, and the peer.
Direction: TypeAlias = tuple[bool, int]


class DeviceState:
    """A group's communicator, collectives and call queues on one device."""

    def __init__(self, comm: Communicator) -> None:
        comm._counts_calls = False
        self.comm, self.collectives = comm, comm.collectives()
        self.device = torch.device(comm.device)
        self.queues: dict[Hashable, CpuCallQueue | CudaCallQueue] = {}


class Engine:
    """Runs one process group's calls.

    Any failure ends it on all ranks, since they could no longer agree on the next call.
    """

    def __init__(self, store: Any, rank: int, size: int, options: Options) -> None:
        self._options = options
        leave_at_exit(workers)
        self._cpu = DeviceState(
            Communicator.from_store(store, rank, size, **options | {"device": "cpu"})
        )
        self._cuda: DeviceState | None = None
        self._lock = threading.RLock()
        self._failure: Exception | None = None
        #: Whether the program has been given that error.
        self._reported = False
        #: Whether the program may have taken a failed call's results for valid, as on the GPU.
        self._results_invalid = False
        #: Whether the ledger is complete. It is not after a capture, since replays go uncounted.
        self._counts_all = True
        self._closed = False
        leave_at_exit(self)
        _fork.disown_in_children(self)

    def state_for(self, device: torch.device) -> DeviceState:
        """Returns the group's state on `device`. The first call for a GPU is collective."""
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
            self._cuda = DeviceState(comm)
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
        """Queues `task`, which is a collective, or else the transfers in `directions`."""
        used = [*results, *inputs]

        def guarded() -> None:
            # In this mode, tensors of every kind can be written in place.
            with Guard(self, reports=False), torch.inference_mode():
                streams = state.comm._streams
                try:
                    task(state.collectives)
                finally:
                    streams.forget_own()

        key = BATCHES if len(directions) > 1 else directions[0] if directions else ALL
        on_gpu = bool(used) and used[0].is_cuda
        own = None if on_gpu else self._cpu.queues.get(key)
        sequencer = own.sequencer if isinstance(own, CpuCallQueue) else None
        slots.await_earlier(sequencer, key == ALL)
        with self._lock, self.guard():
            if self._failure:
                raise self._failure
            if self._closed:
                raise InvalidError("the process group has been destroyed")
            state = self.state_for(used[0].device) if used else self._cpu
            slots.admit(sequencer, [(state, one) for one in directions] or [state])
            self._count(directions, state)
            if key not in state.queues:
                state.queues[key] = (
                    CudaCallQueue(state.comm, self.check)
                    if on_gpu
                    else CpuCallQueue(key == ALL, self._note_report, self._note_unnoticed)
                )
            return state.queues[key].submit(guarded, results, used)

    def barrier(self) -> Work:
        """Queues a barrier on the CPU.

        If the group has used a GPU, it first waits for the current stream and earlier collectives.
        """
        ends = []
        if cuda := self._cuda:
            queue = cuda.queues.get(ALL)
            streams = [queue.stream] if isinstance(queue, CudaCallQueue) else []
            streams.append(torch.cuda.current_stream(cuda.device))
            points = (cuda.comm._streams.given(cuda.comm, one).point() for one in streams)
            ends = [point for point in points if point]

        def task(collectives: Collectives) -> None:
            began = time.monotonic()
            while not all(end.is_reached() for end in ends):
                self.check()
                time.sleep(min((time.monotonic() - began) / 16, MAX_POLL_SECONDS))
            self.check()
            collectives.barrier()

        def release() -> None:
            """Releases the streams that a failed kernel blocks, just before the error is raised."""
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

    def _count(self, directions: Sequence[Direction], state: DeviceState) -> None:
        comm = self._cpu.comm
        for _, peer in directions:
            if not 0 <= peer < comm.size:
                raise InvalidError(f"the peer is {peer}, and the group has {comm.size} ranks")
        if state is self._cuda and torch.cuda.is_current_stream_capturing():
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
        for state in filter(None, (self._cpu, self._cuda)):
            state.comm.abort(describe(error))

    def _note_report(self) -> None:
        self._reported |= not self._closed

    def _note_unnoticed(self) -> None:
        self._results_invalid = True

    def abort(self) -> None:
        """Ends the calls in flight, and frees what `destroy` does."""
        self._reported = True
        self.fail(AbortedError("the process group was aborted"))
        self._close_in_background().wait(ABORT_SECONDS)

    def destroy(self) -> None:
        """Lets the calls in flight end, and raises a fault whose results may have been used."""
        if slots.current():
            # The calls in flight include the rest of this callback.
            self._close_in_background()
        elif unreported := self._close():
            if self._results_invalid:
                raise unreported
            logging.getLogger("warpwire").warning(
                "warpwire: a call that nobody waited for failed: %s", describe(unreported)
            )

    def _leave(self, failure: str | None) -> None:
        """At the interpreter's exit, also raises the error of a call that nobody waited for."""
        if failure is not None:
            self._reported = True
            self.fail(AbortedError(failure))
        if unreported := self._close():
            raise unreported

    def _close_in_background(self) -> threading.Event:
        done = threading.Event()

        def close() -> None:
            with contextlib.suppress(Exception):
                self._close()
            done.set()

        workers.run(close)
        return done

    def _close(self) -> Exception | None:
        """Closes the group, and returns its failure unless the program has been given that."""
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
        """Waits for the calls in flight.

        A peer may be waiting for a call that this rank never made, while this one waits for the
        peer. So the peers get this rank's ledger of calls, and fail it if they need more.
        """
        queues = [
            queue for state in (self._cpu, self._cuda) if state for queue in state.queues.values()
        ]
        comm, began, asked = self._cpu.comm, time.monotonic(), False
        while busy := [queue for queue in queues if queue.busy()]:
            if any(isinstance(queue, CudaCallQueue) for queue in busy) and self._gpu_has_failed():
                # Failed kernels block their streams until `Communicator.close` waits for them.
                queues, self._results_invalid = (
                    [queue for queue in busy if isinstance(queue, CpuCallQueue)],
                    True,
                )
            waited = time.monotonic() - began
            if waited > LEDGER_SECONDS and self._counts_all and not asked:
                comm._raw.close_ledger()
                asked = True
            if asked and not self._failure and comm.rank in comm.failed_ranks():
                try:
                    comm.check()
                except Error as error:
                    self.fail(error)
            time.sleep(min(0.0002 + waited / 8, MAX_POLL_SECONDS))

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
    """Aborts the group if its block raises, and replaces an `AbortedError` with its cause.

    `reports` says whether the exception goes on to the program.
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
