"""What runs a process group's calls: a communicator for the CPU, and one for a GPU."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .._collectives import Collectives
from .._communicator import Communicator
from .._errors import AbortedError, Error, InvalidError, describe
from .._exit import leave_at_exit
from .._settings import Options
from .._store import address_towards_master
from ._ledger import Ledger
from ._work import CpuLane, CudaLane, Work

#: The lane of collectives. Each direction between two ranks has its own.
ALL = "all"


class Side:
    def __init__(self, comm: Communicator) -> None:
        self.comm, self.collectives = comm, comm.collectives()
        self.device = torch.device(comm.device)
        self.lanes: dict[Hashable, CpuLane | CudaLane] = {}


class Engine:
    """Any failure ends it on all ranks, since they could no longer agree on the next call."""

    def __init__(self, store: Any, rank: int, size: int, options: Options) -> None:
        self._options = options
        self._cpu = Side(Communicator.from_store(store, rank, size, **options | {"device": "cpu"}))
        self._cuda: Side | None = None
        self._lock = threading.RLock()
        self._failure: Exception | None = None
        self._closed = False
        self._ledger = Ledger(self._cpu.comm, self.fail)
        leave_at_exit(self)

    def side(self, device: torch.device) -> Side:
        """The first call for a GPU is collective."""
        if device.type == "cpu":
            return self._cpu
        if device.type != "cuda":
            raise InvalidError(f"the tensor is on {device}; warpwire serves cpu and cuda")
        if self._cuda is None:
            cpu = self._cpu.comm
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
        *,
        send: int | None = None,
        recv: int | None = None,
    ) -> Work:
        """Runs a collective, or else a transfer with the peer `send` or `recv`."""
        used = [*results, *inputs]

        def guarded() -> None:
            # In this mode, tensors of every kind can be written in place.
            with self.guard(), torch.inference_mode():
                task(side.collectives)

        with self._lock, self.guard():
            if self._failure:
                raise self._failure
            if self._closed:
                raise InvalidError("the process group has been destroyed")
            side = self.side(used[0].device) if used else self._cpu
            key = self._count(send, recv)
            if key not in side.lanes:
                on_gpu = side is self._cuda
                side.lanes[key] = CudaLane(side.device, self.check) if on_gpu else CpuLane()
            return side.lanes[key].submit(guarded, results, used)

    def barrier(self) -> Work:
        """Also waits for the current CUDA stream and earlier collectives, if it has used a GPU."""
        events = []
        if cuda := self._cuda:
            lane = cuda.lanes.get(ALL)
            streams = [lane.stream] if isinstance(lane, CudaLane) else []
            streams.append(torch.cuda.current_stream(cuda.device))
            events = [stream.record_event() for stream in streams]

        def task(collectives: Collectives) -> None:
            for event in events:
                event.synchronize()
            self.check()
            collectives.barrier()

        return self.submit(task, [])

    def _count(self, send: int | None, recv: int | None) -> Hashable:
        peer, ledger = recv if send is None else send, self._ledger
        if peer is None:
            ledger.collectives += 1
            return ALL
        if not 0 <= peer < len(ledger.sends):
            raise InvalidError(f"the peer is {peer}, and the group has {len(ledger.sends)} ranks")
        (ledger.receives if send is None else ledger.sends)[peer] += 1
        return send, recv

    def check(self) -> None:
        """Raises the fault of a kernel on the GPU, if any so far."""
        if self._cuda and not self._closed:
            with self.guard():
                self._cuda.collectives.check()

    def guard(self) -> Guard:
        return Guard(self)

    def fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        for side in filter(None, (self._cpu, self._cuda)):
            side.comm.abort(describe(error))

    def _leave(self, failure: str | None) -> None:
        """Lets the calls in flight end, and raises a fault of the GPU's that no call has raised."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        sides = [side for side in (self._cuda, self._cpu) if side]
        if failure is not None:
            self.fail(AbortedError(failure))
        try:
            with self.guard():
                self._ledger.publish()
                for side in sides:
                    for lane in side.lanes.values():
                        lane.drain()
                if self._cuda:
                    self._cuda.comm.close()
        finally:
            self._ledger.stop()
            self._cpu.comm.close()


class Guard:
    """Tells the peers of an exception, and replaces the echo of an abort with its cause."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            return
        cause = self._engine._failure
        self._engine.fail(error if isinstance(error, Exception) else Error(describe(error)))
        if cause and cause is not error and isinstance(error, AbortedError):
            raise cause from None
