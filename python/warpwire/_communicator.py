"""The communicator: a group of ranks, each with its device."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from . import _dtypes, _fork, _native
from ._call import Call
from ._collectives import Collectives
from ._errors import Error, InvalidError, MismatchError, describe
from ._exit import abort_on_uncaught, leave_at_exit, notice_exit
from ._kernels import DevComm, Kernel
from ._ledger import leaving
from ._memory import Buffer, Window, extents, size_in_bytes
from ._moe import Moe, Shape
from ._resource import Resource
from ._rma import Rma
from ._settings import Options, Setting, resolve, settings_of
from ._store import StoreGather, address_towards_master
from ._stream import Stream, Streams
from ._watch import watching

if TYPE_CHECKING:
    from typing_extensions import Unpack


@contextlib.contextmanager
def telling_peers(meet: Callable[[], Communicator]) -> Iterator[None]:
    """If the block fails, this rank still meets the others, who have no other way to hear of it."""
    try:
        yield
    except Exception as mistake:
        with contextlib.suppress(Exception), meet() as comm:
            comm.abort(describe(mistake))
        raise


class Communicator:
    """One rank's handle to its group. Make one with a `from_` method, or with `connect`.

    All ranks make a *collective* call, in the same order and with the same arguments. Ctrl-C during
    one aborts the communicator, and so does an exception that leaves its `with` block. In a forked
    child its calls are refused, and closing or aborting it does nothing.
    """

    rank: int
    size: int
    #: "cpu" for the emulator, or "cuda:0" and so on.
    device: str
    #: This rank's share of the SMs. A kernel that waits can always have this many blocks.
    sms: int
    #: The deadline of waits and collective calls, in seconds.
    timeout: float

    def __init__(self, native: _native.Comm) -> None:
        self.rank, self.size, self._gpu, self.sms, self.timeout = native.facts()
        self.device = "cpu" if self._gpu is None else f"cuda:{self._gpu}"
        self._held: tuple[_native.Comm, Streams] | None = native, Streams(native, self._gpu)
        self._resources: weakref.WeakSet[Resource[Any]] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._aborted = self._inherited = False
        #: Whether its calls enter themselves in the ledger. A user that queues them does that.
        self._counts = True
        leave_at_exit(self)
        abort_on_uncaught(self)
        _fork.disown_in_children(self)

    @classmethod
    def from_env(cls, **options: Unpack[Options]) -> Communicator:
        """Joins the job of `warpwire run`, torchrun, mpirun or srun. Without one, it is alone."""
        with telling_peers(lambda: cls.from_env(device="cpu")):
            resolved = resolve(options)
        return cls(_native.join(resolved))

    @classmethod
    def from_store(
        cls, store: Any, rank: int, size: int, **options: Unpack[Options]
    ) -> Communicator:
        """Meets the other ranks in a `torch.distributed.Store`."""
        gather = StoreGather(store, rank, size)
        with watching(gather.check):
            return cls.connect(gather, rank, size, address=address_towards_master(), **options)

    @classmethod
    def from_group(cls, group: Any = None, **options: Unpack[Options]) -> Communicator:
        """Has the ranks of a torch process group of any backend; by default, of the world."""
        import torch.distributed as dist

        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise InvalidError("group is no process group of which this rank is a member")

        def gather(part: bytes, _: float) -> list[bytes]:
            parts = [b""] * group.size()
            dist.all_gather_object(parts, part, group)
            return parts

        address = address_towards_master()
        with watching(getattr(group, "_check_members", None)):
            return cls.connect(gather, group.rank(), group.size(), address=address, **options)

    @classmethod
    def connect(
        cls,
        all_gather: Callable[[bytes, float], Sequence[bytes]],
        rank: int,
        size: int,
        *,
        address: str | None = None,
        **options: Unpack[Options],
    ) -> Communicator:
        """Meets the other ranks through `all_gather(part, timeout)`, which gives all ranks' parts.

        Other machines reach this one at the IP `address`, or else by its host name.
        """
        known = ipaddress.ip_address(address) if address else None
        with telling_peers(
            lambda: cls.connect(all_gather, rank, size, address=address, device="cpu")
        ):
            resolved = resolve(options)
        return cls(_native.connect(resolved, (rank, size), all_gather, known))

    @property
    def settings(self) -> dict[str, Setting]:
        """The settings as they were when this rank connected."""
        return settings_of(self._raw)

    def route(self, peer: int) -> str:
        """How puts reach `peer`: "direct", "tcp", "verbs" and so on."""
        route = self._raw.route(peer) if peer >= 0 else None
        if route is None:
            raise InvalidError(f"peer {peer} is out of range: the job has {self.size} ranks")
        return route

    def window(
        self, name: str, shape: int | Sequence[int], dtype: object, *, uneven: bool = False
    ) -> Window:
        """Collective: zeroed memory on each rank. If it is `uneven`, the first axis can differ."""
        mine, dtype = extents(shape), _dtypes.name_of(dtype)
        shared = ("any", *mine[1:]) if uneven and mine and mine[0] >= 0 else mine
        self._agree("window", name=name, shape=shared, dtype=dtype)
        native = _native.Window(self._raw, name, size_in_bytes(mine, dtype), uneven)
        return Window(self, native, mine, dtype)

    def buffer(self, shape: int | Sequence[int], dtype: object) -> Buffer:
        """Zeroed memory of this rank's own."""
        shape, dtype = extents(shape), _dtypes.name_of(dtype)
        return Buffer(self, _native.Buffer(self._raw, size_in_bytes(shape, dtype)), shape, dtype)

    def stream(self) -> Stream:
        """A new stream on this rank's device."""
        return Stream(self, _native.Stream(self._raw, None))

    def devcomm(
        self, *, contexts: int = 1, signals: int = 0, counters: int = 0, barriers: int = 0
    ) -> DevComm:
        """Collective: what the launches of your own kernels run on."""
        self._agree(
            "devcomm", contexts=contexts, signals=signals, counters=counters, barriers=barriers
        )
        return DevComm(self, _native.DevComm(self._raw, (contexts, signals, counters, barriers)))

    def rma(self, *, signals: int = 8, sms: int | None = None) -> Rma:
        """Collective: puts, gets and signals, on at most `sms` SMs."""
        self._agree("rma", signals=signals, sms=sms)
        return Rma(self, _native.Rma(self._raw, signals, sms, None))

    def collectives(
        self, *, sms: int | None = None, staging_bytes: int | None = None
    ) -> Collectives:
        """Collective: all-reduce and its kin, on at most `sms` SMs."""
        self._agree("collectives", sms=sms, staging_bytes=staging_bytes)
        return Collectives(self, _native.Collectives(self._raw, sms, staging_bytes))

    def moe(self, *, experts: int, hidden: int, topk: int, max_tokens: int) -> Moe:
        """Collective: MoE decode, for up to `max_tokens` from each rank in a call."""
        shape = Shape(experts, hidden, topk, max_tokens)
        self._agree("moe", **shape._asdict())
        size = _native.moe_bytes(shape, self.size, False)
        return Moe(self, _native.Moe(self._raw, size, False), shape)

    def load(self, path: str | os.PathLike[str]) -> dict[str, Kernel]:
        """The kernels of a Rust crate that was built as a `cdylib`, by name.

        Load them before any rank launches a kernel that waits, since the driver stalls meanwhile.
        """
        kernels: dict[str, Kernel] = {}
        for native in _native.Kernel.load(self._raw, path):
            if native.name() in kernels:
                raise InvalidError(f"{os.fspath(path)} has two kernels called {native.name()}")
            kernels[native.name()] = Kernel(native)
        return kernels

    def copy(self, to: Any, source: Any, *, stream: object = None) -> None:
        """Copies between two arrays of one type and size on this rank's device, in stream order."""
        with Call(self, stream) as call:
            target, origin = call.writes("to", to), call.reads("source", source)
            target.expect(origin.dtype)
            call.stream().copy(self._raw, target.place, origin.place)

    def synchronize(self, stream: object = None) -> None:
        """Waits for `stream`, or the current one, and raises the first fault among its calls."""
        streams = self._streams
        if stream is not None:
            streams.given(self, stream).synchronize()
            return
        for current in streams.currents().values():
            current.synchronize()

    def barrier(self) -> None:
        """Collective: waits for the host side of every rank, and for no stream."""
        self._count()
        self._raw.barrier()

    def all_gather(self, part: bytes) -> list[bytes]:
        """Collective: every rank's `part`. They pass through rank 0, up to 128 MiB in all."""
        if not isinstance(part, bytes):
            raise TypeError(f"part is a {type(part).__name__}, and should be bytes")
        self._count()
        return self._raw.all_gather(part)

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """Collective: a communicator for each color, ordered by key and then by old rank."""
        self._count()
        native = self._raw.split(color, key)
        return Communicator(native) if native else None

    def shrink(self, without: Iterable[int] = ()) -> Communicator:
        """Collective among the survivors of a failure: aborts, and makes one of all who call."""
        self._aborted = True
        return Communicator(self._raw.shrink(list(without)))

    def abort(self, reason: str) -> None:
        """Ends every wait of this communicator on all ranks, with `reason`, from any thread."""
        self._aborted = True
        if held := self._held:
            held[0].abort(reason)

    def check(self) -> None:
        """Raises what has gone wrong so far, if anything. It waits for no kernel and no peer."""
        self._raw.check()

    def failed_ranks(self) -> list[int]:
        """The ranks that have died or aborted, as far as this one has heard."""
        return self._raw.failed_ranks()

    def close(self) -> None:
        """Waits for this rank's streams, closes all that belongs to it, and leaves the group.

        It waits for no peer. It raises a fault that no call has raised yet, unless this rank has
        aborted. A call in flight fails if a peer has made one that this rank has not. The
        interpreter's exit closes every communicator.
        """
        with self._lock:
            held, self._held = self._held, None
            resources = list(self._resources)
        if held is None:
            return
        streams = held[1].all()
        streams += [one._held for one in resources if isinstance(one, Stream) and one._held]
        asks = streams and self._counts and not self._aborted
        try:
            with leaving(held[0], self.rank) if asks else contextlib.nullcontext():
                while streams:
                    try:
                        streams.pop().synchronize()
                    except Error:
                        if not self._aborted:
                            raise
        except BaseException as error:
            held[0].abort(describe(error))
            raise
        finally:
            for resource in resources:
                resource.close()
            streams.clear()
            held[1].clear()
            del held

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        returning = isinstance(error, SystemExit) and not error.code
        if error is None or returning or isinstance(error, GeneratorExit):
            self.close()
        else:
            self._leave(describe(error))

    def __repr__(self) -> str:
        return f"<Communicator: rank {self.rank} of {self.size} on {self.device}>"

    def __del__(self, notice: Callable[[], None] = notice_exit) -> None:
        if getattr(self, "_held", None):
            notice()

    def _disown(self) -> object:
        resources = list(self._resources)
        held = [self._held, *(resource._held for resource in resources)]
        self._held, self._inherited, self._lock = None, True, threading.Lock()
        for resource in resources:
            resource._held = None
        return held

    def _refusal(self, closed: object) -> InvalidError:
        if self._inherited:
            return _fork.refusal()
        return InvalidError(f"the {type(closed).__name__} is closed")

    def _leave(self, failure: str | None) -> None:
        if failure is not None:
            self.abort(failure)
        self.close()

    def _open(self) -> tuple[_native.Comm, Streams]:
        held = self._held
        if held is None:
            raise self._refusal(self)
        return held

    @property
    def _raw(self) -> _native.Comm:
        return self._open()[0]

    @property
    def _streams(self) -> Streams:
        return self._open()[1]

    def _count(self, transfers: Sequence[tuple[bool, int]] = ()) -> None:
        """Enters a collective call, or else these transfers: whether each sends, and its peer."""
        if self._counts and (held := self._held):
            held[0].count(transfers)

    def _adopt(self, resource: Resource[Any]) -> None:
        with self._lock:
            self._resources.add(resource)

    def _agree(self, call: str, **arguments: object) -> None:
        """Compares a collective call's arguments. A bad one then fails on all ranks alike."""
        mine = {"the call": call} | {name: str(value) for name, value in arguments.items()}
        everyone = [json.loads(part) for part in self.all_gather(json.dumps(mine).encode())]
        for name in mine:
            for rank, theirs in enumerate(everyone):
                if theirs.get(name) != everyone[0].get(name):
                    raise MismatchError(
                        f"ranks disagree on {name} in `{call}`: rank 0 gave "
                        f"{everyone[0].get(name)}; rank {rank} gave {theirs.get(name)}"
                    )
