"""Moving rows along a routing, for the normal calls of `Buffer` and for `ElasticBuffer`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from .. import _native
from .._communicator import Communicator
from .._errors import InvalidError
from .._moe import Shape
from ._launcher import KernelLauncher
from ._results import GRAIN, LEAST_BYTES, ResultPool

#: Rows, or FP8 rows and their scales.
Rows: TypeAlias = Tensor | tuple[Tensor, Tensor]
Bias: TypeAlias = Tensor | tuple[Tensor, Tensor] | None


@dataclass
class Routing:
    """Where one batch of tokens goes. It holds no rows."""

    mover: Mover
    exchange: _native.Prefill
    native: _native.Routing
    #: What the kernels read.
    tensors: tuple[Tensor, ...]
    tokens: int
    #: How many rows a dispatch returns.
    rows: int
    topk: int


def span(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.numel()


def parts_of(x: Rows) -> dict[str, Tensor]:
    """Returns the tensors of `x`, under the names that errors show."""
    if not isinstance(x, tuple):
        return {"x": x}
    if len(x) != 2:
        raise InvalidError(f"x is a tuple of {len(x)}, and should be rows and their scales")
    return {"x[0]": x[0], "x[1]": x[1]}


class Mover:
    def __init__(self, comm: Communicator, result_bytes: int) -> None:
        """Collective. The first exchange allocates the least `result_bytes` of any rank."""
        self.launcher = KernelLauncher(comm)
        self.collectives = comm.collectives(sms=1, staging_bytes=comm.size << 12)
        first = min(
            peer for peer in range(comm.size) if comm.route(peer) == "direct" or peer == comm.rank
        )
        parts = comm.all_gather(b"%d %d %d" % (first, comm.sms, result_bytes))
        firsts, sms, sizes = zip(*(map(int, part.split()) for part in parts), strict=True)
        #: For each rank, the first rank of its host.
        self.hosts: tuple[int, ...] = firsts
        #: The most SMs that a call can use.
        self.sms: int = min(sms)
        shares_hosts = comm._gpu is not None and len(set(firsts)) < comm.size
        self._pool_bytes: int = min(sizes) // GRAIN * GRAIN if shares_hosts else 0
        self._pool: ResultPool | None = None

    def exchange(self, shape: Shape, sms: int) -> _native.Prefill:
        """Collective: allocates the memory for batches of `shape`."""
        comm = self.launcher.comm
        if comm._gpu is not None and torch.cuda.is_current_stream_capturing():
            raise InvalidError(
                f"the first dispatch with {shape} allocates memory, and so cannot be captured; "
                "make it once before the capture"
            )
        exchange = _native.Prefill(comm._raw, shape, sms)
        if self._pool is None and self._pool_bytes >= LEAST_BYTES:
            self._pool = ResultPool(comm, self._pool_bytes)
        return exchange

    def close(self) -> None:
        self._pool = None

    def dispatch(self, routing: Routing, name: str, x: Tensor, zeroes: bool = False) -> Tensor:
        x, pool = self.launcher.check(name, x, None, 2), self._pool
        if len(x) != routing.tokens:
            raise InvalidError(f"{name} has {len(x)} tokens, and should have {routing.tokens}")
        rows = pool.empty(routing.rows, x) if pool else x.new_empty(routing.rows, x.shape[1])
        row = str(x.dtype), x.shape[1] * x.element_size()
        ends = (x.data_ptr(), x.nbytes), (rows.data_ptr(), rows.nbytes)
        stream, window = self.launcher.stream(), pool.window if pool else None
        routing.exchange.dispatch(stream, routing.native, row, ends, (window, zeroes))
        self.launcher.finish(stream, x, rows, routing.tensors)
        return rows

    def biases(self, bias: Bias, shape: tuple[int, int]) -> list[Tensor]:
        given = bias if isinstance(bias, tuple) else (bias,)
        check = self.launcher.check_exact
        return [check("bias", one, torch.bfloat16, shape) for one in given if one is not None]

    def combine(self, routing: Routing, x: Tensor, biases: Sequence[Tensor] = ()) -> Tensor:
        y, stream = x.new_empty(routing.tokens, x.shape[1]), self.launcher.stream()
        ends, terms = (span(x), span(y)), [span(bias) for bias in biases]
        routing.exchange.combine(stream, routing.native, x.shape[1], ends, terms)
        self.launcher.finish(stream, x, y, biases, routing.tensors)
        return y

    def dispatch_weights(self, routing: Routing, weights: Tensor, shape: tuple[int, ...]) -> Tensor:
        sent = routing.tokens, routing.topk
        weights = self.launcher.check_exact("topk_weights", weights, torch.float32, sent)
        return self._move_weights(routing, False, weights, weights.new_zeros(shape))

    def combine_weights(self, routing: Routing, weights: Tensor, shape: tuple[int, ...]) -> Tensor:
        weights = self.launcher.check_exact("topk_weights", weights, torch.float32, shape)
        sums = weights.new_empty(routing.tokens, routing.topk)
        return self._move_weights(routing, True, weights, sums)

    def _move_weights(self, routing: Routing, back: bool, source: Tensor, to: Tensor) -> Tensor:
        stream = self.launcher.stream()
        routing.exchange.move_weights(stream, routing.native, back, (span(source), span(to)))
        self.launcher.finish(stream, source, to, routing.tensors)
        return to

    def own(self, handle: object, kind: type) -> Routing:
        routing = getattr(handle, "_routing", None) if isinstance(handle, kind) else None
        if not isinstance(routing, Routing) or routing.mover is not self:
            raise InvalidError("handle is not from this buffer's dispatch")
        return routing
