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
from ._founding import found
from ._operations import lacking, op_of
from ._others import device_of, other_backends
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
    """Passes a call on if its device has another backend.

    Otherwise the peers would wait for a call that is refused, so that ends the group.
    """

    @functools.wraps(method)
    def guarded(self: "ProcessGroup", *args: object, **kwargs: object) -> Work:
        if self._others and (other := self._others.get(device_of(args) or "")):
            given = [one for one in unwrapped(args) if one is not None]
            work: Work = getattr(other, method.__name__)(*given, **kwargs)
            return work
        with self._engine.guard():
            return method(self, *unwrapped(args), **kwargs)

    return guarded


class ProcessGroup(Base):  # type: ignore[misc]
    """torch calls these methods by name, from Python and from C++."""

    #: With this, `init_process_group(device_id=...)` calls `eager_connect_single_device`.
    supports_splitting = True
    supports_coalescing = False
    supports_time_estimate = False
    #: The group that was given a `device_id`, and that. torch tells later groups nothing of it.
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
        """`members` are its ranks in the default group, unless it is that."""
        super().__init__(rank, size)
        self._store, self._name, self._description = store, "", ""
        self._others = other_backends(NAME, rank, size, timeout)
        world: Any = dist.group.WORLD
        check = world._engine.check_present if isinstance(world, ProcessGroup) else lambda _: None
        self._engine: Engine = found(store, rank, size, timeout, options, lambda: check(members))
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
        return self.allreduce_coalesced([self._only(tensors)], opts)

    @call
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        op = op_of(opts)
        return self._each(lambda run, one, _: operations.all_reduce(run, one, op), tensors, tensors)

    @call
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        tensor, op, root = self._only(tensors), op_of(opts), opts.rootRank
        return self._engine.submit(
            lambda run: operations.reduce(run, tensor, tensor, op, root), [tensor]
        )

    @call
    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        tensor, root = self._only(tensors), 0 if opts is None else opts.rootRank
        typed = operations.as_given(tensor)
        return self._engine.submit(lambda run: run.broadcast(typed, root), [tensor])

    @call
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        parts, tensor = list(self._only(outputs)), self._only(inputs)
        return self._engine.submit(
            lambda run: operations.all_gather(run, parts, tensor), parts, [tensor]
        )

    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.allgather_into_tensor_coalesced([output], [input])

    @call
    def allgather_into_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._each(Collectives.all_gather, outputs, inputs)

    @call
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        output, parts, op = self._only(outputs), list(self._only(inputs)), op_of(opts)
        return self._engine.submit(
            lambda run: operations.reduce_scatter(run, output, parts, op), [output], parts
        )

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_tensor_coalesced([output], [input], opts)

    @call
    def reduce_scatter_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        op = op_of(opts)
        return self._each(
            lambda run, to, source: operations.reduce_scatter_tensor(run, to, source, op),
            outputs,
            inputs,
        )

    @call
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        parts, tensor = list(outputs[0]) if outputs else [], self._only(inputs)
        return self._engine.submit(
            lambda run: operations.gather(run, parts, tensor, opts.rootRank), parts, [tensor]
        )

    @call
    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        whole = output if opts.rootRank == self.rank() else None
        return self._engine.submit(
            lambda run: run.gather(whole, input, opts.rootRank), [output], [input]
        )

    @call
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        tensor, parts = self._only(outputs), list(inputs[0]) if inputs else []
        return self._engine.submit(
            lambda run: operations.scatter(run, tensor, parts, opts.rootRank), [tensor], parts
        )

    @call
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        to, source = list(outputs), list(inputs)
        return self._engine.submit(lambda run: operations.all_to_all(run, to, source), to, source)

    @call
    def alltoall_base(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        splits = list(output_split_sizes), list(input_split_sizes)
        return self._engine.submit(
            lambda run: operations.all_to_all_single(run, output, input, *splits), [output], [input]
        )

    @call
    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._batches.post((True, self._only(tensors), peer, tag), self._transfer)

    @call
    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._batches.post((False, self._only(tensors), peer, tag), self._transfer)

    def barrier(self, opts: Any = None) -> Work:
        return self._engine.barrier()

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Any:
        if other := self._others.get(device_of(tensors) or ""):
            return other.recv_anysource(tensors, tag)
        raise lacking("recv from any source; give src")

    def allgather_coalesced(self, *_: object) -> NoReturn:
        raise lacking("all_gather_coalesced; use all_gather_into_tensor")

    def monitored_barrier(self, *_: object, **__: object) -> NoReturn:
        raise lacking("monitored_barrier; a barrier that times out names the missing rank")

    def split_group(self, *_: object, **__: object) -> NoReturn:
        raise lacking("split_group; use new_group")

    def set_timeout(self, timeout: timedelta) -> NoReturn:
        raise lacking("set_timeout; give the timeout when the group is made")

    def new_window(self, *_: object, **__: object) -> NoReturn:
        raise lacking("torch's windows; use those of a warpwire.Communicator")

    def reconfigure(self, *_: object, **__: object) -> NoReturn:
        raise lacking("reconfigure; make a new group")

    def _start_coalescing(self, device: torch.device) -> NoReturn:
        raise lacking("coalescing on a device; give _coalescing_manager none")

    def eager_connect_single_device(self, device: torch.device) -> None:
        if device.type in self._others:
            return
        with self._engine.guard():
            self._engine.side(device)
        ProcessGroup._bound = ProcessGroup._bound or (self, device)

    def shutdown(self) -> None:
        self._unbind()
        self._engine.destroy()
        while self._others:
            self._others.popitem()[1].shutdown()

    def abort(self) -> None:
        self._unbind()
        self._engine.abort()
        while self._others:
            self._others.popitem()[1].abort()

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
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
        return self._engine.submit(lambda run: run._transfer(transfers), tensors, (), directions)

    def _each(
        self, call: Callable[[Collectives, Tensor, Tensor], None], outputs: Tensors, inputs: Tensors
    ) -> Work:
        pairs = list(zip(outputs, inputs, strict=True))

        def task(run: Collectives) -> None:
            for output, input in pairs:
                call(run, output, input)

        return self._engine.submit(task, outputs, inputs)
