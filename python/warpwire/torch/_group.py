"""The process group that `torch.distributed` calls."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import InvalidError
from .._operands import with_memory
from . import _operations as operations
from . import _sparse
from ._batches import Batches
from ._engine import Engine
from ._operations import Place, Plan, Tensors, in_turn
from ._other_backends import Devices
from ._reductions import kind_of, reduction_of
from ._routing import call, collective, frequent, reader_for
from ._setup import create_engine
from ._work import Work

NAME = "warpwire"

# The base's methods are overloaded C++ functions, which no Python method can match.
Base: Any = dist.ProcessGroup


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"the warpwire backend does not have {what}")


def only(items: Any) -> Any:
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise InvalidError("a rank gives one tensor, or one list of them")
    return items[0]


def dense(tensor: Tensor) -> Tensor:
    return with_memory("the tensor", tensor)


def all_dense(tensors: Tensors) -> list[Tensor]:
    return [dense(tensor) for tensor in tensors]


def pairs(outputs: Tensors, inputs: Tensors) -> list[tuple[Tensor, Tensor]]:
    if len(outputs) != len(inputs):
        raise InvalidError(f"the call has {len(outputs)} outputs for {len(inputs)} inputs")
    return list(zip(all_dense(outputs), all_dense(inputs), strict=True))


class ProcessGroup(Base):  # type: ignore[misc]
    """The process group of the backend "warpwire", like `ProcessGroupNCCL`.

    torch calls these methods by name, from Python and from C++. Each call returns its `Work`.

    Raises, from a call or from its `Work`: `InvalidError` for a bad tensor, reduction, root or
    peer, or a destroyed group; `MismatchError` if the ranks disagree on a call; `DeadlineError`
    past the group's timeout; `PeerFailedError` if a rank has failed or left; and `AbortedError`
    after `abort`. Each ends the group on all ranks, except a collective that all of them refuse.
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
        options: object,
        members: Sequence[int],
        devices: Devices,
    ) -> None:
        """Connects the group. `members` are its ranks in the default group; empty for that one."""
        super().__init__(rank, size)
        self._store, self._name, self._description = store, "", ""
        self._me, self._options, self._devices = Place(rank, size), options, devices
        self._members, self._splits = list(members or range(size)), 0
        world: Any = dist.group.WORLD
        check = world._engine.check_present if isinstance(world, ProcessGroup) else lambda _: None
        self._engine: Engine = create_engine(
            store, self._me, timeout, options, devices.ours, lambda: check(members)
        )
        self._batches, self._reader = Batches(), reader_for(self._me)
        if ProcessGroup._bound:
            self.eager_connect_single_device(ProcessGroup._bound[1])

    @property
    def _device_types(self) -> list[torch.device]:
        # While torch makes a group that names devices, it hooks its flight recorder to a C++
        # backend, which this group lacks.
        if self not in dist.distributed_c10d._world.pg_map:
            return []
        named = sorted({*self._devices.ours, *self._devices.others})
        return [torch.device(one) for one in named if one != "cuda" or torch.cuda.is_available()]

    @frequent("all_reduce")
    def allreduce(self, tensors: Tensors, opts: Any = None) -> Plan:
        """Reduces one tensor in place on every rank, for `dist.all_reduce`."""
        return self._all_reduce(only(tensors), opts)

    @collective("all_reduce")
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Plan:
        """Reduces each of `tensors` in place on every rank, for `dist.all_reduce_coalesced`."""
        return in_turn([self._all_reduce(tensor, opts) for tensor in tensors])

    def _all_reduce(self, tensor: Tensor, opts: Any) -> Plan:
        if tensor.is_sparse:
            return _sparse.all_reduce(self._me, tensor, kind_of(opts))
        tensor = dense(tensor)
        return operations.single("all_reduce", tensor, tensor, reduction_of(opts, tensor))

    @collective("reduce")
    def reduce(self, tensors: Tensors, opts: Any) -> Plan:
        """Reduces every rank's tensor into the root's, for `dist.reduce`."""
        tensor = dense(only(tensors))
        how = reduction_of(opts, tensor)
        return operations.reduce(self._me, tensor, tensor, how, opts.rootRank)

    @collective("broadcast")
    def broadcast(self, tensors: Tensors, opts: Any = None) -> Plan:
        """Copies the root's tensor into every other rank's, for `dist.broadcast`."""
        root = 0 if opts is None else opts.rootRank
        return operations.broadcast(self._me, dense(only(tensors)), root)

    @collective("all_gather")
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Plan:
        """Gathers every rank's tensor into a list on every rank, for `dist.all_gather`."""
        return operations.all_gather(self._me, all_dense(only(outputs)), dense(only(inputs)))

    @collective("all_gather")
    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Plan:
        """Gathers rank `r`'s `inputs` into `outputs[r]`, for `dist.all_gather_coalesced`."""
        lists = [all_dense(one) for one in outputs]
        return operations.all_gather_coalesced(self._me, lists, all_dense(inputs))

    @frequent("all_gather")
    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Plan:
        return operations.all_gather_tensor(self._me, dense(output), dense(input))

    @collective("all_gather")
    def allgather_into_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Plan:
        """Does a `dist.all_gather_into_tensor` for each pair of an output and an input."""
        both = pairs(outputs, inputs)
        return in_turn([operations.all_gather_tensor(self._me, *pair) for pair in both])

    @collective("reduce_scatter")
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Plan:
        """Reduces item `r` of every list into rank `r`'s output, for `dist.reduce_scatter`."""
        output, parts = dense(only(outputs)), all_dense(only(inputs))
        return operations.reduce_scatter(self._me, output, parts, reduction_of(opts, output))

    @frequent("reduce_scatter")
    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Plan:
        return self._reduce_scatter(dense(output), dense(input), opts)

    @collective("reduce_scatter")
    def reduce_scatter_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Plan:
        """Does a `dist.reduce_scatter_tensor` for each pair of an output and an input."""
        return in_turn([self._reduce_scatter(*pair, opts) for pair in pairs(outputs, inputs)])

    def _reduce_scatter(self, output: Tensor, input: Tensor, opts: Any) -> Plan:
        return operations.reduce_scatter_tensor(self._me, output, input, reduction_of(opts, output))

    @collective("gather")
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Plan:
        """Gathers every rank's tensor into a list on the root, for `dist.gather`."""
        parts = all_dense(outputs[0]) if outputs else []
        return operations.gather(self._me, parts, dense(only(inputs)), opts.rootRank)

    @collective("gather")
    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Plan:
        """Gathers every rank's `input` into one tensor on the root, like `ncclGather`."""
        return operations.gather_tensor(self._me, dense(output), dense(input), opts.rootRank)

    @collective("scatter")
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Plan:
        """Copies item `r` of the root's list into rank `r`'s tensor, for `dist.scatter`."""
        parts = all_dense(inputs[0]) if inputs else []
        return operations.scatter(self._me, dense(only(outputs)), parts, opts.rootRank)

    @collective("all_to_all")
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Plan:
        """Sends `inputs[r]` to rank `r`, and receives `outputs[r]` from it.

        It serves `dist.all_to_all`.
        """
        return operations.all_to_all(self._me, all_dense(outputs), all_dense(inputs))

    @collective("all_to_all")
    def alltoall_base(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Plan:
        """Exchanges ranges of rows with every rank, for `dist.all_to_all_single`."""
        return operations.all_to_all_single(
            self._me, dense(output), dense(input), output_split_sizes, input_split_sizes
        )

    @call("send")
    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        """Sends one tensor to `peer`, for `dist.send` and `dist.isend`."""
        return self._post(True, tensors, peer, tag)

    @call("recv")
    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        """Receives a message from `peer`, for `dist.recv` and `dist.irecv`.

        On the CPU that is the first one with `tag`. On a GPU it is the next one, and the call fails
        with `MismatchError` if that has another tag.
        """
        return self._post(False, tensors, peer, tag)

    def _post(self, sends: bool, tensors: Tensors, peer: int, tag: int) -> Work:
        # The peer would take the next transfer for one that was refused, so that ends the group.
        with self._engine.guard():
            transfer = sends, dense(only(tensors)), peer, tag
            return self._batches.post(transfer, self._engine.transfer)

    @call("recv")
    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        """Receives the first message with `tag` from any rank, for `dist.recv` without a `src`.

        Raises `NotImplementedError` for a CUDA tensor.
        """
        if only(tensors).is_cuda:
            raise unsupported("recv from any source for CUDA tensors; give src")
        with self._engine.guard():
            tensor = dense(only(tensors))
            self._engine.check_devices([tensor])
            return self._batches.note(self._engine.receive(tensor, None, tag))

    @call("barrier")
    def barrier(self, opts: Any = None) -> Work:
        """Waits for all ranks, and on a GPU also for the current stream, for `dist.barrier`."""
        device = getattr(opts, "device", None)
        if device and device.type != "cpu" and (other := self._devices.others.get(device.type)):
            work: Work = other.barrier(opts)
            return work
        return self._engine.barrier()

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Blocks until all ranks have called it, for `dist.monitored_barrier`.

        On rank 0, it raises `DeadlineError` for the first rank that does not come within `timeout`,
        or with `wait_all_ranks` for all of them. The others that came get `PeerFailedError`.
        """
        if other := self._devices.others.get("cpu"):
            other.monitored_barrier(
                *[timeout] * (timeout is not None), wait_all_ranks=wait_all_ranks
            )
        else:
            self._engine.monitored_barrier(timeout, wait_all_ranks)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> "ProcessGroup | None":
        """Returns a group of `ranks` if this rank is among them, for `dist.split_group`.

        It has this group's options, unless `opts` gives others.
        """
        if not all(0 <= rank < self.size() for rank in ranks) or len(set(ranks)) < len(ranks):
            raise InvalidError(f"{list(ranks)} are not distinct ranks of a group of {self.size()}")
        self._splits += 1
        name = group_name or f"{self._name}:split:{self._splits}:{list(ranks)}"
        timeout = timeout or self._engine.timeout
        ours, others = self._devices
        kept = {device.type for device in device_types} if device_types else {*ours, *others}
        splits = {
            other: other.split_group(ranks, timeout=timeout, group_name=name, group_desc=group_desc)
            for other in dict.fromkeys(others[device] for device in others if device in kept)
        }
        if self.rank() not in ranks:
            return None
        group = ProcessGroup(
            dist.PrefixStore(f"{name}/", self._store),
            list(ranks).index(self.rank()),
            len(ranks),
            timeout,
            self._options if opts is None else opts,
            [self._members[rank] for rank in ranks],
            Devices(ours & kept, {one: splits[others[one]] for one in others if one in kept}),
        )
        group.setGroupName(name)
        group.setGroupDesc(group_desc or f"{self._description}:split")
        return group

    def set_timeout(self, timeout: timedelta) -> None:
        """Sets the deadline of this rank's later calls, for `dist.set_timeout`.

        Raises `InvalidError` unless it is above zero and at most a year.
        """
        self._engine.set_timeout(timeout)
        for device in self._devices.others:
            self._get_backend(torch.device(device))._set_default_timeout(timeout)

    def new_window(self, *_: object, **__: object) -> NoReturn:
        """Raises `NotImplementedError`; use `warpwire.Communicator.window`."""
        raise unsupported("torch's windows; use those of a warpwire.Communicator")

    def reconfigure(self, *_: object, **__: object) -> NoReturn:
        """Raises `NotImplementedError`; make a new group."""
        raise unsupported("reconfigure; make a new group")

    def _start_coalescing(self, device: torch.device) -> None:
        if other := self._devices.others.get(torch.device(device).type):
            other._start_coalescing(device)
        else:
            self._batches.start()

    def _end_coalescing(self, device: torch.device) -> Any:
        if other := self._devices.others.get(torch.device(device).type):
            return other._end_coalescing(device)
        with self._engine.guard():
            return self._batches.end(self._engine.transfer)

    def _get_sequence_number_for_group(self) -> int:
        return self._engine.collectives

    def _set_sequence_number_for_group(self) -> None:
        """Does nothing, as with gloo: every rank counts from 0."""

    def eager_connect_single_device(self, device: torch.device) -> None:
        """Collective: connects the group on `device` now, for `init_process_group(device_id=...)`.

        Raises as `warpwire.Communicator.connect` does.
        """
        if device.type not in self._devices.ours:
            return
        with self._engine.guard():
            self._engine.connect(device)
        ProcessGroup._bound = ProcessGroup._bound or (self, device)

    def shutdown(self) -> None:
        """Lets the calls in flight finish and frees the group, for `dist.destroy_process_group`.

        Raises the error of a failed call whose results the program may have used, unless it has
        been raised before.
        """
        self._unbind()
        self._engine.destroy()
        while self._devices.others:
            self._devices.others.popitem()[1].shutdown()

    def abort(self) -> None:
        """Ends the calls in flight on all ranks and frees the group, like `ncclCommAbort`."""
        self._unbind()
        self._engine.abort()
        while self._devices.others:
            self._devices.others.popitem()[1].abort()

    def _get_backend(self, device: torch.device) -> Any:
        other = self._devices.others.get(torch.device(device).type)
        return other._get_backend(device) if other else self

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
    start_coalescing, end_coalescing = _start_coalescing, _end_coalescing

    def _check_members(self) -> None:
        self._engine.check_present(range(self.size()))

    def _unbind(self) -> None:
        if ProcessGroup._bound and ProcessGroup._bound[0] is self:
            ProcessGroup._bound = None
