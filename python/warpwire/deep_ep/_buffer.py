"""DeepEP's `Buffer`: its arguments, its results, and its streams."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _native
from .._communicator import Communicator
from .._errors import Error, InvalidError, describe
from .._exit import leave_at_exit
from .._moe import Format
from .._settings import Options
from ._base import Base, collective, unsupported
from ._config import Config
from ._connect import connect
from ._decode import Decode, Hook, SizeHint
from ._events import EventHandle, EventOverlap
from ._prefill import MAX_TOPK, Handle, Layout, Prefill
from ._rejoin import Admission, Rejoin
from ._rows import Bias, Rows, parts_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

NO_EVENT = EventOverlap()
UNMASKING = "a way to unmask a rank in place; it can come back through `Rejoin` and `admit`"


class Buffer(Base):
    """The all-to-all of mixture-of-experts layers, among the ranks of a torch group.

    It and its methods stand in for those of the same names in DeepEP's V1 interface. It runs on the
    current CUDA device, or without one on the emulator, with CPU tensors.

    Raises, besides what each method lists: `InvalidError` if a tensor has the wrong device, type or
    shape, a handle is another `Buffer`'s, the `Buffer` has been destroyed, or a low-latency call
    lacks `low_latency_mode`. A dispatch or combine fails with `MismatchError` if the host finds
    that the ranks disagree on it, `KernelError` if a kernel does or an expert's id is out of range,
    `DeadlineError` if a peer is late, and `PeerFailedError` if one has failed or left; on a GPU, a
    later call may be the one to raise that. An error in a dispatch or combine ends the `Buffer` on
    all ranks.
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
        """Collective: connects the ranks of `group`, or else of the mpi4py communicator `comm`.

        A restarted rank passes a `Rejoin` as its `group`. After DeepEP's arguments, it takes those
        of `warpwire.Options`.

        Raises as `warpwire.Communicator.connect` does; `InvalidError` if `group` and `comm` are
        both `None`, or `low_latency_mode` has no `num_rdma_bytes`; and `MismatchError` if the ranks
        differ in those two or in `enable_shrink`.
        """
        super().__init__(connect(group, comm, options))
        self.group = comm if group is None else group
        self.rank, self.group_size = self._comm.rank, self._comm.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.enable_shrink = low_latency_mode, enable_shrink
        self.explicitly_destroy = explicitly_destroy
        self._options = options
        self._admission = Admission(group.calls if isinstance(group, Rejoin) else 0)
        self._decode: Decode | None = None
        self._prefill: Prefill | None = None
        self._prefill, self._decode = self._build(self._comm)

    def _build(self, comm: Communicator) -> tuple[Prefill, Decode | None]:
        size, shrink, decodes = self.num_rdma_bytes, self.enable_shrink, bool(self.low_latency_mode)
        try:
            comm._agree(
                "Buffer", low_latency_mode=decodes, num_rdma_bytes=size, enable_shrink=shrink
            )
            prefill = Prefill(comm, int(self.num_nvl_bytes))
            if decodes and size <= 0:
                raise InvalidError(f"num_rdma_bytes is {size}; see get_low_latency_rdma_size_hint")
            return prefill, Decode(comm, size, shrink) if decodes else None
        except BaseException as error:
            comm.abort(describe(error))
            raise

    def _release(self) -> None:
        if self._prefill:
            self._prefill.mover.close()
        self._decode = self._prefill = None

    def admit(self, store: Any) -> list[int]:
        """Lets masked ranks back in, if all of them are waiting in a `Rejoin` with this `store`.

        The ranks that still serve call it between the same steps, with no hook outstanding. Usually
        it only asks the store, and returns an empty list. Otherwise it connects all ranks anew and
        returns those that came back. Earlier handles and graphs are then invalid. If a rank fails
        meanwhile, it warns and changes nothing. DeepEP has no equivalent.

        Raises `InvalidError` if the `Buffer` lacks `enable_shrink`, and passes on the store's own
        exceptions.
        """
        with self._lock:
            decode, old = self._require_decode(), self._comm
            if not self.enable_shrink:
                raise InvalidError("admit needs a Buffer with enable_shrink=True")
            decision = self._admission.decide(store, decode.absent)
            if not decision.tickets:
                return []
            for stream in old._streams.all():
                stream.synchronize()
            try:
                comm = decision.connect(store, old.rank, old.size, self._options)
                built = self._build(comm)
            except Error as error:
                warnings.warn(f"ranks {decision.ranks} could not rejoin: {error}", stacklevel=2)
                return []
            # A replay of an earlier graph now fails, where it would find every peer missing.
            self._leave("its ranks have connected anew in `admit`, so capture graphs again")
            self._comm, self._comm_stream, (self._prefill, self._decode) = comm, None, built
            leave_at_exit(self)
            return decision.ranks

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Returns true, which tells DeepEP's callers that they can use FP8."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets the most SMs of a `dispatch` that has no config, and of the calls on its handle.

        Raises `InvalidError` if `new_num_sms` is below 1.
        """
        if new_num_sms < 1:
            raise InvalidError(f"new_num_sms is {new_num_sms}, and should be at least 1")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        """Records an event in the current stream and returns it, for use as a `previous_event`."""
        return EventOverlap(EventHandle())

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """Returns the `num_rdma_bytes` that serve these sizes with any top-k.

        Raises `InvalidError` if a size is out of range.
        """
        shape = num_experts, hidden, MAX_TOPK, num_max_dispatch_tokens_per_rank
        size = SizeHint(_native.moe_bytes(shape, num_ranks, False))
        size.with_masking = _native.moe_bytes(shape, num_ranks, True)
        return size

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        """Returns the default config of `dispatch`, which is the same for any `num_ranks`."""
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        """Returns the default config of `combine`, which is the same for any `num_ranks`."""
        return Config(Buffer.num_sms)

    def get_local_buffer_tensor(self, *_: object, **__: object) -> Tensor:
        """Raises `NotImplementedError`, since the layout of the windows is private."""
        raise unsupported("get_local_buffer_tensor: its windows' layout is private")

    @collective
    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Counts where this rank's tokens go, from `topk_idx`, which is int64 `[tokens, topk]`.

        It returns the int32 counts for each rank, each host (`None` with one host) and each expert;
        `is_token_in_rank`, which is bool `[tokens, ranks]`; and the event.

        Raises `InvalidError` if `num_experts` is below 1.
        """
        prefill = self._require_prefill()
        layout, event = self._overlap(
            lambda: prefill.layout(topk_idx, num_experts), topk_idx, [previous_event], async_finish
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
        """Collective: sends each token once to every rank that has one of its experts.

        `x` is `[tokens, hidden]`, or a pair of FP8 rows and their scales. `topk_idx` is int64 and
        `topk_weights` float32, both `[tokens, topk]`.

        It returns the received rows in the form of `x`, their local ids and weights, a list of each
        local expert's count (empty with `num_worst_tokens`), the handle and the event. Given a
        `handle`, it repeats that routing, and all results but the rows and the event are `None`.

        Raises `InvalidError` if `topk_idx` or `topk_weights` comes with a handle, the weights come
        without the ids, `expert_alignment` is below 1, or `num_worst_tokens` is negative. So it
        does for more than 32 ranks without `topk_idx`, and for a call with `num_worst_tokens` that
        has more tokens than earlier calls made room for.
        """
        prefill, sms = self._require_prefill(), (config or Buffer).num_sms
        parts, layout = (
            parts_of(x),
            Layout(num_tokens_per_rank, num_tokens_per_expert, is_token_in_rank),
        )

        def work() -> tuple[Any, Any, Any, Any, Any]:
            routed: tuple[Any, Any, Any, Any] = None, None, None, None
            if handle is None:
                name, first = next(iter(parts.items()))
                routed = prefill.route(
                    len(prefill.launcher.check(name, first, None, 2)),
                    (topk_idx, topk_weights),
                    layout,
                    sms,
                    expert_alignment,
                    num_worst_tokens,
                )
            elif topk_idx is not None or topk_weights is not None:
                raise InvalidError("topk_idx and topk_weights cannot be given with a handle")
            routing = prefill.mover.own(routed[3] if handle is None else handle, Handle)
            rows = tuple(prefill.mover.dispatch(routing, *part) for part in parts.items())
            return (rows if isinstance(x, tuple) else rows[0], *routed)

        inputs = x, handle, topk_idx, topk_weights, layout
        results, event = self._overlap(work, inputs, [previous_event], async_finish)
        return (*results, event)

    @collective
    def combine(
        self,
        x: Tensor,
        handle: object,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Collective: sends the rows of `x` back to their tokens' ranks, and sums them unweighted.

        `x` is BF16 `[rows, hidden]`, and `topk_weights` float32 `[rows, topk]`. It returns the sums
        plus `bias`, as `[tokens, hidden]`; the sums of `topk_weights`, or `None`; and the event.

        Raises `InvalidError` unless `x` has as many rows as the dispatch delivered.
        """
        prefill, inputs = self._require_prefill(), (x, handle, topk_weights, bias)
        results, event = self._overlap(
            lambda: prefill.combine(handle, x, topk_weights, bias),
            inputs,
            [previous_event],
            async_finish,
        )
        return (*results, event)

    @collective
    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Cleans nothing, since the normal and the low-latency calls share no memory.

        With `enable_shrink` it is collective, and masks the ranks that do not call it.
        """
        if self._decode and self.enable_shrink:
            self._decode.call_roll()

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
        """Collective: sends each token to its experts, with no wait on the host.

        `x` is BF16 `[tokens, hidden]`, and `topk_idx` int64 `[tokens, topk]`. It returns the rows
        as `[local experts, ranks * max tokens, hidden]` (with FP8, paired with their scales), each
        expert's int32 count of valid rows, the handle, the event, and with `return_recv_hook` the
        hook that receives.

        Raises `InvalidError` if there are too many tokens, `num_rdma_bytes` is too small, or
        `use_ue8m0` lacks `round_scale`; and `NotImplementedError` for
        `dispatch_wait_recv_cost_stats`.
        """
        # As `collective` does, whose wrapper would cost a twentieth of the call.
        try:
            if dispatch_wait_recv_cost_stats is not None:
                raise unsupported("dispatch_wait_recv_cost_stats; the inspector times waits")
            format: Format = "bf16"
            if use_fp8:
                if use_ue8m0 and not round_scale:
                    raise InvalidError("use_ue8m0 needs round_scale")
                format = "fp8-ue8m0" if use_ue8m0 else "fp8-power-of-two" if round_scale else "fp8"
            rows, counts, handle, hook = (self._decode or self._require_decode()).dispatch(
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
        """Collective: sums the outputs of each token's experts, times their weights.

        `x` is BF16 in the shape of the dispatch's rows, and `topk_weights` float32
        `[tokens, topk]`. It returns the sums as BF16 `[tokens, hidden]` (in `out`, if given), the
        event, and with `return_recv_hook` the hook that receives.

        Raises `InvalidError` for `zero_copy` without `get_next_low_latency_combine_buffer`, and
        `NotImplementedError` for `combine_wait_recv_cost_stats`.
        """
        try:
            if combine_wait_recv_cost_stats is not None:
                raise unsupported("combine_wait_recv_cost_stats; the inspector times waits")
            y, hook = (self._decode or self._require_decode()).combine(
                x, topk_idx, topk_weights, handle, zero_copy, return_recv_hook, out
            )
        except BaseException as error:
            self._comm.abort(describe(error))
            raise
        return y, self.capture() if async_finish else NO_EVENT, hook

    def get_next_low_latency_combine_buffer(self, handle: object) -> Tensor:
        """Returns the tensor for the experts' outputs, which a combine with `zero_copy` reads.

        Raises `InvalidError` unless `handle` is from this `Buffer`'s `low_latency_dispatch`.
        """
        return self._require_decode().outputs(handle)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """With `mask`, leaves a rank out of this rank's later low-latency calls, until `admit`.

        Raises `InvalidError` if the `Buffer` lacks `enable_shrink` or the rank to mask is not one
        of the others, and `NotImplementedError` for unmasking a masked rank.
        """
        if mask:
            self._require_decode().mask(rank_to_mask)
        elif self._require_decode().masked()[rank_to_mask]:
            raise unsupported(UNMASKING)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Fills `mask_status` with 1 for each rank that is masked, and 0 for the others.

        Raises `InvalidError` unless it is int32 `[ranks]`.
        """
        self._require_prefill().launcher.check_exact(
            "mask_status", mask_status, torch.int32, (self.group_size,)
        )
        mask_status.copy_(self._require_decode().masked())

    def low_latency_clean_mask_buffer(self) -> None:
        """Checks that no rank is masked, since masks cannot be cleared.

        Raises `NotImplementedError` if one is.
        """
        if self._require_decode().masked().any():
            raise unsupported(UNMASKING)

    def _require_prefill(self) -> Prefill:
        if self._prefill is None:
            raise InvalidError("the Buffer has been destroyed")
        return self._prefill

    def _require_decode(self) -> Decode:
        self._require_prefill()
        if self._decode is None:
            raise InvalidError("this call needs a Buffer with low_latency_mode=True")
        return self._decode
