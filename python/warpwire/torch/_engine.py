"""What runs a process group's calls: a communicator for the CPU, and one for a GPU."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import torch

from .._collectives import Collectives
from .._communicator import Communicator
from .._errors import AbortedError, Error, InvalidError, describe
from .._exit import leave_at_exit
from .._settings import Options
from .._store import address_towards_master
from ._ledger import Ledger
from ._work import CpuLane, CudaLane, Work

#: The lanes of collectives, and of batches. Each direction between two ranks has its own.
ALL, BATCHES = "all", "batches"

#: Whether it sends, and the peer.
Direction: TypeAlias = tuple[bool, int]


class Side:
    def __init__(self, comm: Communicator) -> None:
        self.comm, self.collectives = comm, comm.collectives()
        self.device = torch.device(comm.device)
        self.lanes: dict[Hashable, CpuLane | CudaLane] = {}
        #: On a GPU, the lane of each direction's last transfer.
        self.latest: dict[Direction, CudaLane] = {}

    def follow(self, lane: CudaLane, directions: Sequence[Direction]) -> None:
        """Keeps each direction's order as it passes between its own lane and that of batches."""
        for other in {self.latest.get(direction, lane) for direction in directions} - {lane}:
            lane.stream.wait_stream(other.stream)
        self.latest.update(dict.fromkeys(directions, lane))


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
        directions: Sequence[Direction] = (),
    ) -> Work:
        """Runs a collective, or else the transfers in `directions`."""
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
            self._count(directions)
            key = BATCHES if len(directions) > 1 else directions[0] if directions else ALL
            if key not in side.lanes:
                on_gpu = side is self._cuda
                side.lanes[key] = CudaLane(side.comm, self.check) if on_gpu else CpuLane()
            if isinstance(lane := side.lanes[key], CudaLane):
                side.follow(lane, directions)
            return lane.submit(guarded, results, used)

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

    def _count(self, directions: Sequence[Direction]) -> None:
        ledger, ranks = self._ledger, self._cpu.comm.size
        ledger.collectives += not directions
        for sends, peer in directions:
            if not 0 <= peer < ranks:
                raise InvalidError(f"the peer is {peer}, and the group has {ranks} ranks")
            (ledger.sends if sends else ledger.receives)[peer] += 1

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
