"""Collectives, and sends and receives."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

from . import _native
from ._call import Call
from ._dtypes import DTYPES
from ._errors import InvalidError
from ._operands import Operand
from ._resource import DevCommResource

Op: TypeAlias = Literal["sum", "avg", "min", "max", "product"]

NUMBERS = {name for name, dtype in DTYPES.items() if dtype.rust and dtype.rust != "E4m3"}
NOTHING = (0, 0)
BYTES = ("uint8", "uint8")


def wire_dtype(operand: Operand) -> tuple[str, str]:
    """Returns the type that the kernels move its elements as, and the type that ranks compare."""
    return operand.dtype if operand.dtype in NUMBERS else "uint8", operand.dtype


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

    def all_reduce(self, output: Any, input: Any, op: Op = "sum", *, stream: object = None) -> None:
        """Reduces every rank's `input` into `output` on every rank, like `ncclAllReduce`.

        All ranks get the same bits.

        Raises `InvalidError` if `op` is unknown or the type cannot be reduced.
        """
        self._run("all_reduce", output, input, stream, op=op)

    def reduce(
        self, output: Any, input: Any, root: int, op: Op = "sum", *, stream: object = None
    ) -> None:
        """Reduces every rank's `input` into `output` on `root`, like `ncclReduce`.

        The other ranks' `output` is ignored, and can be `None`.

        Raises `InvalidError` if `root` is out of range, `op` is unknown or the type cannot be
        reduced.
        """
        self._run("reduce", output, input, stream, op=op, root=root)

    def reduce_scatter(
        self, output: Any, input: Any, op: Op = "sum", *, stream: object = None
    ) -> None:
        """Reduces part `r` of every `input` into `output` on rank `r`, like `ncclReduceScatter`.

        Raises `InvalidError` unless `input` has R parts of `output`'s size, `op` is known and the
        type can be reduced.
        """
        self._run("reduce_scatter", output, input, stream, op=op)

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
            ready, options = call.stream(), (wire_dtype(operand), "sum", root)
            self._raw.run(ready, "broadcast", (operand.place, operand.place), options)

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
                self._splits("output_splits", output_splits, to),
                self._splits("input_splits", input_splits, source),
            ]
            ready = call.stream()
            self._raw.all_to_all_uneven(ready, (to.place, source.place), wire_dtype(source), splits)

    def barrier(self, *, stream: object = None) -> None:
        """Blocks the stream until every rank's stream has come this far.

        It is like `nvshmemx_sync_all_on_stream`. To complete puts too, use `Rma.barrier`.

        Raises only the errors that the class lists.
        """
        with Call(self._comm, stream, self.abort) as call:
            call.add_to_ledger()
            call.awaits_peers()
            self._raw.run(call.stream(), "barrier", (NOTHING, NOTHING), (BYTES, "sum", 0))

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
                (sends, one.place, wire_dtype(one), peer, str(operator.index(tag)))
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
            ready = call.stream()
            places = (to.place if to else NOTHING, source.place if source else NOTHING)
            dtype = wire_dtype(either) if op is None else (reduced_as or either.dtype, either.dtype)
            self._raw.run(ready, name, places, (dtype, op or "sum", root))

    def _splits(self, name: str, given: Sequence[int] | None, operand: Operand) -> list[int]:
        ranks, rows = self._comm.size, operand.shape[0] if operand.shape else 1
        splits = [rows // ranks] * ranks if given is None else list(given)
        if len(splits) != ranks or min(splits) < 0 or sum(splits) != rows:
            raise InvalidError(
                f"{name} is {given}, and should divide the {rows} rows of {operand.name} "
                f"among {ranks} ranks"
            )
        width = operand.size // max(rows, 1) * (1 if operand.dtype in NUMBERS else operand.itemsize)
        return [count * width for count in splits]
