"""DeepEP V2's `ElasticBuffer`: its arguments and its results."""

from __future__ import annotations

import collections
import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._errors import InvalidError
from .._moe import experts_of
from .._settings import Options
from ._base import Base, collective, unsupported
from ._connect import TIMEOUT_SECONDS, connect
from ._events import EventHandle, EventOverlap
from ._index import EPHandle, Plan, Router
from ._results import pool_bytes
from ._rows import Bias, Mover, Rows, parts_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

#: The SMs of a call by default: beside other kernels, and otherwise.
OVERLAPPING_SMS, EXCLUSIVE_SMS = 16, 32
#: What `num_allocated_qps` says by default. Callers only compare it.
QUEUE_PAIRS = 129
#: The prefixes of DeepEP's methods that are not for MoE.
OTHER_METHODS = "engram_", "pp_", "agrs_", "all_gather", "create_agrs_", "destroy_agrs_"


class ElasticBuffer(Base):
    """The all-to-all of mixture-of-experts layers, among the ranks of a torch group.

    It and its methods stand in for those of the same names in DeepEP's V2 interface. It runs on the
    current CUDA device, or without one on the emulator, with CPU tensors. Its results are the same
    on every run, whatever `deterministic` says.

    Raises, besides what each method lists: `InvalidError` if a tensor has the wrong device, type or
    shape, a handle is another buffer's, or the buffer has been destroyed. A dispatch or combine
    fails with `MismatchError` if the host finds that the ranks disagree on it, `KernelError` if a
    kernel does or an expert's id is out of range, `DeadlineError` if a peer is late, and
    `PeerFailedError` if one has failed or left; on a GPU, a later call may be the one to raise
    that. An error in a dispatch or combine ends the buffer on all ranks.
    """

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = TIMEOUT_SECONDS,
        explicitly_destroy: bool = False,
        **options: Unpack[Options],
    ) -> None:
        """Collective: connects the ranks of `group`.

        After DeepEP's arguments, it takes those of `warpwire.Options`.

        Raises as `warpwire.Communicator.connect` does; `InvalidError` if a size is negative;
        `MismatchError` if the ranks differ in a size or an `allow_` argument; and
        `NotImplementedError` for `num_cpu_bytes`.
        """
        if num_gpu_timeout_secs != TIMEOUT_SECONDS:
            options.setdefault("timeout", num_gpu_timeout_secs)
        super().__init__(connect(group, None, options))
        self.group, self.rank_idx, self.num_ranks = group, self._comm.rank, self._comm.size
        self.num_max_tokens_per_rank, self.deterministic = num_max_tokens_per_rank, deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or QUEUE_PAIRS
        self.explicitly_destroy = explicitly_destroy
        self._parts: tuple[Mover, Router] | None = None
        self._build(num_bytes, num_cpu_bytes, (hidden, num_topk, use_fp8_dispatch))

    @collective
    def _build(self, size: int | None, cpu_size: int, rows: tuple[int, int, bool]) -> None:
        if cpu_size:
            raise unsupported("num_cpu_bytes, which is for Engram")
        tokens = self.num_max_tokens_per_rank
        hint = self.get_buffer_size_hint(self.group, tokens, *rows)
        self.num_bytes = hint if size is None else size
        self._comm._agree(
            "ElasticBuffer",
            num_max_tokens_per_rank=tokens,
            hidden=rows[0],
            allow_hybrid_mode=bool(self.allow_hybrid_mode),
            allow_multiple_reduction=bool(self.allow_multiple_reduction),
            prefer_overlap_with_compute=bool(self.prefer_overlap_with_compute),
        )
        mover = Mover(self._comm, int(self.num_bytes))
        hosts, ranks = collections.Counter(mover.hosts), self.num_ranks
        self.num_rdma_ranks, self.num_nvlink_ranks = len(hosts), hosts[mover.hosts[self.rank_idx]]
        each = ranks // len(hosts)
        regular = all(first == rank - rank % each for rank, first in enumerate(mover.hosts))
        regular = regular and each * len(hosts) == ranks
        self.num_scaleup_ranks = each if regular and self.allow_hybrid_mode else ranks
        self.num_scaleout_ranks = ranks // self.num_scaleup_ranks
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(
            self.rank_idx, self.num_scaleup_ranks
        )
        self._parts = mover, Router(mover, tokens, rows[0], self.num_scaleup_ranks)

    def _release(self) -> None:
        if self._parts:
            self._parts[0].close()
        self._parts = None

    def _require(self) -> tuple[Mover, Router]:
        if self._parts is None:
            raise InvalidError("the ElasticBuffer has been destroyed")
        return self._parts

    def __getattr__(self, name: str) -> Any:
        why = ": warpwire.deep_ep has only its MoE calls" if name.startswith(OTHER_METHODS) else ""
        raise AttributeError(f"ElasticBuffer has no attribute {name!r}{why}")

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """Returns the `num_bytes` in which peers can write the results of a full batch.

        It involves no other rank. A `num_topk` of 0 counts as 8.

        Raises `InvalidError` if a size is negative.
        """
        sizes = {"num_max_tokens_per_rank": num_max_tokens_per_rank, "hidden": hidden}
        for name, size in (sizes | {"num_topk": num_topk}).items():
            at_least(name, size, 0)
        row_bytes = hidden if use_fp8_dispatch else 2 * hidden
        return pool_bytes(num_max_tokens_per_rank, num_topk or 8, row_bytes)

    @staticmethod
    def capture() -> EventHandle:
        """Records an event in the current stream and returns it, for use as a `previous_event`."""
        return EventHandle()

    def get_physical_domain_size(self) -> tuple[int, int]:
        """Returns the number of hosts, and of the ranks on this one."""
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        """Returns the number of hosts and of the ranks on each.

        Without `allow_hybrid_mode`, or unless the hosts are equal runs of ranks, all count as one.
        """
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        """Returns the SMs of a dispatch without `num_sms`. The arguments do not change them."""
        wanted = OVERLAPPING_SMS if self.prefer_overlap_with_compute else EXCLUSIVE_SMS
        return min(wanted, self._require()[0].sms)

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """Returns 1: a call uses one context, whatever its `num_qps`."""
        return 1

    @collective
    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """Collective: holds the current stream until every rank's has reached the call.

        With `with_cpu_sync`, this thread waits too.
        """
        mover = self._require()[0]
        if use_comm_stream and self._comm_stream:
            torch.cuda.current_stream().wait_stream(self._comm_stream.stream)
        word = torch.zeros(1, dtype=torch.int32, device=mover.launcher.device)
        mover.collectives.all_reduce(word, word)
        if with_cpu_sync or mover.launcher.emulated:
            mover.launcher.stream().synchronize()

    @collective
    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Any, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """Collective: sends each token once to every rank that has one of its experts.

        `x` is `[tokens, hidden]`, or a pair of FP8 rows and their scales. `topk_idx` is int64 and
        `topk_weights` float32, both `[tokens, topk]`. A `handle` takes the place of `topk_idx`.

        It returns the received rows in the form of `x`, their local ids, their weights if any were
        given, the handle and the event. With `do_expand` each expert has its own rows, there are no
        ids, and a row has one weight.

        Raises `InvalidError` unless there is either `topk_idx` with `num_experts`, or a handle that
        agrees with the other arguments; for `do_zero_padding` without `do_expand`; for more tokens
        than `num_max_tokens_per_rank`; and for `do_cpu_sync` with a handle or in a capture.
        """
        (mover, _), parts = self._require(), parts_of(x)
        totals, zeroes = cumulative_local_expert_recv_stats, bool(do_zero_padding)
        if zeroes and not do_expand:
            raise InvalidError("do_zero_padding needs do_expand")
        if (handle is None) == (topk_idx is None):
            raise InvalidError("dispatch needs either topk_idx or a handle")
        given = {
            "num_experts": num_experts,
            "num_max_tokens_per_rank": num_max_tokens_per_rank,
            "expert_alignment": expert_alignment,
            "do_expand": bool(do_expand),
        }

        def work() -> tuple[Any, Tensor | None, Tensor | None, EPHandle]:
            if handle is None:
                plan = self._plan(given, num_sms, do_cpu_sync)
                name, first = next(iter(parts.items()))
                parts[name] = mover.launcher.check(name, first, None, 2)
                found, ids, weights = self._route(plan, parts[name], topk_idx, topk_weights, totals)
                found.topk_idx = found.topk_idx.clone() if do_handle_copy else found.topk_idx
                found._routing.tensors += (found.topk_idx,)
            else:
                self._check_cached(handle, given, num_sms, do_cpu_sync)
                found, (ids, weights) = handle, self._repeat(handle, topk_weights, totals)
            rows = [mover.dispatch(found._routing, *part, zeroes) for part in parts.items()]
            if len(rows) == 1:
                return rows[0], ids, weights, found
            scales = column_major(rows[1]) if use_tma_aligned_col_major_sf else rows[1]
            return (rows[0], scales), ids, weights, found

        inputs = x, topk_idx, topk_weights, totals, handle
        after = previous_event, previous_event_before_epilogue
        results, event = self._overlap(work, inputs, after, async_with_compute_stream)
        return (*results, event)

    def _plan(self, given: dict[str, Any], sms: int, exact: bool | None) -> Plan:
        most, alignment = given["num_max_tokens_per_rank"], given["expert_alignment"]
        most = self.num_max_tokens_per_rank if most is None else most
        plan = Plan(
            experts=at_least("num_experts", given["num_experts"], 1),
            max_tokens=at_least("num_max_tokens_per_rank", most, 1),
            alignment=at_least("expert_alignment", 1 if alignment is None else alignment, 1),
            sms=at_least("num_sms", sms, 0) or self.get_theoretical_num_sms(0, 0),
            expanded=given["do_expand"],
            exact=exact is None or bool(exact),
        )
        if plan.exact and self._comm._gpu is not None and torch.cuda.is_current_stream_capturing():
            raise InvalidError("a dispatch can be captured only with do_cpu_sync=False")
        return plan

    def _route(
        self, plan: Plan, x: Tensor, ids: Any, weights: Tensor | None, totals: Tensor | None
    ) -> tuple[EPHandle, Tensor | None, Tensor | None]:
        (mover, router), tokens = self._require(), len(x)
        ids = mover.launcher.check("topk_idx", ids, torch.int64, 2)
        if len(ids) != tokens:
            raise InvalidError(f"topk_idx has {len(ids)} tokens, and x has {tokens}")
        if tokens > plan.max_tokens:
            raise InvalidError(
                f"x has {tokens} tokens, and num_max_tokens_per_rank is {plan.max_tokens}"
            )
        sent = torch.zeros_like(ids, dtype=torch.float32) if weights is None else weights
        sent = mover.launcher.check_exact("topk_weights", sent, torch.float32, ids.shape)
        self._check_totals(totals, plan.experts)
        # A combine's rows are BF16, whatever these are.
        hidden = x.shape[1] * -(-x.element_size() // 2)
        exchange = router.exchange(plan, hidden, ids.shape[1])
        handle, recv_ids, recv_weights = router.route(exchange, plan, (ids, sent), totals)
        if recv_ids is not None:
            # Engines change the ids in place.
            handle._ids = recv_ids.clone()
            handle._routing.tensors += (handle._ids,)
        if not self.allow_multiple_reduction and (plan.expanded or self.num_rdma_ranks > 1):
            handle._apart = router.route_apart(plan, hidden, ids, sent)
            handle._routing.tensors += handle._apart.tensors
        return handle, recv_ids, None if weights is None else recv_weights

    def _check_totals(self, totals: Tensor | None, experts: int) -> None:
        name, launcher = "cumulative_local_expert_recv_stats", self._require()[0].launcher
        shape = (len(experts_of(experts, self.rank_idx, self.num_ranks)),)
        if totals is None:
            return
        if launcher.check_exact(name, totals, torch.int32, shape) is not totals:
            raise InvalidError(f"{name} should be contiguous")

    def _check_cached(
        self, handle: EPHandle, given: dict[str, Any], sms: int, exact: bool | None
    ) -> None:
        mover = self._require()[0]
        mover.own(handle, EPHandle)
        for name, value in given.items():
            if value is not None and value != (cached := getattr(handle, name)):
                raise InvalidError(f"{name} is {value}, and the handle's is {cached}")
        if exact:
            raise InvalidError("do_cpu_sync cannot be given with a handle")
        if at_least("num_sms", sms, 0) and sms < min(handle.num_sms, mover.sms):
            raise unsupported(f"num_sms below that of the handle's dispatch, {handle.num_sms}")

    def _repeat(
        self, handle: EPHandle, weights: Tensor | None, totals: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the ids and weights of a dispatch along `handle`."""
        self._check_totals(totals, handle.num_experts)
        if totals is not None:
            totals += handle.num_unaligned_recv_tokens_per_expert
        routing, ids = handle._routing, None if handle._ids is None else handle._ids.clone()
        if weights is None:
            return ids, None
        shape = (routing.rows,) if handle.do_expand else (routing.rows, routing.topk)
        return ids, routing.mover.dispatch_weights(routing, weights, shape)

    @collective
    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Collective: sends the rows of `x` back to their tokens' ranks, and sums them unweighted.

        `x` is BF16 `[rows, hidden]`, and `topk_weights` is laid out like those of the dispatch. It
        returns the sums plus `bias`, as `[tokens, hidden]`; `topk_weights` as `[tokens, topk]`, or
        `None`; and the event.

        Raises `InvalidError` if `x` does not have the rows that the dispatch delivered, and
        `NotImplementedError` for fewer `num_sms` than the dispatch had.
        """
        mover = self._require()[0]
        self._check_cached(handle, {}, num_sms, None)
        routing = handle._routing

        def work() -> tuple[Tensor, Tensor | None]:
            rows = mover.launcher.check("x", x, torch.bfloat16, 2)
            count, hidden = rows.shape
            # Otherwise only the kernel knows how many rows there must be.
            if handle._exact and count != routing.rows:
                raise InvalidError(f"x has {count} rows, and the dispatch delivered {routing.rows}")
            biases = mover.biases(bias, (routing.tokens, hidden))
            if handle._apart is None:
                y = mover.combine(routing, rows, biases)
            else:
                terms = mover.combine(handle._apart, rows).view(-1, routing.topk, hidden)
                y = sum_in_order([*biases, *terms.unbind(1)])
            if topk_weights is None:
                return y, None
            shape = (count,) if handle.do_expand else (count, routing.topk)
            return y, mover.combine_weights(routing, topk_weights, shape)

        inputs = x, handle, topk_weights, bias
        after = previous_event, previous_event_before_epilogue
        results, event = self._overlap(work, inputs, after, async_with_compute_stream)
        return (*results, event)


def at_least(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise InvalidError(f"{name} is {value}, and should be an integer of at least {least}")
    return operator.index(value)


def column_major(scales: Tensor) -> Tensor:
    """Returns `scales` with each column contiguous and aligned to 16 bytes, as TMA needs."""
    grain = max(1, 16 // scales.element_size())
    strides = 1, -(-len(scales) // grain) * grain
    return scales.new_empty_strided(scales.shape, strides).copy_(scales)


def sum_in_order(terms: list[Tensor]) -> Tensor:
    total = terms[0].detach().float()
    for term in terms[1:]:
        total += term.detach()
    return total.bfloat16()
