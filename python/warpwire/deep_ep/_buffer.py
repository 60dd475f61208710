"""DeepEP's `Buffer`: its arguments, its results, and its streams."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeAlias, TypeVar

import torch
from torch import Tensor

from .. import _native
from .._communicator import Communicator, telling_peers
from .._deadlines import Timeout
from .._errors import InvalidError, describe
from .._exit import leave_at_exit
from .._moe import Format
from .._settings import Options, device_for_torch, milliseconds
from .._stream import TorchStream
from ._config import Config
from ._decode import Decode, Hook
from ._events import EventHandle, EventOverlap
from ._prefill import MOST_TOPK, Handle, Prefill

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")
T = TypeVar("T")
#: Rows, or FP8 rows and their scales.
Rows: TypeAlias = Tensor | tuple[Tensor, Tensor]

#: Long enough for a peer to compile its experts' kernels.
TIMEOUT_SECONDS = 100
NO_EVENT = EventOverlap()


def collective(method: Callable[Concatenate[Buffer, P], T]) -> Callable[Concatenate[Buffer, P], T]:
    """The peers would wait for a call that fails here, so it ends the `Buffer` on all ranks."""

    @functools.wraps(method)
    def guarded(self: Buffer, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            # A forked child is refused first, since it may have inherited the lock held.
            if self._comm._inherited:
                raise self._comm._refusal(self)
            with self._turn:
                return method(self, *args, **kwargs)
        except BaseException as error:
            self._comm.abort(describe(error))
            raise

    return guarded


def lacking(what: str) -> NotImplementedError:
    return NotImplementedError(f"warpwire.deep_ep does not have {what}")


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Handle):
        yield value.memory
    elif isinstance(value, tuple):
        for item in value:
            yield from tensors_in(item)


class Buffer:
    """The all-to-all of mixture-of-experts layers, among the ranks of a torch group.

    It runs on the current CUDA device, or without one on the emulator, with CPU tensors. Making it
    is collective. After DeepEP's arguments, it takes those of `warpwire.Options`.
    """

    num_sms: int = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._comm = connect(group, comm, options)
        self.group = comm if group is None else group
        self.rank, self.group_size = self._comm.rank, self._comm.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.enable_shrink = low_latency_mode, enable_shrink
        self.explicitly_destroy = explicitly_destroy
        self._decode: Decode | None = None
        self._prefill: Prefill | None = None
        self._side: TorchStream | None = None
        #: A call for many tokens has several steps, between which no other thread's may come.
        self._turn = threading.RLock()
        self._build()
        leave_at_exit(self)

    @collective
    def _build(self) -> None:
        comm, size, shrink = self._comm, self.num_rdma_bytes, self.enable_shrink
        decodes = bool(self.low_latency_mode)
        comm._agree("Buffer", low_latency_mode=decodes, num_rdma_bytes=size, enable_shrink=shrink)
        self._prefill = Prefill(comm)
        if decodes:
            if size <= 0:
                raise InvalidError(f"num_rdma_bytes is {size}; see get_low_latency_rdma_size_hint")
            self._decode = Decode(comm, size, shrink)

    def destroy(self) -> None:
        """Waits for this rank's calls, and frees what no handle holds. It waits for no peer."""
        self._leave(None)

    def _leave(self, failure: str | None) -> None:
        try:
            self._comm._leave(failure)
        finally:
            self._decode = self._prefill = None

    @staticmethod
    def is_sm90_compiled() -> bool:
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets the most SMs of a `dispatch` that has no config, and of the calls on its handle."""
        if new_num_sms < 1:
            raise InvalidError(f"new_num_sms is {new_num_sms}, and should be at least 1")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        """The end of what the current stream holds now."""
        return EventOverlap(EventHandle())

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The `num_rdma_bytes` that serve these sizes with any top-k."""
        shape = num_experts, hidden, MOST_TOPK, num_max_dispatch_tokens_per_rank
        return _native.moe_bytes(shape, num_ranks, False)

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    def get_comm_stream(self) -> Any:
        """Where calls for many tokens run, if they have `async_finish` or a `previous_event`."""
        if self._comm._gpu is None:
            raise InvalidError("the emulator has no CUDA stream")
        if self._side is None:
            self._side = TorchStream(self._comm)
        return self._side.stream

    def get_local_buffer_tensor(self, *_: object, **__: object) -> Tensor:
        raise lacking("get_local_buffer_tensor: its windows' layout is private")

    @collective
    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """This rank's tokens for each rank, host (if several) and expert, and which go where."""
        prefill = self._many()
        layout, event = self._overlap(
            lambda: prefill.layout(topk_idx, num_experts), topk_idx, previous_event, async_finish
        )
        return (*layout, event)

    @collective
    def dispatch(
        self,
        x: Rows,
        handle: object = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, Any, Any, Any, EventOverlap]:
        """Sends each token once to every rank that has one of its experts.

        It gives the rows, their local ids and weights, each local expert's count, the handle and
        the event. With a `handle` it follows that again, and gives only the rows and the event.
        """
        prefill, sms = self._many(), (config or Buffer).num_sms
        parts = dict(zip(("x[0]", "x[1]"), x, strict=True)) if isinstance(x, tuple) else {"x": x}

        def work() -> tuple[Any, Any, Any, Any, Any]:
            routed: tuple[Any, Any, Any, Any] = None, None, None, None
            if handle is None:
                name, first = next(iter(parts.items()))
                routed = prefill.route(
                    len(prefill.queue.take(name, first, None, 2)),
                    (topk_idx, topk_weights),
                    (is_token_in_rank, num_tokens_per_expert),
                    sms,
                    expert_alignment,
                    num_worst_tokens,
                )
            elif topk_idx is not None or topk_weights is not None:
                raise InvalidError("topk_idx and topk_weights cannot be given with a handle")
            way = prefill.own(routed[3] if handle is None else handle)
            rows = tuple(prefill.dispatch(way, name, part) for name, part in parts.items())
            return (rows if isinstance(x, tuple) else rows[0], *routed)

        inputs = x, handle, topk_idx, topk_weights, is_token_in_rank, num_tokens_per_expert
        results, event = self._overlap(work, inputs, previous_event, async_finish)
        return (*results, event)

    @collective
    def combine(
        self,
        x: Tensor,
        handle: object,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Sums each token's rows, without weights, and its rows of `topk_weights` likewise."""
        prefill = self._many()
        way, biases = prefill.own(handle), bias if isinstance(bias, tuple) else (bias,)

        def work() -> tuple[Tensor, Tensor | None]:
            y = prefill.combine(way, x)
            terms = [
                prefill.queue.exactly("bias", one, y.dtype, y.shape).detach()
                for one in biases
                if one is not None
            ]
            if terms:
                y = sum(terms, y.float()).to(y.dtype)
            return y, None if topk_weights is None else prefill.combine_weights(way, topk_weights)

        inputs = x, way, topk_weights, bias
        results, event = self._overlap(work, inputs, previous_event, async_finish)
        return (*results, event)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """There is nothing to do: the two kinds of call share no memory."""

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Any, Tensor, object, EventOverlap, Hook | None]:
        """Sends each token to its experts, with no wait on the host.

        It gives `[local experts, ranks * max tokens, hidden]` (with FP8, and their scales), each
        expert's count of valid rows, the handle, the event, and the hook that receives.
        """
        # As `collective` does, whose wrapper would cost a twentieth of the call.
        try:
            if dispatch_wait_recv_cost_stats is not None:
                raise lacking("dispatch_wait_recv_cost_stats; the inspector times waits")
            format: Format = "bf16"
            if use_fp8:
                if use_ue8m0 and not round_scale:
                    raise InvalidError("use_ue8m0 needs round_scale")
                format = "fp8-ue8m0" if use_ue8m0 else "fp8-power-of-two" if round_scale else "fp8"
            rows, counts, handle, hook = (self._decode or self._few()).dispatch(
                x,
                topk_idx,
                num_max_dispatch_tokens_per_rank,
                num_experts,
                cumulative_local_expert_recv_stats,
                format,
                return_recv_hook,
            )
        except BaseException as error:
            self._comm.abort(describe(error))
            raise
        return rows, counts, handle, self.capture() if async_finish else NO_EVENT, hook

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: object,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Sums the outputs of each token's experts, times their weights."""
        try:
            if combine_wait_recv_cost_stats is not None:
                raise lacking("combine_wait_recv_cost_stats; the inspector times waits")
            y, hook = (self._decode or self._few()).combine(
                x, topk_idx, topk_weights, handle, zero_copy, return_recv_hook, out
            )
        except BaseException as error:
            self._comm.abort(describe(error))
            raise
        return y, self.capture() if async_finish else NO_EVENT, hook

    def get_next_low_latency_combine_buffer(self, handle: object) -> Tensor:
        """Where the experts write their outputs, for a combine with `zero_copy`."""
        return self._few().outputs(handle)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Leaves a rank out of this rank's later low-latency calls, for good."""
        if mask:
            self._few().mask(rank_to_mask)
        elif self._few().masked()[rank_to_mask]:
            raise lacking("a way to unmask a rank; make a new Buffer")

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Fills `mask_status` with 1 for each rank that is masked, and 0 for the others."""
        self._many().queue.exactly("mask_status", mask_status, torch.int32, (self.group_size,))
        mask_status.copy_(self._few().masked())

    def low_latency_clean_mask_buffer(self) -> None:
        if self._few().masked().any():
            raise lacking("a way to unmask a rank; make a new Buffer")

    def _many(self) -> Prefill:
        if self._prefill is None:
            raise InvalidError("the Buffer has been destroyed")
        return self._prefill

    def _few(self) -> Decode:
        self._many()
        if self._decode is None:
            raise InvalidError("this call needs a Buffer with low_latency_mode=True")
        return self._decode

    def _overlap(
        self, work: Callable[[], T], inputs: object, after: EventOverlap | None, async_finish: bool
    ) -> tuple[T, EventOverlap]:
        """Runs `work` on the current stream, or else beside it. Results belong to both streams."""
        start = after and after.event
        if self._comm._gpu is None or not (start or async_finish):
            return work(), EventOverlap(EventHandle() if async_finish else None)
        current, side = torch.cuda.current_stream(self._comm.device), self.get_comm_stream()
        start = start or EventHandle()
        with torch.cuda.stream(side):
            start.current_stream_wait()
            results, end = work(), EventHandle()
        for tensor in tensors_in(inputs):
            if tensor.is_cuda:
                tensor.record_stream(side)
        for tensor in tensors_in(results):
            tensor.record_stream(current)
        if not async_finish:
            end.current_stream_wait()
        return results, EventOverlap(end if async_finish else None)


def connect(group: Any, mpi: Any, options: Options) -> Communicator:
    with telling_peers(lambda: meet(group, mpi, {"device": "cpu"})):
        complete(options)
    return meet(group, mpi, options)


def complete(options: Options) -> None:
    chosen = {
        *(options.get("settings") or ()),
        *(name for name, text in os.environ.items() if text),
    }
    if (timeout := options.get("timeout")) is not None:
        argument = "the Buffer's `timeout`, which overrides WARPWIRE_TIMEOUT_MS"
        options["timeout"] = Timeout.set_by(argument, milliseconds(timeout) / 1000)
    elif "WARPWIRE_TIMEOUT_MS" not in chosen:
        argument = "WARPWIRE_TIMEOUT_MS, or the Buffer's `timeout`"
        options["timeout"] = Timeout.set_by(argument, TIMEOUT_SECONDS)
    wanted = str(options.get("device") or os.environ.get("WARPWIRE_DEVICE") or "auto")
    if wanted == "auto":
        options["device"] = wanted = device_for_torch()
    if wanted == "cuda" and torch.cuda.is_available():
        options["device"] = f"cuda:{torch.cuda.current_device()}"


def meet(group: Any, mpi: Any, options: Options) -> Communicator:
    if group is not None:
        return Communicator.from_group(group, **options)
    if mpi is None:
        raise InvalidError("group and comm are both None")
    rank, size = mpi.Get_rank(), mpi.Get_size()
    return Communicator.connect(lambda part, _: mpi.allgather(part), rank, size, **options)
