"""A process group's communicators, one for the CPU and one for a GPU, from start to end."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Collection, Hashable, Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakValueDictionary

import torch

from .. import _fork
from .._communicator import Communicator
from .._deadlines import Timeout
from .._errors import AbortedError, Error, InvalidError, describe
from .._exit import leave_at_exit
from .._ledger import LEDGER_SECONDS
from .._settings import Options, milliseconds
from .._store import address_towards_master
from .._watch import watching
from ._board import Board
from ._callbacks import slots
from ._cuda import CudaCallQueue
from ._mailbox import Mailbox, WithdrawnError
from ._operations import Place
from ._refusals import Refusals
from ._tuning import cpu_defaults
from ._work import CpuCallQueue
from ._workers import workers

#: An abort waits this long for the group to be freed, which the work of another can hold up.
ABORT_SECONDS = 2.0
#: `destroy` waits this long for the peers to refuse a call that this rank has refused.
REFUSAL_SECONDS = 2.0
MAX_POLL_SECONDS = 0.05

#: The keys of the call queues for collectives and for batches. Single transfers have a queue for
#: each direction, and receives on the CPU one for each source and tag.
ALL, BATCHES = "all", "batches"


class DeviceState:
    """A group's communicator and collectives on one device."""

    def __init__(self, comm: Communicator, tuning: dict[str, Any]) -> None:
        comm._counts_calls = False
        if comm.device == "cpu":
            tuning = cpu_defaults(comm) | tuning
        else:
            tuning = tuning | {"grows": tuning.get("staging_bytes") is None}
        self.comm, self.collectives = comm, comm._collectives(**tuning)
        self.device = torch.device(comm.device)


class Connection:
    """What a group's calls run on: it connects, fails and closes.

    Any failure ends it on all ranks, since they could no longer agree on the next call.
    """

    def __init__(
        self,
        store: Any,
        me: Place,
        devices: Collection[str],
        options: Options,
        tuning: dict[str, Any],
    ) -> None:
        """Connects. `options` are for the communicators, and `tuning` for their collectives."""
        self._devices, self._options, self._tuning = devices, options, tuning
        leave_at_exit(workers)
        comm = Communicator.from_store(store, *me, **options | {"device": "cpu"})
        self._cpu, self._timeout = DeviceState(comm, tuning), comm.timeout
        self._board = Board(comm)
        self._mailbox, self._refusals = Mailbox(self._board), Refusals(self._board)
        self._cuda: DeviceState | None = None
        #: The devices that it has connected, as `Tensor.get_device` numbers them.
        self.connected = {-1} if "cpu" in devices else set()
        #: One lasts as long as it has calls, or futures that can be given callbacks.
        self._cpu_queues: WeakValueDictionary[Hashable, CpuCallQueue] = WeakValueDictionary()
        self._cuda_queues: dict[Hashable, CudaCallQueue] = {}
        self._lock = threading.RLock()
        #: The thread that is in a launch, which may run signal handlers while it waits for peers.
        self._launcher: int | None = None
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

    @property
    def timeout(self) -> timedelta:
        return timedelta(seconds=self._timeout)

    def check_devices(self, used: Sequence[torch.Tensor]) -> None:
        """Raises unless all tensors of a call are on one device, which the group serves."""
        if not used:
            return
        device = used[0].device
        for tensor in used:
            if tensor is not used[0] and tensor.device != device:
                raise InvalidError(f"the call has tensors on {device} and on {tensor.device}")
        if not (self._cuda and device == self._cuda.device):
            self._check_device(device)

    def _check_device(self, device: torch.device) -> None:
        if device.type not in self._devices or device.type not in ("cpu", "cuda"):
            served = " and ".join(sorted(self._devices))
            raise InvalidError(f"the tensor is on {device}; in this group warpwire serves {served}")
        if self._cuda and device.type == "cuda" and device != self._cuda.device:
            raise InvalidError(f"the tensor is on {device}, and the group uses {self._cuda.device}")

    def connect(self, device: torch.device) -> DeviceState:
        """Returns the group's state on `device`. The first call for a GPU is collective."""
        self._check_device(device)
        if device.type == "cpu":
            return self._cpu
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
            self._cuda = DeviceState(comm, self._tuning)
            self.connected.add(self._cuda.device.index)
            leave_at_exit(self)
            self._check_device(device)
        return self._cuda

    def set_timeout(self, timeout: timedelta) -> None:
        """Sets the deadline of each wait in later calls."""
        seconds = milliseconds(timeout) / 1000
        with self._lock:
            self._check_open()
            for state in filter(None, (self._cpu, self._cuda)):
                state.collectives.set_timeout(seconds)
            self._timeout = seconds
            self._options["timeout"] = Timeout.set_by("the group's timeout", seconds)

    def _check_open(self) -> None:
        if self._failure:
            raise self._failure
        if self._closed:
            raise InvalidError("the process group has been destroyed")
        if self._launcher == threading.get_ident():
            raise InvalidError("a signal handler cannot use a group whose call it has interrupted")

    def check_present(self, ranks: Sequence[int]) -> None:
        """Raises if one of `ranks` has died or left. The group itself may have failed."""
        if held := self._cpu.comm._held:
            held[0].check_present(ranks)

    def check(self) -> None:
        """Raises the fault of a kernel on the GPU, if any so far."""
        if self._cuda and not self._closed:
            try:
                self._cuda.collectives._raw.check()
            except BaseException:
                with self.guard():
                    raise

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
        if self._launcher == threading.get_ident():
            # This is a signal handler, and the call that it has interrupted cannot end before it.
            self.fail(AbortedError("the process group was destroyed by a signal handler"))
            self._close_in_background()
        elif slots.current():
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
            self._board.close()
            self._cpu.comm.close()
        return None if self._reported else self._failure

    def _drain(self) -> None:
        """Waits for the calls in flight.

        A peer may be waiting for a call that this rank never made, while this one waits for the
        peer. So the peers get this rank's ledger of calls, and fail it if they need more.
        """
        if of_collectives := self._cuda_queues.get(ALL):
            of_collectives.catch_up()
        on_cpu = dict(self._cpu_queues.items())
        queues: list[CpuCallQueue | CudaCallQueue] = [*on_cpu.values(), *self._cuda_queues.values()]
        # Receives from any source are counted only when they are over.
        uncounted = [on_cpu[key] for key in on_cpu if isinstance(key, tuple) and key[1] is None]
        comm, began, asked = self._cpu.comm, time.monotonic(), False
        while busy := [queue for queue in queues if queue.busy()]:
            if any(isinstance(queue, CudaCallQueue) for queue in busy) and self._gpu_has_failed():
                # Failed kernels block their streams until `Communicator.close` waits for them.
                queues, self._results_invalid = (
                    [queue for queue in busy if isinstance(queue, CpuCallQueue)],
                    True,
                )
            waited = time.monotonic() - began
            self._refusals.out_of_time = waited > REFUSAL_SECONDS
            # The ledger would end a peer's call before that has been told why it was refused.
            if waited > LEDGER_SECONDS and not asked and not self._refusals.asking:
                self._mailbox.closing = True
                if self._counts_all and not any(queue.busy() for queue in uncounted):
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

    def __init__(self, connection: Connection, reports: bool) -> None:
        self._connection, self._reports = connection, reports

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None or isinstance(error, WithdrawnError):
            return
        if self._reports:
            self._connection._note_report()
        cause = self._connection._failure
        self._connection.fail(error if isinstance(error, Exception) else Error(describe(error)))
        if cause and cause is not error and isinstance(error, AbortedError):
            raise cause from None
