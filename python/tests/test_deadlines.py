"""What a timeout says, and which time counts against it."""

import datetime
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from support import DEVICE, on_group, processes, python

from warpwire import Communicator, DeadlineError, deep_ep
from warpwire._store import StoreGather

#: Long enough to connect on a busy machine.
SECONDS = 4


def late_to_a_group(rank, _):
    group = dist.new_group(backend="warpwire", timeout=datetime.timedelta(seconds=SECONDS))
    if rank == 0:
        words = r"(?s)ranks 1 and 2.*raise the `timeout` of init_process_group or new_group"
        with pytest.raises(DeadlineError, match=words):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()


def test_a_groups_timeout_names_the_ranks_and_torchs_argument():
    processes(3, on_group(late_to_a_group, "gloo"))


def late_to_a_dispatch(rank, _):
    options = {"low_latency_mode": True, "num_rdma_bytes": 1 << 20, "timeout": SECONDS}
    buffer = deep_ep.Buffer(dist.group.WORLD, **options)
    x = torch.zeros(1, 128, dtype=torch.bfloat16, device=DEVICE)
    if rank == 0:
        with pytest.raises(DeadlineError, match=r"(?s)rank 1.*the Buffer's `timeout`"):  # noqa: PT012
            buffer.low_latency_dispatch(x, x.new_zeros(1, 1, dtype=torch.int64), 1, 2)
            buffer.destroy()
    dist.barrier()


def test_a_buffers_timeout_names_the_rank_and_its_argument():
    processes(2, on_group(late_to_a_dispatch, "gloo"))


def test_a_timeout_names_the_variable(monkeypatch):
    monkeypatch.setenv("WARPWIRE_TIMEOUT_MS", str(1000 * SECONDS))
    store = dist.HashStore()
    with ThreadPoolExecutor() as pool:
        comms = list(pool.map(lambda r: Communicator.from_store(store, r, 2, device="cpu"), (0, 1)))
    with pytest.raises(DeadlineError, match=r"rank 1; to wait longer, raise WARPWIRE_TIMEOUT_MS$"):
        comms[0].barrier()
    for comm in comms:
        comm.close()


def test_a_follower_in_the_store_names_who_is_missing():
    store = dist.HashStore()
    with ThreadPoolExecutor() as pool:
        ranks = [pool.submit(StoreGather(store, rank, 3), b"", SECONDS) for rank in (0, 1)]
    for rank in ranks:
        with pytest.raises(DeadlineError, match=r"ranks \[2\]; to wait longer"):
            rank.result()


def test_a_job_that_is_stopped_during_the_rendezvous_goes_on():
    job = python(f"""
        import os, signal, time, warpwire
        from concurrent.futures import ThreadPoolExecutor

        class Store(dict):
            def set(self, key, value): self[key] = value.encode()
            def check(self, keys): return all(key in self for key in keys)

        def run(rank):
            options = dict(device="cpu", timeout={SECONDS})
            warpwire.Communicator.from_store(store, rank, 2, **options).close()

        store = Store()
        with ThreadPoolExecutor() as pool:
            early = pool.submit(run, 1)
            while not store and not early.done():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.2)
            run(0)
            early.result()
    """)
    os.waitid(os.P_PID, job.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    time.sleep(SECONDS + 0.5)
    job.send_signal(signal.SIGCONT)
    errors = job.communicate()[1]
    assert job.returncode == 0, errors
