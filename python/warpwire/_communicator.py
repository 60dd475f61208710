"""The communicator: a group of ranks, each with its device."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from . import _dtypes, _fork, _native
from ._call import Call
from ._collectives import Algorithm, Collectives
from ._errors import Error, InvalidError, MismatchError, describe
from ._exit import abort_on_uncaught, leave_at_exit, notice_exit
from ._invitation import Invitation, Job
from ._kernels import DevComm, Kernel
from ._ledger import leaving
from ._lent import outlast_peers
from ._memory import Buffer, Window, extents, size_in_bytes
from ._moe import Moe, Shape
from ._operands import Operand
from ._pending import Pending
from ._resource import Resource
from ._rma import Rma
from ._settings import Options, Setting, milliseconds, resolve, settings_of
from ._store import StoreGather, address_towards_master
from ._stream import Stream, Streams
from ._watch import watching

if TYPE_CHECKING:
    from typing_extensions import Unpack


@contextlib.contextmanager
def abort_peers_on_error(connect: Callable[[], Communicator]) -> Iterator[None]:
    """If the block fails, connects anyway and aborts: the peers have no other way to hear of it."""
    try:
        yield
    except Exception as error:
        with contextlib.suppress(Exception), connect() as comm:
            comm.abort(describe(error))
        raise


class Communicator:
    """One rank's handle to its group, like `ncclComm_t`.

    Make one with a `from_` method, or with `connect`. All ranks make a *collective* call, in the
    same order and with the same arguments. Ctrl-C during one aborts the communicator, and so does
    an exception that leaves its `with` block. In a forked child its calls are refused, and closing
    or aborting it does nothing.

    Raises, besides what each method lists: `InvalidError` once it is closed, or in a forked child.
    A collective call raises `MismatchError` if the ranks' calls or arguments differ,
    `DeadlineError` if a rank is late, `PeerFailedError` if one has failed or left, and
    `AbortedError` if this one has aborted.
    """

    rank: int
    size: int
    #: "cpu" for the emulator, or "cuda:0" and so on.
    device: str
    #: This rank's share of the SMs. A kernel that waits can always have this many blocks.
    sms: int
    #: The deadline of waits and collective calls, in seconds.
    timeout: float
    #: Each rank's number in the communicator that this one was split, shrunk or grown from. A new
    #: rank has `None`.
    parent_ranks: list[int | None]

    def __init__(self, native: _native.Comm) -> None:
        self.rank, self.size, self._gpu, self.sms, self.timeout = native.facts()
        self.parent_ranks = native.parent_ranks()
        self.device = "cpu" if self._gpu is None else f"cuda:{self._gpu}"
        self._held: tuple[_native.Comm, Streams] | None = native, Streams(native, self._gpu)
        self._resources: weakref.WeakSet[Resource[Any]] = weakref.WeakSet()
        #: The arrays that peers can write, by what their windows' views share.
        self._registered: dict[Pending, object] = {}
        self._lock = threading.Lock()
        self._aborted = self._inherited = False
        #: Whether its calls add themselves to the ledger. The torch backend adds its own.
        self._counts_calls = True
        leave_at_exit(self)
        abort_on_uncaught(self)
        _fork.disown_in_children(self)

    @classmethod
    def from_env(cls, **options: Unpack[Options]) -> Communicator:
        """Joins the job of `warpwire run`, torchrun, mpirun or srun, like `nvshmem_init`.

        Without a launcher, this process is the only rank.

        Raises as `connect` does, and `InvalidError` if the launcher's variables are incomplete.
        """
        with abort_peers_on_error(lambda: cls.from_env(device="cpu")):
            resolved = resolve(options)
        return cls(_native.join(resolved, None))

    @classmethod
    def join(cls, job: Job, **options: Unpack[Options]) -> Communicator:
        """Joins as the rank that `job` describes, such as one of an invitation's.

        It is like `ncclCommInitRank`, or `ncclCommGrow` on a new rank.

        Raises as `connect` does.
        """
        with abort_peers_on_error(lambda: cls.join(job, device="cpu")):
            resolved = resolve(options)
        return cls(_native.join(resolved, job._parts()))

    @classmethod
    def from_store(
        cls, store: Any, rank: int, size: int, **options: Unpack[Options]
    ) -> Communicator:
        """Connects the ranks that share a `torch.distributed.Store`, like `ncclCommInitRank`.

        Raises as `connect` does, and passes on the store's own exceptions.
        """
        gather = StoreGather(store, rank, size)
        with watching(gather.check):
            return cls.connect(gather, rank, size, address=address_towards_master(), **options)

    @classmethod
    def from_group(cls, group: Any = None, **options: Unpack[Options]) -> Communicator:
        """Connects the ranks of a torch process group of any backend; by default, of the world.

        It is collective, like `ncclCommInitRank`.

        Raises as `connect` does, and `InvalidError` if this rank is not a member of `group`.
        """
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
        """Connects `size` ranks through your own all-gather, like `ncclCommInitRank`.

        `all_gather(part, timeout)` gets this rank's bytes and a deadline in seconds, and returns
        all ranks' bytes in rank order. Other machines reach this one at the IP `address`, or else
        at those of the interfaces that `WARPWIRE_INTERFACES` allows.

        Raises `TypeError` for an unknown option, `ValueError` if `address` is no IP address,
        `InvalidError` for a bad rank, option or setting, `UnavailableError` if the device or route
        is missing, and `SystemCallError` if the system or the driver refuses. It also raises the
        errors of a collective call, and passes on those of `all_gather`.
        """
        known = ipaddress.ip_address(address) if address else None
        with abort_peers_on_error(
            lambda: cls.connect(all_gather, rank, size, address=address, device="cpu")
        ):
            resolved = resolve(options)
        return cls(_native.connect(resolved, (rank, size), all_gather, known))

    @property
    def settings(self) -> dict[str, Setting]:
        """Returns the settings as they were when this rank connected, by their variables' names."""
        return settings_of(self._raw)

    def route(self, peer: int) -> str:
        """Returns how puts reach `peer`: "direct", "tcp", "verbs" and so on.

        NCCL has no such call; a direct peer is one in `ncclTeamLsa`.

        Raises `InvalidError` if `peer` is out of range.
        """
        route = self._raw.route(peer) if peer >= 0 else None
        if route is None:
            raise InvalidError(f"peer {peer} is out of range: the job has {self.size} ranks")
        return route

    def window(
        self, name: str, shape: int | Sequence[int], dtype: object, *, uneven: bool = False
    ) -> Window:
        """Collective: allocates zeroed memory on each rank, which its peers can reach.

        It is like `nvshmem_calloc`, or `ncclMemAlloc` and `ncclCommWindowRegister`. If it is
        `uneven`, the first axis can differ by rank.

        Raises `InvalidError` for a bad shape or dtype, and `SystemCallError` if the memory cannot
        be allocated.
        """
        mine, dtype = extents(shape), _dtypes.name_of(dtype)
        shared = ("any", *mine[1:]) if uneven and mine and mine[0] >= 0 else mine
        self._agree("window", name=name, shape=shared, dtype=dtype)
        native = _native.Window(self._raw, name, size_in_bytes(mine, dtype), uneven)
        return Window(self, native, mine, dtype)

    def register(self, name: str, array: Any, *, uneven: bool = False) -> Window:
        """Collective: makes a window of each rank's own `array`, like `ncclCommWindowRegister`.

        Nothing is copied, and several communicators can register one array. It first waits for the
        current streams. The array is kept until the window's `unregister`, or until this rank
        and its direct peers have closed. If it is `uneven`, the first axis can differ by rank.

        Raises `InvalidError` if the array is read-only, not contiguous, not aligned to 256 bytes or
        of memory that cannot be shared. On the emulator, use a tensor's `share_memory_()`.
        """
        try:
            operand = Operand(self, "array", array)
            operand.will_write()
            if not (operand.contiguous and operand.shape):
                raise InvalidError("array must be contiguous, and have an axis")
            size = size_in_bytes(operand.shape, operand.dtype)
        except InvalidError as error:
            with contextlib.suppress(MismatchError):
                self._agree("register", name=name, array=f"a bad one: {error}")
            raise
        shape, dtype = operand.shape, operand.dtype
        # Work that is still queued for the array could overwrite a peer's first put.
        self.synchronize()
        shared = ("any", *shape[1:]) if uneven else shape
        self._agree("register", name=name, array="a good one", shape=shared, dtype=dtype)
        # A window would keep its communicator open, and a buffer keeps only the memory.
        ours = operand.native
        ours = ours.local() if isinstance(ours, _native.Window) else ours
        owner = operand.array.detach() if operand.is_tensor else ours or array
        native = _native.Window.register(self._raw, name, (operand.address, size), owner, uneven)
        window = Window(self, native, shape, dtype)
        self._registered[window._pending] = owner
        return window

    def buffer(self, shape: int | Sequence[int], dtype: object) -> Buffer:
        """Allocates zeroed memory that is private to this rank, like `cudaMalloc`.

        Raises `InvalidError` for a bad shape or dtype, and `SystemCallError` if the memory cannot
        be allocated.
        """
        shape, dtype = extents(shape), _dtypes.name_of(dtype)
        return Buffer(self, _native.Buffer(self._raw, size_in_bytes(shape, dtype)), shape, dtype)

    def stream(self) -> Stream:
        """Creates a stream on this rank's device, like `cudaStreamCreateWithFlags`.

        Raises `SystemCallError` if the system or the driver refuses.
        """
        return Stream(self, _native.Stream(self._raw, None))

    def devcomm(
        self,
        *,
        contexts: int = 1,
        signals: int = 0,
        counters: int = 0,
        barriers: int = 0,
        remote_atomics: bool = False,
    ) -> DevComm:
        """Collective: creates a device communicator for your kernels, like `ncclDevCommCreate`.

        The arguments say how many of each resource the kernels can use, and whether they make
        remote atomics.

        Raises `InvalidError` if a count is out of range, and `SystemCallError` if the memory cannot
        be allocated.
        """
        self._agree(
            "devcomm",
            contexts=contexts,
            signals=signals,
            counters=counters,
            barriers=barriers,
            remote_atomics=remote_atomics,
        )
        counts = contexts, signals, counters, barriers
        return DevComm(self, _native.DevComm(self._raw, counts, remote_atomics))

    def rma(self, *, signals: int = 8, sms: int | None = None) -> Rma:
        """Collective: creates an `Rma` with `signals` signals, which runs on at most `sms` SMs.

        NCCL needs no such object: its one-sided calls take the communicator.

        Raises `InvalidError` if `signals` or `sms` is out of range, and `SystemCallError` if the
        memory cannot be allocated.
        """
        self._agree("rma", signals=signals, sms=sms)
        return Rma(self, _native.Rma(self._raw, signals, sms, None))

    def collectives(
        self,
        *,
        sms: int | None = None,
        staging_bytes: int | None = None,
        algorithm: Algorithm | None = None,
    ) -> Collectives:
        """Collective: creates a `Collectives`, whose calls run on at most `sms` SMs.

        `staging_bytes` is the size of the window that their data passes through. `algorithm`
        serves every call that it can, in place of the fastest. NCCL needs no such object: its
        collectives take the communicator.

        Raises `InvalidError` if `sms` or `staging_bytes` is out of range or `algorithm` is unknown,
        and `SystemCallError` if the memory cannot be allocated.
        """
        return self._collectives(sms, staging_bytes, algorithm)

    def _collectives(
        self,
        sms: int | None = None,
        staging_bytes: int | None = None,
        algorithm: Algorithm | None = None,
        grows: bool = False,
    ) -> Collectives:
        """With `grows`, the first large call waits for all ranks, and allocates its staging."""
        self._agree("collectives", sms=sms, staging_bytes=staging_bytes, algorithm=algorithm)
        native = _native.Collectives(self._raw, sms, staging_bytes, algorithm, grows)
        return Collectives(self, native)

    def moe(self, *, experts: int, hidden: int, topk: int, max_tokens: int) -> Moe:
        """Collective: creates a `Moe` for decoding, like DeepEP's `Buffer` in low-latency mode.

        Each rank can send up to `max_tokens` tokens in a call, each with `hidden` elements and
        `topk` of the `experts`.

        Raises `InvalidError` if a size is out of range, and `SystemCallError` if the memory cannot
        be allocated.
        """
        shape = Shape(experts, hidden, topk, max_tokens)
        self._agree("moe", **shape._asdict())
        size = _native.moe_bytes(shape, self.size, False)
        return Moe(self, _native.Moe(self._raw, size, False), shape)

    def load(self, path: str | os.PathLike[str]) -> dict[str, Kernel]:
        """Loads a Rust crate that was built as a `cdylib`, and returns its kernels by name.

        It is like `cuModuleLoad` and `cuModuleGetFunction`. Load them before any rank launches a
        kernel that waits, since the driver stalls meanwhile.

        Raises `InvalidError` if the file cannot be loaded, was not built with a matching
        warpwire-device, or has two kernels of one name.
        """
        kernels: dict[str, Kernel] = {}
        for native in _native.Kernel.load(self._raw, path):
            if native.name() in kernels:
                raise InvalidError(f"{os.fspath(path)} has two kernels called {native.name()}")
            kernels[native.name()] = Kernel(native)
        return kernels

    def copy(self, to: Any, source: Any, *, stream: object = None) -> None:
        """Copies `source` into `to` on this rank's device in stream order, like `cudaMemcpyAsync`.

        Raises `InvalidError` if the arrays differ in type or size, `to` is read-only, or an array
        or `stream` is on another device.
        """
        with Call(self, stream) as call:
            target, origin = call.writes("to", to), call.reads("source", source)
            target.expect(origin.dtype)
            call.stream().copy(self._raw, target.place, origin.place)

    def synchronize(self, stream: object = None) -> None:
        """Waits for `stream`, or else for the current streams, like `cudaStreamSynchronize`.

        Raises the first fault among their calls, as `Stream.synchronize` does, and `InvalidError`
        if `stream` is no stream on this device.
        """
        streams = self._streams
        if stream is not None:
            streams.given(self, stream).synchronize()
            return
        for current in streams.currents().values():
            current.synchronize()

    def barrier(self) -> None:
        """Collective: blocks this thread until every rank has called it, like `MPI_Barrier`.

        It waits for no stream.

        Raises the errors of a collective call, which the class lists.
        """
        self._count()
        self._raw.barrier()

    def all_gather(self, part: bytes) -> list[bytes]:
        """Collective: returns every rank's `part` in rank order, like `MPI_Allgatherv`.

        The parts pass through rank 0's host, up to 128 MiB in all.

        Raises `TypeError` if `part` is not `bytes`, and the errors of a collective call.
        """
        if not isinstance(part, bytes):
            raise TypeError(f"part is a {type(part).__name__}, and should be bytes")
        self._count()
        return self._raw.all_gather(part)

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """Collective: returns a communicator of the ranks with this `color`, like `ncclCommSplit`.

        They are ordered by `key`, and then by old rank. A rank whose `color` is `None` gets `None`.

        Raises the errors of a collective call, and `SystemCallError` if the system refuses a
        resource.
        """
        self._count()
        native = self._raw.split(color, key)
        return Communicator(native) if native else None

    def shrink(self, without: Iterable[int] = ()) -> Communicator:
        """Aborts this communicator, and returns one of all ranks that call, like `ncclCommShrink`.

        It is collective among the survivors of a failure. The ranks in `without` are left out, and
        not waited for.

        Raises `InvalidError` if `without` has this rank or one out of range, `PeerFailedError` if
        the others have shrunk without this rank, `DeadlineError` if too few answer to rule out a
        broken network, and `AbortedError` if `abort` interrupts it.
        """
        before, self._aborted = self._aborted, True
        try:
            return Communicator(self._raw.shrink(list(without)))
        except InvalidError:
            # A refusal has ended nothing, so `close` must still report this communicator's faults.
            self._aborted = before
            raise

    def invite(self, count: int = 1, *, root: str | None = None, key: str = "") -> Invitation:
        """Collective: invites `count` new ranks, like `ncclCommGetUniqueId`.

        Each joins with one of the invitation's `jobs`, while these ranks call `grow`. The address
        and the key are chosen now, unless `root` gives a `host:port` for rank 0 to listen at. Then
        anybody who knows that and `key` can start the new ranks beforehand. An empty `key` stands
        for the user's secret.

        Raises `InvalidError` if there would be too many ranks, `root` is malformed, or `key` comes
        without it, and `SystemCallError` if rank 0 cannot listen there.
        """
        self._agree("invite", count=count, root=root, has_key=bool(key))
        if key and root is None:
            raise InvalidError("key is given without root; an address of warpwire's has its own")
        return Invitation(self, self._raw.invite(count, None if root is None else (root, key)))

    def grow(
        self, invitation: Invitation, *, timeout: float | timedelta | None = None
    ) -> Communicator:
        """Collective: returns a communicator of these ranks and the invited, like `ncclCommGrow`.

        These ranks keep their numbers. This communicator goes on working, even if the new ranks
        never come. They have `timeout` seconds to do so, or else the communicator's deadline.

        Raises `InvalidError` if the invitation has been used or is another communicator's,
        `DeadlineError` if a new rank is late, and the errors of `connect`.
        """
        patience = None if timeout is None else timedelta(milliseconds=milliseconds(timeout))
        with invitation:
            native = invitation._raw
            self._count()
            return Communicator(self._raw.grow(native, patience))

    def abort(self, reason: str) -> None:
        """Ends every wait of this communicator on all ranks with `reason`, like `ncclCommAbort`.

        Any thread can call it. Unlike NCCL's, it frees nothing: `close` does that.
        """
        self._aborted = True
        if held := self._held:
            held[0].abort(reason)

    def check(self) -> None:
        """Reports what has gone wrong so far, like `ncclCommGetAsyncError`.

        It waits for no kernel and no peer.

        Raises the failure, if there is one: `AbortedError` after this rank's abort, or
        `PeerFailedError` after a peer's abort or death, for example.
        """
        self._raw.check()

    def failed_ranks(self) -> list[int]:
        """Returns the ranks that have died or aborted, as far as this one has heard.

        NCCL has no equivalent.
        """
        return self._raw.failed_ranks()

    def close(self) -> None:
        """Waits for this rank's streams, closes all that belongs to it, and leaves the group.

        It is like `ncclCommDestroy`, and waits for no peer. A call in flight fails if a peer has
        made one that this rank has not. The interpreter's exit closes every communicator.

        Raises a fault that no call has raised yet, as `Stream.synchronize` does, unless this rank
        has aborted.
        """
        with self._lock:
            held, self._held = self._held, None
            resources = list(self._resources)
        if held is None:
            return
        streams = held[1].all()
        streams += [one._held for one in resources if isinstance(one, Stream) and one._held]
        needs_ledger = streams and self._counts_calls and not self._aborted
        try:
            with leaving(held[0], self.rank) if needs_ledger else contextlib.nullcontext():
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
            outlast_peers(list(self._registered.values()), held[0].direct_mailboxes())
            del held
            self._registered.clear()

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
        if held := getattr(self, "_held", None):
            notice()
            if self._registered:
                outlast_peers(list(self._registered.values()), held[0].direct_mailboxes())

    def _disown(self) -> object:
        resources = list(self._resources)
        held = [self._held, *(resource._held for resource in resources)]
        self._held, self._inherited, self._lock = None, True, threading.Lock()
        for resource in resources:
            resource._held = None
        return held

    def _closed_error(self, closed: object) -> InvalidError:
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
            raise self._closed_error(self)
        return held

    @property
    def _raw(self) -> _native.Comm:
        return self._open()[0]

    @property
    def _streams(self) -> Streams:
        return self._open()[1]

    def _count(self, transfers: Sequence[tuple[bool, int]] = ()) -> None:
        """Adds a collective call to the ledger, or else `transfers`: pairs of (sends, peer)."""
        if self._counts_calls and (held := self._held):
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
