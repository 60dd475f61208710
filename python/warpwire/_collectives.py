"""Collectives, and sends and receives."""

import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, Literal, TypeAlias

from . import _native
from ._call import Call
from ._dtypes import DTYPES, INTEGERS, NUMBERS
from ._errors import InvalidError
from ._native import Request
from ._operands import Operand
from ._resource import DevCommResource
from ._settings import milliseconds

Op: TypeAlias = Literal["sum", "avg", "min", "max", "product", "and", "or", "xor"]
Algorithm: TypeAlias = Literal[
    "low_latency", "one_hop", "two_hops", "hierarchical", "copy_engines", "multimem"
]

NOTHING = (0, 0)
BYTES = ("uint8", "uint8")


def wire_dtype(dtype: str) -> tuple[str, str]:
    """Returns the type that the kernels move a `dtype` as, and the type that ranks compare."""
    return dtype if dtype in NUMBERS else "uint8", dtype


def checked_splits(
    name: str, given: Sequence[int] | None, shape: Sequence[int], ranks: int
) -> list[int]:
    """Returns how many rows of the array called `name` are for each rank; by default, as many."""
    rows = shape[0] if shape else 1
    splits = [rows // ranks] * ranks if given is None else list(given)
    if len(splits) != ranks or min(splits) < 0 or sum(splits) != rows:
        raise InvalidError(
            f"{name}_splits is {given}, and should divide the {rows} rows of {name} "
            f"among {ranks} ranks"
        )
    return splits


def factor_by_value(factor: Any, dtype: str) -> float:
    """Returns a number as a factor for elements of `dtype`: an `int` if those are integers."""
    if dtype not in INTEGERS:
        return float(factor)
    values = 1 << 8 * DTYPES[dtype].size
    least = -values // 2 if DTYPES[dtype].kind == "i" else 0
    if not least <= factor < least + values or factor != int(factor):
        raise InvalidError(f"the factor is {factor}, which is no {dtype}")
    return int(factor)


class Collectives(DevCommResource[_native.Collectives]):
    """NCCL's collectives among all ranks, and sends and receives between any two.

    Outputs come before inputs, unlike in NCCL, and may be the same memory. With R ranks, an array
    "of R parts" has R equal ones, one after another. A call that is refused poisons the object, and
    ends the peers' waits.

    Raises, besides what each method lists: `InvalidError` at once if an array or stream is on
    another device, an output is read-only, the arrays' types or sizes do not match, or they overlap
    other than in place. A call in flight fails with `MismatchError` if the ranks disagree on it,
    `DeadlineError` if a peer is late, `PeerFailedError` if one has failed or left, and
    `AbortedError` after an abort. The next synchronisation, `check` or call raises that.
    """

    def all_reduce(
        self, output: Any, input: Any, op: Op = "sum", *, factor: Any = None, stream: object = None
    ) -> None:
        """Reduces every rank's `input` into `output` on every rank, like `ncclAllReduce`.

        All ranks get the same bits. With a `factor`, a sum multiplies this rank's input by that
        first, like `ncclRedOpCreatePreMulSum`. It is a number, which is rounded to the input's
        type, or an array of one element of that type, which is read when the call runs. All ranks
        give a factor, or none does.

        Raises `InvalidError` if `op` is unknown, or it or `factor` does not suit the type.
        """
        self._run("all_reduce", output, input, stream, op=op, factor=factor)

    def reduce(
        self,
        output: Any,
        input: Any,
        root: int,
        op: Op = "sum",
        *,
        factor: Any = None,
        stream: object = None,
    ) -> None:
        """Reduces every rank's `input` into `output` on `root`, like `ncclReduce`.

        The other ranks' `output` is ignored, and can be `None`.

        Raises as `all_reduce` does, and `InvalidError` if `root` is out of range.
        """
        self._run("reduce", output, input, stream, op=op, root=root, factor=factor)

    def reduce_scatter(
        self, output: Any, input: Any, op: Op = "sum", *, factor: Any = None, stream: object = None
    ) -> None:
        """Reduces part `r` of every `input` into `output` on rank `r`, like `ncclReduceScatter`.

        Raises as `all_reduce` does, and `InvalidError` unless `input` has R parts of `output`'s
        size.
        """
        self._run("reduce_scatter", output, input, stream, op=op, factor=factor)

    def all_gather(self, output: Any, input: Any, *, stream: object = None) -> None:
        """Copies rank `r`'s `input` into part `r` of every `output`, like `ncclAllGather`.

        Raises `InvalidError` unless `output` has R parts of `input`'s size.
        """
        self._run("all_gather", output, input, stream)

    def gather(self, output: Any, input: Any, root: int, *, stream: object = None) -> None:
        """Copies rank `r`'s `input` into part `r` of `output` on `root`, like `ncclGather`.

        The other ranks' `output` is ignored, and can be `None`.

        Raises `InvalidError` if `root` is out of range, or its `output` is not R times the size of
        `input`.
        """
        self._run("gather", output, input, stream, root=root)

    def scatter(self, output: Any, input: Any, root: int, *, stream: object = None) -> None:
        """Copies part `r` of `root`'s `input` into `output` on rank `r`, like `ncclScatter`.

        The other ranks' `input` is ignored, and can be `None`.

        Raises `InvalidError` if `root` is out of range, or its `input` is not R times the size of
        `output`.
        """
        self._run("scatter", output, input, stream, root=root)

    def broadcast(self, data: Any, root: int, *, stream: object = None) -> None:
        """Copies `root`'s `data` into every other rank's, like `ncclBroadcast` in place.

        Raises `InvalidError` if `root` is out of range.
        """
        with Call(self._comm, stream, self.abort) as call:
            call.add_to_ledger()
            operand = (call.reads if root == self._comm.rank else call.writes)("data", data)
            ready, options = call.stream(), (wire_dtype(operand.dtype), "sum", root)
            self._raw.run(ready, Request("broadcast", (operand.place, operand.place), options))

    def all_to_all(
        self,
        output: Any,
        input: Any,
        output_splits: Sequence[int] | None = None,
        input_splits: Sequence[int] | None = None,
        *,
        stream: object = None,
    ) -> None:
        """Sends part `r` of `input` to rank `r`, and receives part `r` of `output` from it.

        It is like `ncclAlltoAll`, or with splits like torch's `all_to_all_single`. Splits count
        rows of the first axis. An array without splits has R parts. All ranks give some splits, or
        none does.

        Raises `InvalidError` if an array does not divide among the ranks, evenly or by its splits.
        """
        if output_splits is None and input_splits is None:
            self._run("all_to_all", output, input, stream)
            return
        with Call(self._comm, stream, self.abort) as call:
            call.add_to_ledger()
            to, source = call.writes("output", output), call.reads("input", input)
            to.expect(source.dtype)
            splits = [
                self._splits("output", output_splits, to),
                self._splits("input", input_splits, source),
            ]
            ready = call.stream()
            self._raw.all_to_all_uneven(
                ready, (to.place, source.place), wire_dtype(source.dtype), splits
            )

    def barrier(self, *, stream: object = None) -> None:
        """Blocks the stream until every rank's stream has come this far.

        It is like `nvshmemx_sync_all_on_stream`. To complete puts too, use `Rma.barrier`.

        Raises only the errors that the class lists.
        """
        with Call(self._comm, stream, self.abort) as call:
            call.add_to_ledger()
            call.awaits_peers()
            self._raw.run(call.stream(), Request("barrier", (NOTHING, NOTHING), (BYTES, "sum", 0)))

    def send(self, data: Any, peer: int, *, tag: int = 0, stream: object = None) -> None:
        """Sends `data` to `peer` after the earlier messages to it, like `ncclSend`.

        A long message blocks the stream until it is received.

        Raises `InvalidError` if `peer` is out of range.
        """
        self.batch(sends=[(data, peer)], tag=tag, stream=stream)

    def recv(self, data: Any, peer: int, *, tag: int = 0, stream: object = None) -> None:
        """Receives the next message from `peer` into `data`, like `ncclRecv`.

        Raises `InvalidError` if `peer` is out of range. It fails with `MismatchError` if the
        message has another type, length or tag.
        """
        self.batch(receives=[(data, peer)], tag=tag, stream=stream)

    def batch(
        self,
        *,
        sends: Iterable[tuple[Any, int]] = (),
        receives: Iterable[tuple[Any, int]] = (),
        tag: int = 0,
        stream: object = None,
    ) -> None:
        """Runs sends and receives together, so that none blocks another.

        It is like `ncclSend` and `ncclRecv` between `ncclGroupStart` and `ncclGroupEnd`. Each item
        is an array and its peer.

        Raises as `send` and `recv` do.
        """
        transfers = [(False, data, peer, tag) for data, peer in receives]
        self._transfer(transfers + [(True, data, peer, tag) for data, peer in sends], stream)

    def set_timeout(self, timeout: float | timedelta) -> None:
        """Sets the deadline of each wait in this rank's later calls. NCCL has no equivalent.

        Raises `InvalidError` unless it is above zero, and at most a year or infinite.
        """
        self._raw.set_timeout(milliseconds(timeout))

    def _transfer(
        self, transfers: Sequence[tuple[bool, Any, int, int]], stream: object = None
    ) -> None:
        """Enqueues a batch, in which each transfer is (sends, array, peer, tag)."""
        with Call(self._comm, stream, self.abort) as call:
            if transfers:
                call.add_to_ledger([(sends, peer) for sends, _, peer, _ in transfers])
            operands = [
                call.reads(f"the array for {peer}", data)
                if sends
                else call.writes(f"the array from {peer}", data)
                for sends, data, peer, _ in transfers
            ]
            ready = call.stream()
            listed = [
                (sends, one.place, wire_dtype(one.dtype), peer, str(operator.index(tag)))
                for (sends, _, peer, tag), one in zip(transfers, operands, strict=True)
            ]
            self._raw.batch(ready, listed)

    def _run(
        self,
        name: str,
        output: Any,
        input: Any,
        stream: object,
        op: str | None = None,
        root: int = 0,
        reduced_as: str | None = None,
        factor: Any = None,
    ) -> None:
        """Enqueues a collective. `reduced_as` is the type to reduce in, if not the array's own."""
        with Call(self._comm, stream, self.abort) as call:
            call.add_to_ledger()
            not_root = root != self._comm.rank
            root_only = {"reduce": "output", "gather": "output", "scatter": "input"}.get(name)
            to = None if not_root and root_only == "output" else call.writes("output", output)
            source = None if not_root and root_only == "input" else call.reads("input", input)
            either = source or to
            assert either
            if to and source:
                to.expect(source.dtype)
            own = either.dtype
            dtype = wire_dtype(own) if op is None else (reduced_as or own, own)
            array = None
            if isinstance(factor, numbers.Real):
                factor = factor_by_value(factor, dtype[0])
            elif factor is not None:
                (array := call.reads("factor", factor)).expect(dtype[0])
            ready = call.stream()
            places = (to.place if to else NOTHING, source.place if source else NOTHING)
            options = dtype, op or "sum", root
            self._raw.run(ready, Request(name, places, options, array.place if array else factor))

    def _splits(self, name: str, given: Sequence[int] | None, operand: Operand) -> list[int]:
        splits = checked_splits(name, given, operand.shape, self._comm.size)
        width = math.prod(operand.shape[1:]) * (1 if operand.dtype in NUMBERS else operand.itemsize)
        return [count * width for count in splits]
