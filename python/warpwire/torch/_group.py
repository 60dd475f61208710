"""The process group that `torch.distributed` calls."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .._collectives import Collectives
from .._errors import InvalidError
from .._operands import with_memory
from .._settings import Options
from . import _operations as operations
from ._batches import Batches, Transfer
from ._engine import Engine
from ._operations import op_of, unsupported
from ._other_backends import device_of, other_backends
from ._setup import create_engine
from ._work import Work

NAME = "warpwire"

Tensors = Sequence[Tensor]

# The base's methods are overloaded C++ functions, which no Python method can match.
Base: Any = dist.ProcessGroup


def unwrapped(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [unwrapped(item) for item in value]
    return with_memory("the tensor", value) if isinstance(value, Tensor) else value


def call(method: Callable[..., Work]) -> Callable[..., Work]:
    """Wraps a method so that tensors whose device has another backend go to that backend.

    Otherwise an exception ends the group on all ranks, since the peers would wait for the call.
    """

    @functools.wraps(method)
    def guarded(self: "ProcessGroup", *args: object, **kwargs: object) -> Work:
        if self._other_backends and (other := self._other_backends.get(device_of(args) or "")):
            given = [one for one in unwrapped(args) if one is not None]
            work: Work = getattr(other, method.__name__)(*given, **kwargs)
            return work
        with self._engine.guard():
            return method(self, *unwrapped(args), **kwargs)

    return guarded


class ProcessGroup(Base):  # type: ignore[misc]
    """The process group of the backend "warpwire", like `ProcessGroupNCCL`.

    torch calls these methods by name, from Python and from C++. Each call returns its `Work`.

    Raises, from a call or from its `Work`: `InvalidError` for a bad tensor, root or peer, or a
    destroyed group; `NotImplementedError` for a bitwise or premultiplied reduction; `MismatchError`
    if the ranks disagree on a call; `DeadlineError` past the group's timeout; `PeerFailedError` if
    a rank has failed or left; and `AbortedError` after `abort`. Each ends the group on all ranks.
    """

    #: With this, `init_process_group(device_id=...)` calls `eager_connect_single_device`.
    supports_splitting = True
    supports_coalescing = False
    supports_time_estimate = False
    #: The group that was given a `device_id`, and that device. torch does not tell later groups.
    _bound: ClassVar[tuple["ProcessGroup", torch.device] | None] = None

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        options: Options | None,
        members: Sequence[int],
    ) -> None:
        """Connects the group. `members` are its ranks in the default group; empty for that one."""
        super().__init__(rank, size)
        self._store, self._name, self._description = store, "", ""
        self._other_backends = other_backends(NAME, rank, size, timeout)
        world: Any = dist.group.WORLD
        check = world._engine.check_present if isinstance(world, ProcessGroup) else lambda _: None
        self._engine: Engine = create_engine(
            store, rank, size, timeout, options, lambda: check(members)
        )
        self._batches = Batches()
        if ProcessGroup._bound:
            self.eager_connect_single_device(ProcessGroup._bound[1])

    @property
    def _device_types(self) -> list[torch.device]:
        # While torch makes a group that names devices, it hooks its flight recorder to a C++
        # backend, which this group lacks.
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        return [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_available()]

    @call
    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        """Reduces one tensor in place on every rank, for `dist.all_reduce`."""
        return self.allreduce_coalesced([self._only(tensors)], opts)

    @call
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        """Reduces each of `tensors` in place on every rank, for `dist.all_reduce_coalesced`."""
        op = op_of(opts)
        return self._each(
            lambda coll, one, _: operations.all_reduce(coll, one, op), tensors, tensors
        )

    @call
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        """Reduces every rank's tensor into the root's, for `dist.reduce`."""
        tensor, op, root = self._only(tensors), op_of(opts), opts.rootRank
        return self._engine.submit(
            lambda coll: operations.reduce(coll, tensor, tensor, op, root), [tensor]
        )

    @call
    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        """Copies the root's tensor into every other rank's, for `dist.broadcast`."""
        tensor, root = self._only(tensors), 0 if opts is None else opts.rootRank
        typed = operations.with_original_dtype(tensor)
        return self._engine.submit(lambda coll: coll.broadcast(typed, root), [tensor])

    @call
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        """Gathers every rank's tensor into a list on every rank, for `dist.all_gather`."""
        parts, tensor = list(self._only(outputs)), self._only(inputs)
        return self._engine.submit(
            lambda coll: operations.all_gather(coll, parts, tensor), parts, [tensor]
        )

    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.allgather_into_tensor_coalesced([output], [input])

    @call
    def allgather_into_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        """Does a `dist.all_gather_into_tensor` for each pair of an output and an input."""
        return self._each(Collectives.all_gather, outputs, inputs)

    @call
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        """Reduces item `r` of every list into rank `r`'s output, for `dist.reduce_scatter`."""
        output, parts, op = self._only(outputs), list(self._only(inputs)), op_of(opts)
        return self._engine.submit(
            lambda coll: operations.reduce_scatter(coll, output, parts, op), [output], parts
        )

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_tensor_coalesced([output], [input], opts)

    @call
    def reduce_scatter_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        """Does a `dist.reduce_scatter_tensor` for each pair of an output and an input."""
        op = op_of(opts)
        return self._each(
            lambda coll, to, source: operations.reduce_scatter_tensor(coll, to, source, op),
            outputs,
            inputs,
        )

    @call
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        """Gathers every rank's tensor into a list on the root, for `dist.gather`."""
        parts, tensor = list(outputs[0]) if outputs else [], self._only(inputs)
        return self._engine.submit(
            lambda coll: operations.gather(coll, parts, tensor, opts.rootRank), parts, [tensor]
        )

    @call
    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        """Gathers every rank's `input` into one tensor on the root, like `ncclGather`."""
        whole = output if opts.rootRank == self.rank() else None
        return self._engine.submit(
            lambda coll: coll.gather(whole, input, opts.rootRank), [output], [input]
        )

    @call
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        """Copies item `r` of the root's list into rank `r`'s tensor, for `dist.scatter`."""
        tensor, parts = self._only(outputs), list(inputs[0]) if inputs else []
        return self._engine.submit(
            lambda coll: operations.scatter(coll, tensor, parts, opts.rootRank), [tensor], parts
        )

    @call
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        """Sends `inputs[r]` to rank `r`, and receives `outputs[r]` from it.

        It serves `dist.all_to_all`.
        """
        to, source = list(outputs), list(inputs)
        return self._engine.submit(lambda coll: operations.all_to_all(coll, to, source), to, source)

    @call
    def alltoall_base(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        """Exchanges ranges of rows with every rank, for `dist.all_to_all_single`."""
        splits = list(output_split_sizes), list(input_split_sizes)
        return self._engine.submit(
            lambda coll: operations.all_to_all_single(coll, output, input, *splits),
            [output],
            [input],
        )

    @call
    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        """Sends one tensor to `peer`, for `dist.send` and `dist.isend`."""
        return self._batches.post((True, self._only(tensors), peer, tag), self._transfer)

    @call
    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        """Receives the next message from `peer`, for `dist.recv` and `dist.irecv`.

        `tag` selects no message: the call fails with `MismatchError` if the next one has another.
        """
        return self._batches.post((False, self._only(tensors), peer, tag), self._transfer)

    def barrier(self, opts: Any = None) -> Work:
        """Waits for all ranks, and on a GPU also for the current stream, for `dist.barrier`."""
        return self._engine.barrier()

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Any:
        """Passes a receive from any rank on to the backend that serves the tensor's device.

        Raises `NotImplementedError` if that backend is warpwire.
        """
        if other := self._other_backends.get(device_of(tensors) or ""):
            return other.recv_anysource(tensors, tag)
        raise unsupported("recv from any source; give src")

    def allgather_coalesced(self, *_: object) -> NoReturn:
        """Raises `NotImplementedError`; use `dist.all_gather_into_tensor`."""
        raise unsupported("all_gather_coalesced; use all_gather_into_tensor")

    def monitored_barrier(self, *_: object, **__: object) -> NoReturn:
        """Raises `NotImplementedError`; a plain barrier that times out names the missing rank."""
        raise unsupported("monitored_barrier; a barrier that times out names the missing rank")

    def split_group(self, *_: object, **__: object) -> NoReturn:
        """Raises `NotImplementedError`; use `dist.new_group`."""
        raise unsupported("split_group; use new_group")

    def set_timeout(self, timeout: timedelta) -> NoReturn:
        """Raises `NotImplementedError`; give the timeout when the group is made."""
        raise unsupported("set_timeout; give the timeout when the group is made")

    def new_window(self, *_: object, **__: object) -> NoReturn:
        """Raises `NotImplementedError`; use `warpwire.Communicator.window`."""
        raise unsupported("torch's windows; use those of a warpwire.Communicator")

    def reconfigure(self, *_: object, **__: object) -> NoReturn:
        """Raises `NotImplementedError`; make a new group."""
        raise unsupported("reconfigure; make a new group")

    def _start_coalescing(self, device: torch.device) -> NoReturn:
        raise unsupported("coalescing on a device; give _coalescing_manager none")

    def eager_connect_single_device(self, device: torch.device) -> None:
        """Collective: connects the group on `device` now, for `init_process_group(device_id=...)`.

        Raises as `warpwire.Communicator.connect` does.
        """
        if device.type in self._other_backends:
            return
        with self._engine.guard():
            self._engine.state_for(device)
        ProcessGroup._bound = ProcessGroup._bound or (self, device)

    def shutdown(self) -> None:
        """Lets the calls in flight finish and frees the group, for `dist.destroy_process_group`.

        Raises the error of a failed call whose results the program may have used, unless it has
        been raised before.
        """
        self._unbind()
        self._engine.destroy()
        while self._other_backends:
            self._other_backends.popitem()[1].shutdown()

    def abort(self) -> None:
        """Ends the calls in flight on all ranks and frees the group, like `ncclCommAbort`."""
        self._unbind()
        self._engine.abort()
        while self._other_backends:
            self._other_backends.popitem()[1].abort()

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def get_group_store(self) -> dist.Store:
        """Returns the store that the group was made with."""
        return self._store

    def getBackendName(self) -> str:
        """Returns the backend's name, which is "warpwire"."""
        return NAME

    def getGroupName(self) -> str:
        """Returns the name that torch gave the group."""
        return self._name

    def setGroupName(self, name: str) -> None:
        """Sets the group's name."""
        self._name = name

    def getGroupDesc(self) -> str:
        """Returns the description that torch gave the group."""
        return self._description

    def setGroupDesc(self, description: str) -> None:
        """Sets the group's description."""
        self._description = description

    # The names that later releases of torch call.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base
    get_backend = _get_backend

    def _check_members(self) -> None:
        self._engine.check_present(range(self.size()))

    def _unbind(self) -> None:
        if ProcessGroup._bound and ProcessGroup._bound[0] is self:
            ProcessGroup._bound = None

    def _only(self, items: Any) -> Any:
        if isinstance(items, Tensor):
            return items
        if len(items) != 1:
            raise InvalidError("a rank gives one tensor, or one list of them")
        return items[0]

    def _transfer(self, transfers: list[Transfer]) -> Work:
        tensors = [tensor for _, tensor, _, _ in transfers]
        directions = [(sends, peer) for sends, _, peer, _ in transfers]
        return self._engine.submit(lambda coll: coll._transfer(transfers), tensors, (), directions)

    def _each(
        self, call: Callable[[Collectives, Tensor, Tensor], None], outputs: Tensors, inputs: Tensors
    ) -> Work:
        pairs = list(zip(outputs, inputs, strict=True))

        def task(coll: Collectives) -> None:
            for output, input in pairs:
                call(coll, output, input)

        return self._engine.submit(task, outputs, inputs)
