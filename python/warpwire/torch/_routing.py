"""What happens to each call of a group before it runs: which backend takes it, and who sees it.

A Python group's calls bypass torch's dispatcher, which is where dispatch modes and the profiler
would see them. So they make a detour through it while a mode is active, and add their own events.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from .._native import TensorReader
from ._operations import NAMES, Place, Plan
from ._reductions import OF_ALL_NUMBERS
from ._work import CpuWork, Work

if TYPE_CHECKING:
    from ._group import ProcessGroup

Backend: Any = torch._C._distributed_c10d.Backend
#: Whether Python can implement a backend, as a detour needs unless its tensors are fake.
CAN_RELAY = torch.__version__ >= "2.16"

modes_active = torch._C._len_torch_dispatch_stack
profiling = torch._C._autograd._profiler_enabled


def first_tensor(value: object) -> Tensor | None:
    if isinstance(value, (list, tuple)):
        for item in value:
            if type(item) is Tensor:
                return item
            if (found := first_tensor(item)) is not None:
                return found
        return None
    return value if isinstance(value, Tensor) else None


def faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def routed(event: str, method: Callable[..., Work], run: Callable[..., Work]) -> Any:
    """Returns `method` as torch calls it. `run` makes the call if it turns out to be ours."""

    def direct(self: ProcessGroup, *args: object, **kwargs: object) -> Work:
        if profiling():
            return profiled(event, first_tensor(args), lambda: run(self, *args, **kwargs))
        return run(self, *args, **kwargs)

    @functools.wraps(method)
    def route(self: ProcessGroup, *args: object, **kwargs: object) -> Any:
        tensor, others = first_tensor(args), self._devices.others
        if others and tensor is not None and (other := others.get(tensor.device.type)):
            return getattr(other, method.__name__)(*args, **kwargs)
        if type(tensor) is FakeTensor or (
            modes_active() and (faking() or (CAN_RELAY and tensor is not None))
        ):
            return dispatched(self, method.__name__, tensor, args, kwargs)
        return direct(self, *args, **kwargs)

    route.__dict__["direct"] = direct
    return route


def collective(event: str) -> Callable[[Callable[..., Plan]], Any]:
    """Makes a collective of a method that checks its arguments and returns a plan."""

    def decorate(method: Any) -> Any:
        def run(self: ProcessGroup, *args: object, **kwargs: object) -> Work:
            try:
                plan = method(self, *args, **kwargs)
                self._engine.check_devices([*plan.results, *plan.inputs])
            except BaseException as error:
                self._engine.refuse(error)
                raise
            options = kwargs.get("opts", args[-1] if args else None)
            return self._batches.note(self._engine.submit(plan, options))

        return routed(event, method, run)

    return decorate


def frequent(name: str) -> Callable[[Callable[..., Plan]], Any]:
    """Makes a collective as `collective` does, whose ordinary calls are read by native code."""

    def decorate(method: Any) -> Any:
        general, in_place = collective(name)(method), name == "all_reduce"

        @functools.wraps(general)
        def route(self: ProcessGroup, *args: Any, **kwargs: object) -> Any:
            match args:
                case _ if kwargs or modes_active() or profiling():
                    found = None
                case ([output], options) if in_place:
                    found = self._reader.read(name, output, input := output, options)
                case (output, input, options) if not in_place:
                    found = self._reader.read(name, output, input, options)
                case _:
                    found = None
            if found and found[1] in self._engine.connected:
                plan = Plan(found[0], (output,), () if in_place else (input,))
                return self._batches.note(self._engine.submit(plan, options))
            return general(self, *args, **kwargs)

        return route

    return decorate


def reader_for(me: Place) -> TensorReader:
    """Returns what reads the `frequent` calls of a group."""
    types = Tensor, torch.nn.Parameter
    return TensorReader(me, types, torch.strided, [*NAMES.items()], OF_ALL_NUMBERS)


def call(event: str) -> Callable[[Callable[..., Work]], Any]:
    """Makes a call of a method that submits its own work."""
    return lambda method: routed(event, method, method)


def profiled(event: str, tensor: Tensor | None, run: Callable[[], Work]) -> Work:
    """Runs a call as an event of the profiler. On the CPU, the event lasts until it is over."""
    autograd: Any = torch._C._autograd
    shown = () if tensor is None else (tensor,)
    handle = autograd._record_function_with_args_enter(f"warpwire:{event}", *shown)
    work = None
    try:
        work = run()
    finally:
        if isinstance(work, CpuWork):
            over: torch.futures.Future[None] = torch.futures.Future()
            torch.ops.profiler._call_end_callbacks_on_jit_fut(handle, over)
            work.at_end(lambda: over.set_result(None))
        else:
            autograd._record_function_with_args_exit(handle)
    return work


def dispatched(
    group: ProcessGroup, name: str, tensor: Tensor | None, args: Any, kwargs: Any
) -> Any:
    """Makes a call on a C++ group that stands for `group`, and so through the dispatcher."""
    stand_in: Any = dist.ProcessGroup(group.get_group_store(), group.rank(), group.size())
    works: list[Work] = []
    if CAN_RELAY:
        kind = dist.ProcessGroup.BackendType.CUSTOM
        device = torch.device("cpu") if tensor is None else tensor.device
        stand_in._register_backend(device, kind, relay := Relay(group, name, works))
        stand_in._set_default_backend(kind)
        stand_in._set_group_name(group.getGroupName())
    theirs = getattr(stand_in, name)(*args, **kwargs)
    if CAN_RELAY:
        relay.works = []
    # Only our own handle orders the callbacks of its future.
    return works[0] if len(works) == 1 else theirs


class Relay(Backend):  # type: ignore[misc]
    """The backend at which one call comes out of the dispatcher. It hands that to the group."""

    def __init__(self, group: ProcessGroup, name: str, works: list[Work]) -> None:
        super().__init__(group.rank(), group.size())
        self._call = functools.partial(getattr(type(group), name).direct, group)
        self.works = works

    def _relay(self, *args: object) -> Work:
        work: Work = self._call(*args)
        self.works.append(work)
        return work

    allreduce = allreduce_sparse = allreduce_coalesced = reduce = broadcast = _relay
    allgather = allgather_coalesced = all_gather_single = all_gather_single_coalesced = _relay
    reduce_scatter = reduce_scatter_single = reduce_scatter_single_coalesced = _relay
    gather = gather_single = scatter = alltoall = all_to_all_single = _relay
    send = recv = recv_anysource = _relay
