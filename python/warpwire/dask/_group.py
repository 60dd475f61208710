"""A communicator across a cluster's workers."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import secrets
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from dask.utils import funcname
from distributed import Client, WorkerPlugin, get_worker
from distributed import Future as DaskFuture
from distributed.comm.addressing import get_address_host, resolve_address
from distributed.comm.core import CommClosedError

from .._communicator import Communicator
from .._deadlines import within
from .._errors import AbortedError, DeadlineError, InvalidError, PeerFailedError, describe
from .._settings import Options

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")

#: While the ranks are at work, how often the scheduler is asked whether they are all there.
LIVENESS_SECONDS = 0.5


class Member:
    """A worker's rank in one group: its communicator, and the tasks' shared state."""

    def __init__(self) -> None:
        self.comm: Communicator | None = None
        self.state: dict[Any, Any] = {}
        self.closed = False
        #: While it connects: its part of each all-gather, and at the end `None` or an exception.
        #: The client gathers the parts, and returns them through `from_client`.
        self.to_client: queue.SimpleQueue[bytes | Exception | None] = queue.SimpleQueue()
        self.from_client: queue.SimpleQueue[list[bytes] | None] = queue.SimpleQueue()

    def connect(self, rank: int, size: int, address: str, options: Options) -> None:
        def gather(part: bytes, timeout: float) -> list[bytes]:
            self.to_client.put(part)
            got: list[list[bytes] | None] = []

            def arrived(left: float) -> bool:
                with contextlib.suppress(queue.Empty):
                    got.append(self.from_client.get(timeout=left))
                return bool(got)

            if not within(timeout, arrived):
                raise DeadlineError(
                    f"rank {rank} waited {timeout:g} s for the other workers; to wait longer, "
                    "raise the `timeout` of `connect`, or without one WARPWIRE_TIMEOUT_MS"
                )
            if (parts := got[0]) is None:
                raise AbortedError("the group was closed")
            return parts

        try:
            self.comm = Communicator.connect(gather, rank, size, address=address, **options)
        except Exception as error:
            self.to_client.put(error)
            return
        self.to_client.put(None)
        if self.closed:
            self.close()

    def next_part(self) -> bytes | None:
        part = self.to_client.get()
        if isinstance(part, Exception):
            raise part
        return part

    def call(self, function: Callable[..., T], *args: object) -> T:
        """Calls `function`, and aborts the communicator if it raises, as peers may be waiting."""
        assert self.comm
        try:
            return function(*args)
        except BaseException as error:
            self.comm.abort(describe(error))
            raise

    def close(self, reason: str = "the group was closed") -> None:
        self.closed = True
        self.from_client.put(None)
        if self.comm:
            self.comm._leave(reason)
        self.state.clear()


#: By the group's name and the worker's address, since workers can be threads of one process.
_members: dict[tuple[str, str], Member] = {}


def _member(name: str, worker: str) -> Member:
    member = _members.get((name, worker))
    if member is None:
        raise InvalidError(f"the worker {worker} is not in this group, or the group is closed")
    return member


async def _in_thread(function: Callable[[], T]) -> T:
    """Runs `function` on a new thread. Ranks wait for each other, so a pool could deadlock."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="warpwire-rank", daemon=True).start()
    return await asyncio.wrap_future(outcome)


class LeaveOnClose(WorkerPlugin):
    """Takes a worker that closes out of its groups. Its process may well live on."""

    name = "warpwire-groups"

    async def teardown(self, worker: Any) -> None:
        for key in [key for key in list(_members) if key[1] == worker.address]:
            if member := _members.pop(key, None):
                await _in_thread(partial(member.close, f"its worker {worker.address} has closed"))


async def _begin(name: str, workers: tuple[str, ...], options: Options, dask_worker: Any) -> Any:
    me = dask_worker.address
    if LeaveOnClose.name not in dask_worker.plugins:
        await dask_worker.plugin_add(LeaveOnClose(), LeaveOnClose.name)
    member = _members[name, me] = Member()
    # An address within a process has a path, and there the ranks share a machine.
    address = None if me.startswith("inproc") else get_address_host(resolve_address(me))
    arguments = workers.index(me), len(workers), address, options
    threading.Thread(target=member.connect, args=arguments, daemon=True).start()
    return await _in_thread(member.next_part)


async def _advance(name: str, parts: list[bytes], dask_worker: Any) -> Any:
    member = _member(name, dask_worker.address)
    member.from_client.put(parts)
    return await _in_thread(member.next_part)


async def _call(name: str, function: Callable[..., T], args: Any, dask_worker: Any) -> T:
    member = _member(name, dask_worker.address)

    def run() -> T:
        _run_thread.worker = dask_worker.address
        return member.call(function, member.comm, *args)

    return await _in_thread(run)


def _task(name: str, function: Callable[..., T], _after: None, *args: object) -> T:
    return _member(name, get_worker().address).call(function, *args)


def _end_marker(_: object) -> None:
    """Marks a task's end for the rank's next to depend on, without keeping its result alive."""


async def _abort(name: str, reason: str, dask_worker: Any) -> None:
    if (member := _members.get((name, dask_worker.address))) and member.comm:
        await _in_thread(partial(member.comm.abort, reason))


async def _end(name: str, dask_worker: Any) -> None:
    if member := _members.pop((name, dask_worker.address), None):
        await _in_thread(member.close)


#: The worker of a thread that `Group.run` started, which is no task's.
_run_thread = threading.local()


class Group:
    """A communicator whose ranks are Dask workers. `connect` makes one, and tasks can be given it.

    Neither NCCL nor Dask has an equivalent. With an asynchronous client, await `run` and `close`.

    Raises `InvalidError` from `run`, `map` and `close` anywhere but on the client that made it.
    """

    #: The workers' addresses, in rank order.
    workers: tuple[str, ...]

    def __init__(self, name: str, workers: tuple[str, ...], client: Client | None = None) -> None:
        self._name, self.workers, self._client = name, workers, client
        self._lock = threading.Lock()
        #: For each rank, the end of its last task from `map`, until that has come.
        self._ends: dict[int, DaskFuture[None]] = {}
        #: How many calls of `run` have begun and not ended. They run one at a time.
        self._runs, self._running = 0, asyncio.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Group, (self._name, self.workers)

    def _local_member(self) -> Member:
        return _member(self._name, getattr(_run_thread, "worker", None) or get_worker().address)

    @property
    def comm(self) -> Communicator:
        """Returns the `Communicator` of the worker that runs the calling task.

        Raises `InvalidError` if the worker is not in the group or the group is closed, and
        `ValueError` outside a worker.
        """
        comm = self._local_member().comm
        assert comm
        return comm

    @property
    def state(self) -> dict[Any, Any]:
        """Returns a dict in which the calling task's worker keeps windows and the like.

        It lasts until the group is closed.

        Raises as `comm` does.
        """
        return self._local_member().state

    def run(self, function: Callable[..., T], *args: object) -> list[T]:
        """Calls `function(comm, *args)` on all ranks at once, and returns their results in order.

        It is like `Client.run`, and needs no free thread of the workers'. It follows earlier calls
        of `run` and `map`. A rank that raises aborts the communicator.

        Raises that rank's exception, `PeerFailedError` if a worker has left the cluster, and
        `InvalidError` if the group is closed.
        """
        results: list[T] = self._owner().sync(self._run, function, args)
        return results

    def map(self, function: Callable[..., Any], *columns: Iterable[Any]) -> list[DaskFuture[Any]]:
        """Submits one task to each rank, like `Client.map`, and returns their futures.

        Rank `r`'s arguments are item `r` of each of `columns`. Each task follows its rank's last
        one. Dask never merges these, even if their arguments are equal, and reuses no earlier
        result. A task that fails or is cancelled aborts the communicator.

        Raises `InvalidError` if a column does not have one item for each rank, or during a `run`.
        """
        client, lists = self._owner(), [list(column) for column in columns]
        for count in {len(items) for items in lists} - {len(self.workers)}:
            raise InvalidError(f"map was given {count} items for {len(self.workers)} ranks")
        key = f"{funcname(function)}-{secrets.token_hex(16)}"
        task = partial(_task, self._name, function)
        futures = []
        assert client.loop
        with self._lock:
            if self._runs:
                raise InvalidError("map was called during a `run`; wait for that first")
            for rank, (worker, *args) in enumerate(zip(self.workers, *lists, strict=True)):
                submit = partial(client.submit, workers=[worker], retries=0)
                futures.append(submit(task, self._ends.get(rank), *args, key=(key, rank)))
                end = self._ends[rank] = submit(
                    _end_marker, futures[-1], key=(f"after-{key}", rank)
                )
                client.loop.add_callback(self._abort_if_failed, rank, end)
        return futures

    def close(self) -> Any:
        """Ends all waits, and frees the communicator and all that belongs to it on every worker.

        It is like `ncclCommAbort` on every rank. Workers that have left the cluster are skipped.
        """
        return self._owner().sync(self._close)

    async def __aenter__(self) -> Group:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close()

    def __enter__(self) -> Group:
        if self._owner().asynchronous:
            raise InvalidError("with an asynchronous client, use `async with`")
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _owner(self) -> Client:
        if self._client is None:
            raise InvalidError("only the client that made a group can run on it or close it")
        return self._client

    async def _abort_if_failed(self, rank: int, end: DaskFuture[None]) -> None:
        """Aborts for a rank whose task fails. One whose input has failed never runs to do so."""
        try:
            await end
        except Exception as error:
            with contextlib.suppress(Exception):
                reason = f"its task failed: {describe(error)}"
                await self._broadcast([self.workers[rank]], _abort, reason)
        # The scheduler keeps every task that a live one depends on.
        with self._lock:
            if self._ends.get(rank) is end:
                del self._ends[rank]

    async def _run(self, function: Callable[..., Any], args: object) -> list[Any]:
        with self._lock:
            self._runs += 1
        try:
            async with self._running:
                if waiting := list(self._ends.values()):
                    ended = asyncio.gather(*waiting, return_exceptions=True)
                    await self._while_present(self.workers, ended)
                return await self._on_all_ranks(_call, function, args)
        finally:
            with self._lock:
                self._runs -= 1

    async def _while_present(self, workers: Iterable[str], work: Awaitable[T]) -> T:
        running = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([running], timeout=LIVENESS_SECONDS))[0]:
                if gone := await self._gone(workers):
                    raise self._lost(gone)
        finally:
            running.cancel()
        return running.result()

    async def _gone(self, workers: Iterable[str]) -> list[str]:
        known = await self._owner().nthreads()
        return [worker for worker in workers if worker not in known]

    def _lost(self, gone: list[str]) -> PeerFailedError:
        names = ", ".join(f"rank {self.workers.index(worker)} at {worker}" for worker in gone)
        return PeerFailedError(f"workers of the group have left the cluster: {names}")

    async def _broadcast(
        self, workers: list[str], function: Callable[..., Any], *args: object
    ) -> list[Any]:
        """Calls `function` on `workers`, and returns each one's result or exception.

        It raises if one has left the cluster, which Dask would keep trying to reach.
        """
        if gone := await self._gone(workers):
            raise self._lost(gone)
        run = self._owner().run(function, self._name, *args, workers=workers, on_error="return")
        outcomes = await self._while_present(workers, run)
        cut_off = [worker for worker in workers if isinstance(outcomes[worker], CommClosedError)]
        if cut_off and (gone := await self._gone(cut_off)):
            raise self._lost(gone)
        return [outcomes[worker] for worker in workers]

    async def _on_all_ranks(self, function: Callable[..., Any], *args: object) -> list[Any]:
        outcomes = await self._broadcast(list(self.workers), function, *args)
        if errors := [one for one in outcomes if isinstance(one, BaseException)]:
            raise min(errors, key=lambda error: isinstance(error, PeerFailedError))
        return outcomes

    async def _connect(self, options: Options) -> Group:
        try:
            parts = await self._on_all_ranks(_begin, self.workers, options)
            while parts[0] is not None:
                parts = await self._on_all_ranks(_advance, parts)
        except BaseException:
            await self._close()
            raise
        return self

    async def _close(self) -> None:
        gone = await self._gone(self.workers)
        if alive := [worker for worker in self.workers if worker not in gone]:
            try:
                await self._broadcast(alive, _end)
            except PeerFailedError:
                await self._close()


def connect(
    client: Client, workers: Iterable[str] | None = None, **options: Unpack[Options]
) -> Group:
    """Makes a communicator whose ranks are `workers`, in that order; by default, all workers.

    It is like `ncclCommInitRank` on each worker. The cluster can have any protocol. With an
    asynchronous client, await it.

    Raises `InvalidError` if `workers` is empty, repeats a worker or names one that is not in the
    cluster, `PeerFailedError` if one leaves meanwhile, and the workers' errors from
    `Communicator.connect`.
    """

    async def make() -> Group:
        known = sorted(await client.nthreads())
        chosen = tuple(known if workers is None else workers)
        if not chosen or len(set(chosen)) != len(chosen):
            raise InvalidError(f"workers is {list(chosen)}; a group needs some, and each once")
        for worker in set(chosen) - set(known):
            raise InvalidError(f"workers has {worker!r}, which is not in the cluster")
        return await Group(secrets.token_hex(16), chosen, client)._connect(options)

    group: Group = client.sync(make)
    return group
