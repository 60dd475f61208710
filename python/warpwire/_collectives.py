"""All-reduce and its kin, and sends and receives."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

from . import _native
from ._call import Call
from ._dtypes import DTYPES
from ._errors import InvalidError
from ._operands import Operand
from ._resource import Exchange

Op: TypeAlias = Literal["sum", "avg", "min", "max", "product"]

NUMBERS = {name for name, dtype in DTYPES.items() if dtype.rust and dtype.rust != "E4m3"}
NOTHING = (0, 0)
BYTES = ("uint8", "uint8")


def moved_as(operand: Operand) -> tuple[str, str]:
    """What the kernels take its elements for, and the type that ranks compare."""
    return operand.dtype if operand.dtype in NUMBERS else "uint8", operand.dtype


class Collectives(Exchange[_native.Collectives]):
    """Collectives among all ranks, and sends and receives between any two.

    Outputs come before inputs, and may be the same memory. With R ranks, an array "of R parts" has
    R equal ones, one after another. A call that is refused poisons it, and ends the peers' waits.
    """

    def all_reduce(self, output: Any, input: Any, op: Op = "sum", *, stream: object = None) -> None:
        """Fills `output` with the reduction of all ranks' `input`s. All get the same bits."""
        self._run("all_reduce", output, input, stream, op=op)

    def reduce(
        self, output: Any, input: Any, root: int, op: Op = "sum", *, stream: object = None
    ) -> None:
        """The same on `root` alone. The other ranks' `output` can be `None`."""
        self._run("reduce", output, input, stream, op=op, root=root)

    def reduce_scatter(
        self, output: Any, input: Any, op: Op = "sum", *, stream: object = None
    ) -> None:
        """`input` has R parts. Fills `output` with the reduction of this rank's parts."""
        self._run("reduce_scatter", output, input, stream, op=op)

    def all_gather(self, output: Any, input: Any, *, stream: object = None) -> None:
        """Fills the R parts of `output` with all ranks' `input`s."""
        self._run("all_gather", output, input, stream)

    def gather(self, output: Any, input: Any, root: int, *, stream: object = None) -> None:
        """The same on `root` alone. The other ranks' `output` can be `None`."""
        self._run("gather", output, input, stream, root=root)

    def scatter(self, output: Any, input: Any, root: int, *, stream: object = None) -> None:
        """Fills `output` with this rank's part of `root`'s `input`. The others' can be `None`."""
        self._run("scatter", output, input, stream, root=root)

    def broadcast(self, data: Any, root: int, *, stream: object = None) -> None:
        """Fills `data` with `root`'s."""
        with Call(self._comm, stream, self.abort) as call:
            call.counts()
            operand = (call.reads if root == self._comm.rank else call.writes)("data", data)
            ready, options = call.stream(), (moved_as(operand), "sum", root)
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
        """Part `r` of `output` is what rank `r` had for this one.

        Splits count rows of the first axis. A side that has none has R parts. All ranks give some
        splits, or none does.
        """
        if output_splits is None and input_splits is None:
            self._run("all_to_all", output, input, stream)
            return
        with Call(self._comm, stream, self.abort) as call:
            call.counts()
            to, source = call.writes("output", output), call.reads("input", input)
            to.expect(source.dtype)
            splits = [
                self._splits("output_splits", output_splits, to),
                self._splits("input_splits", input_splits, source),
            ]
            ready = call.stream()
            self._raw.all_to_all_uneven(ready, (to.place, source.place), moved_as(source), splits)

    def barrier(self, *, stream: object = None) -> None:
        """Holds the stream until every rank's has come this far."""
        with Call(self._comm, stream, self.abort) as call:
            call.counts()
            call.awaits_peers()
            self._raw.run(call.stream(), "barrier", (NOTHING, NOTHING), (BYTES, "sum", 0))

    def send(self, data: Any, peer: int, *, tag: int = 0, stream: object = None) -> None:
        """Sends `data` to `peer`, in order. A long message waits until it is received."""
        self.batch(sends=[(data, peer)], tag=tag, stream=stream)

    def recv(self, data: Any, peer: int, *, tag: int = 0, stream: object = None) -> None:
        """Fills `data` with the next message from `peer`: one of the same type, length and tag."""
        self.batch(receives=[(data, peer)], tag=tag, stream=stream)

    def batch(
        self,
        *,
        sends: Iterable[tuple[Any, int]] = (),
        receives: Iterable[tuple[Any, int]] = (),
        tag: int = 0,
        stream: object = None,
    ) -> None:
        """Runs sends and receives together, so that none blocks another. Each names its peer."""
        transfers = [(False, data, peer, tag) for data, peer in receives]
        self._transfer(transfers + [(True, data, peer, tag) for data, peer in sends], stream)

    def _transfer(
        self, transfers: Sequence[tuple[bool, Any, int, int]], stream: object = None
    ) -> None:
        """Each is whether it sends, its array, its peer and its tag."""
        with Call(self._comm, stream, self.abort) as call:
            if transfers:
                call.counts([(sends, peer) for sends, _, peer, _ in transfers])
            operands = [
                call.reads(f"the array for {peer}", data)
                if sends
                else call.writes(f"the array from {peer}", data)
                for sends, data, peer, _ in transfers
            ]
            ready = call.stream()
            listed = [
                (sends, one.place, moved_as(one), peer, str(operator.index(tag)))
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
        """`reduced_as` is a type that the kernels reduce, of which the elements are made."""
        with Call(self._comm, stream, self.abort) as call:
            call.counts()
            away = root != self._comm.rank
            spared = {"reduce": "output", "gather": "output", "scatter": "input"}.get(name)
            to = None if away and spared == "output" else call.writes("output", output)
            source = None if away and spared == "input" else call.reads("input", input)
            either = source or to
            assert either
            if to and source:
                to.expect(source.dtype)
            ready = call.stream()
            places = (to.place if to else NOTHING, source.place if source else NOTHING)
            dtype = moved_as(either) if op is None else (reduced_as or either.dtype, either.dtype)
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
