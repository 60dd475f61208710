"""Clusters of worker processes: over warpwire://, and with communicators on the workers."""

import asyncio
import itertools
import os
import re
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import dask.array
import dask.config
import numpy
import pytest
from distributed import Client, LocalCluster, Scheduler, Worker, wait
from distributed.comm import CommClosedError

import warpwire
import warpwire.dask

DATA = numpy.random.default_rng(0).integers(0, 1000, (2048, 1024))


def cluster_of(protocol):
    return LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        protocol=protocol,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        memory_limit=0,
    )


@pytest.fixture(scope="module", autouse=True)
def quick_workers():
    with dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}):
        yield


@pytest.fixture(scope="module")
def client():
    with cluster_of("warpwire") as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def tcp_client():
    with cluster_of("tcp") as cluster, Client(cluster) as client:
        yield client


def work(client):
    x = dask.array.from_array(DATA, chunks=512).persist()
    square = x[:1024] + x[1024:].T
    results = [
        (square + square.T).sum(axis=0).compute(),
        x.rechunk((2048, 256), method="tasks").compute(),
    ]
    results.append(x.rechunk((256, 1024), method="p2p").compute())
    results += client.gather(client.scatter([DATA, DATA[::2], DATA[:0]], broadcast=True))
    client.restart_workers([min(client.nthreads())])
    return [*results, (x * 2).T.compute()]


def test_results_are_those_of_tcp(client):
    assert all(address.startswith("warpwire://") for address in client.nthreads())
    found = work(client)
    assert warpwire.dask._links.of_this_process()._outgoing
    with cluster_of("tcp") as cluster, Client(cluster) as reference:
        for ours, theirs in zip(found, work(reference), strict=True):
            numpy.testing.assert_array_equal(ours, theirs)


def test_communicators_on_workers(tcp_client):
    """Over warpwire://, the memory of Dask's own links would come and go among the group's."""
    client = tcp_client

    def set_up(comm):
        group.state.update(run=comm.collectives(), window=comm.window("w", 3, "int64"))
        moe = comm.moe(experts=2, hidden=4, topk=1, max_tokens=1)
        batch, two = moe.batch(), numpy.full((1, 4), 0x4000, "uint16")
        moe.dispatch(batch, two, numpy.array([[1 - comm.rank]]))
        moe.combine(two, batch, batch.rows, numpy.array([[2]], "float32"))
        return comm.rank, int(two[0, 0])

    def add_up(part):
        group.state["run"].all_reduce(group.state["window"], part)
        return group.comm.rank, numpy.asarray(group.state["window"]).tolist()

    def resources():
        return Path("/proc/self/maps").read_text().count("memfd:warpwire")

    workers = sorted(client.nthreads(), reverse=True)
    before = client.run(resources)
    with warpwire.dask.connect(client, workers, device="cpu") as group:
        assert group.run(set_up) == [(0, 0x4080), (1, 0x4080)]
        tasks = [
            client.submit(add_up, numpy.arange(3) + n, workers=w) for n, w in enumerate(workers)
        ]
        assert client.gather(tasks) == [(0, [1, 3, 5]), (1, [1, 3, 5])]
        assert all(client.run(resources)[worker] > before[worker] for worker in workers)
        with pytest.raises(ZeroDivisionError):
            group.run(lambda comm: (1 / comm.rank, comm.barrier()))
    # Free-threaded Python leaves what a task's thread made for that thread to free.
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        client.gather([client.submit(int, workers=worker, pure=False) for worker in workers])
    assert all(client.run(resources)[worker] <= before[worker] for worker in workers)
    with pytest.raises(warpwire.InvalidError, match="closed"):
        client.submit(add_up, 0).result()
    with pytest.raises(warpwire.InvalidError, match="not in the cluster"):
        warpwire.dask.connect(client, ["warpwire://127.0.0.1:1"])
    with pytest.raises(warpwire.InvalidError, match="WARPWIRE_NET"):
        warpwire.dask.connect(client, net="pigeon")


def test_the_manuals_example_adds_up_equal_parts(client):
    manual = (Path(__file__).parents[2] / "docs/dask.md").read_text()
    example = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[-1]
    ones = numpy.ones(3)
    for parts in [ones, ones], [client.scatter(ones)] * 2:
        names = {"client": client, "parts": parts}
        exec(example, names)
        found = [(rank, total.tolist()) for rank, total in names["totals"]]
        assert found == [(0, [2, 2, 2]), (1, [2, 2, 2])]


def test_a_task_that_raises_ends_its_peers_waits(client):
    with warpwire.dask.connect(client, device="cpu", timeout=3600) as group:
        with pytest.raises(warpwire.InvalidError, match="3 items for 2 ranks"):
            group.map(abs, [1, 2, 3])
        raiser, waiter = group.map(lambda n: (1 / n, group.comm.barrier()), [0, 1])
        with pytest.raises(warpwire.PeerFailedError, match=r"(?s)rank 0.*ZeroDivisionError"):
            waiter.result(60)
        assert isinstance(raiser.exception(60), ZeroDivisionError)


@pytest.mark.parametrize("later", ["map", "run"])
def test_a_groups_calls_keep_their_order(client, later):
    with warpwire.dask.connect(client, device="cpu", timeout=3600) as group:

        def add_up(value):
            group.state["run"].all_reduce(total := numpy.zeros(1), numpy.full(1, float(value)))
            return total.item()

        group.run(lambda comm: group.state.update(run=comm.collectives()))
        # Rank 0's first task waits for its input, while a later one could start.
        first = group.map(add_up, [client.submit(lambda: time.sleep(0.3) or 1, pure=False), 1])
        if later == "map":
            second = client.gather(group.map(add_up, [100, 100]))
        else:
            second = group.run(lambda _: add_up(100))
        assert client.gather(first) + second == [2, 2, 200, 200]


def test_a_task_whose_input_fails_ends_its_peers_waits(client):
    with warpwire.dask.connect(client, device="cpu", timeout=3600) as group:
        _, waiter = group.map(lambda _: group.comm.barrier(), [client.submit(lambda: 1 / 0), 1])
        with pytest.raises(warpwire.PeerFailedError, match=r"(?s)rank 0.*ZeroDivisionError"):
            waiter.result(60)


def test_a_worker_that_closes_in_a_living_process_is_named():
    async def use():
        async with (
            Scheduler(host="127.0.0.1", dashboard_address="127.0.0.1:0") as scheduler,
            Worker(scheduler.address) as stayer,
            Worker(scheduler.address) as leaver,
            Client(scheduler.address, asynchronous=True) as client,
        ):
            workers = [stayer.address, leaver.address]
            options = {"device": "cpu", "timeout": 3600}
            async with await warpwire.dask.connect(client, workers, **options) as group:
                waiter = client.submit(lambda: group.comm.barrier(), workers=stayer.address)
                await leaver.close()
                with pytest.raises(warpwire.PeerFailedError, match=r"(?s)rank 1.*has closed"):
                    await waiter.result(60)
        assert not warpwire.dask._group._members

    asyncio.run(use())


def test_a_worker_that_is_late_for_a_group_is_an_error(client):
    def hold_the_loop(dask_worker):
        dask_worker.loop.add_callback(time.sleep, 1.5)

    client.run(hold_the_loop, workers=[min(client.nthreads())])
    with pytest.raises(warpwire.DeadlineError):
        warpwire.dask.connect(client, device="cpu", timeout=0.05)


def test_a_killed_worker_raises_and_the_computation_finishes(client):
    victim, survivor = sorted(client.nthreads())
    held = client.submit(numpy.tile, DATA, 4, workers=victim, allow_other_workers=True)
    wait(held)
    group = warpwire.dask.connect(client, device="cpu")

    def die_in_mid_transfer():
        put, puts = warpwire.Rma.put, itertools.count()

        def fatal(*args, **kwargs):
            put(*args, **kwargs) if next(puts) < 3 else os.kill(os.getpid(), signal.SIGKILL)

        warpwire.Rma.put = fatal

    async def ask(dask_worker):
        from distributed.worker import get_data_from_worker

        try:
            await get_data_from_worker(dask_worker.rpc, [key], victim)
        except CommClosedError:
            return "closed"

    key = held.key
    client.run(die_in_mid_transfer, workers=[victim])
    assert client.run(ask, workers=[survivor]) == {survivor: "closed"}
    assert client.submit(numpy.sum, held, workers=survivor).result() == 4 * DATA.sum()
    with pytest.raises(warpwire.PeerFailedError, match="have left the cluster"):
        group.run(warpwire.Communicator.barrier)
    group.close()


def test_a_worker_that_dies_in_a_call_is_named_while_the_others_work(client):
    def die_or_work(comm):
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        state = group.state
        state["open"] = True
        while state:
            time.sleep(0.01)

    client.wait_for_workers(2)
    with (
        warpwire.dask.connect(client, device="cpu") as group,
        pytest.raises(warpwire.PeerFailedError, match=f"rank 1 at {group.workers[1]}"),
    ):
        group.run(die_or_work)


def test_the_command_line_and_an_asynchronous_client(tmp_path):
    command, path = [sys.executable, "-m", "dask"], tmp_path / "scheduler.json"
    shared = ["--scheduler-file", path, "--host", "127.0.0.1", "--no-dashboard"]
    scheduler = [
        "scheduler",
        "--protocol",
        "warpwire",
        "--port",
        "0",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    worker = [
        "worker",
        "--no-nanny",
        "--protocol",
        "warpwire",
        "--dashboard-address",
        "127.0.0.1:0",
    ]

    async def use():
        async with Client(scheduler_file=path, asynchronous=True, timeout=100) as client:
            await client.wait_for_workers(1)
            assert client.scheduler.address.startswith("warpwire://")
            assert (await client.submit(numpy.negative, await client.scatter(DATA)) == -DATA).all()
            async with await warpwire.dask.connect(client, device="cpu") as group:
                assert await group.run(lambda comm: comm.size) == [1]

    children = [subprocess.Popen([*command, *own, *shared]) for own in (scheduler, worker)]
    try:
        asyncio.run(use())
        for child in reversed(children):
            child.send_signal(signal.SIGINT)
            assert child.wait(60) == 0
    finally:
        for child in children:
            child.kill()
