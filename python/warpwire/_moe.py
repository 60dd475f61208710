"""MoE decode, for arrays of any library."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from . import _native
from ._call import Call
from ._errors import InvalidError
from ._memory import Buffer
from ._resource import DevCommResource

if TYPE_CHECKING:
    from ._communicator import Communicator

Format: TypeAlias = Literal["bf16", "fp8", "fp8-power-of-two", "fp8-ue8m0"]


class Shape(NamedTuple):
    experts: int
    hidden: int
    topk: int
    max_tokens: int

    def scales(self, format: Format) -> int:
        """Returns how many 32-bit words of scales a row has."""
        return 0 if format == "bf16" else -(-self.hidden // (512 if format == "fp8-ue8m0" else 128))


def experts_of(experts: int, rank: int, ranks: int) -> range:
    share = -(-experts // ranks)
    return range(experts)[rank * share : (rank + 1) * share]


class Batch:
    """The rows that a dispatch delivers to this rank's experts, and the routing for `combine`.

    It stands for the results and the handle of DeepEP's `low_latency_dispatch`. `Moe.batch` makes
    one, and it can be reused.
    """

    #: [local experts, ranks * max_tokens, hidden]. Each expert's valid rows come first.
    rows: Buffer
    #: [local experts, scales of a row, ranks * max_tokens]; empty for BF16.
    scales: Buffer
    #: [local experts]: how many rows each has.
    counts: Buffer

    def __init__(self, moe: Moe, format: Format) -> None:
        comm, shape, experts = moe._comm, moe._shape, len(moe.local_experts)
        self._moe, self._plan = moe, moe._raw.plan(shape, format)
        capacity = comm.size * shape.max_tokens
        element = "bfloat16" if format == "bf16" else "float8_e4m3fn"
        scale = "uint32" if format == "fp8-ue8m0" else "float32"
        self.rows = comm.buffer((experts, capacity, shape.hidden), element)
        self.scales = comm.buffer((experts, shape.scales(format), capacity), scale)
        self._rest = comm.buffer(self._plan.rest_bytes() // 4, "int32")
        self.counts = self._rest[:experts]
        #: How many tokens the last dispatch sent.
        self._tokens: int | None = None


class Moe(DevCommResource[_native.Moe]):
    """The all-to-all of a mixture-of-experts layer for decoding, like DeepEP's low-latency calls.

    `dispatch` and `combine` are collective, and each is one kernel. Where a library has no
    bfloat16, pass its bits as uint16. A call that is refused poisons the `Moe`, and ends the peers'
    waits.

    Raises, besides what each method lists: `InvalidError` at once if an array has the wrong device,
    type or shape, or a batch is another `Moe`'s. A call in flight fails with `KernelError` if the
    ranks disagree on its shape, `DeadlineError` if a peer is late, `PeerFailedError` if one has
    failed or left, and `AbortedError` after an abort. The next synchronisation, `check` or call
    raises that.
    """

    #: The experts of this rank.
    local_experts: range

    def __init__(self, comm: Communicator, native: _native.Moe, shape: Shape) -> None:
        super().__init__(comm, native)
        self._shape = shape
        self.local_experts = experts_of(shape.experts, comm.rank, comm.size)

    def batch(self, format: Format = "bf16") -> Batch:
        """Allocates a `Batch` for dispatches that quantise their rows to `format`.

        Raises `InvalidError` if `format` is unknown or does not suit the shape, and
        `SystemCallError` if the memory cannot be allocated.
        """
        return Batch(self, format)

    def dispatch(self, batch: Batch, x: Any, topk_idx: Any, *, stream: object = None) -> None:
        """Sends each token of `x` to its experts, and receives this rank's rows into `batch`.

        It is like DeepEP's `low_latency_dispatch`. `x` is bfloat16 `[tokens, hidden]`, and
        `topk_idx` is int64 `[tokens, topk]`, where -1 selects no expert.

        Raises `InvalidError` if there are more than `max_tokens` tokens. It fails with
        `KernelError` if an expert's id is out of range.
        """
        with Call(self._comm, stream, self.abort) as call:
            call.add_to_ledger()
            self._check_owner(batch)
            rows, ids = call.reads("x", x), call.reads("topk_idx", topk_idx)
            tokens = rows.shape[0] if rows.shape else 0
            rows.expect("bfloat16", (tokens, self._shape.hidden))
            ids.expect("int64", (tokens, self._shape.topk))
            a, b, c = (call.writes("batch", one) for one in (batch.rows, batch.scales, batch._rest))
            ready = call.stream()
            addresses = (rows.address, ids.address, a.address, b.address, c.address, 0)
            self._raw.dispatch(ready, batch._plan, False, tokens, *addresses)
            batch._tokens = tokens

    def combine(
        self, y: Any, batch: Batch, outputs: Any, topk_weights: Any, *, stream: object = None
    ) -> None:
        """Returns the experts' `outputs` to their tokens' ranks, and sums them by weight into `y`.

        It is like DeepEP's `low_latency_combine`. `y` is bfloat16 `[tokens, hidden]`, `outputs` is
        bfloat16 in the shape of `batch.rows`, and `topk_weights` is float32 `[tokens, topk]`.

        Raises `InvalidError` if `batch` has not been dispatched.
        """
        with Call(self._comm, stream, self.abort) as call:
            call.add_to_ledger()
            self._check_owner(batch)
            if (tokens := batch._tokens) is None:
                raise InvalidError("batch has not been dispatched")
            to, rows = call.writes("y", y), call.reads("outputs", outputs)
            weights = call.reads("topk_weights", topk_weights)
            rest = call.reads("batch", batch._rest)
            to.expect("bfloat16", (tokens, self._shape.hidden))
            rows.expect("bfloat16", batch.rows.shape)
            weights.expect("float32", (tokens, self._shape.topk))
            ready = call.stream()
            addresses = rest.address, rows.address, weights.address, to.address
            self._raw.combine(ready, batch._plan, False, tokens, *addresses)

    def _check_owner(self, batch: Batch) -> None:
        if not isinstance(batch, Batch) or batch._moe is not self:
            raise InvalidError("batch is not one of this Moe's")
