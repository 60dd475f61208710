"""Ranks as processes, forked from one that has imported torch already."""

import datetime
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

import warpwire
import warpwire.torch

DEVICE = os.environ["WARPWIRE_DEVICE"]
ROOT = Path(__file__).parents[2]
PATIENCE = 120

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["torch", "torch._dynamo", "numpy", "pytest", "warpwire.deep_ep"])


def _rank(function, rank, size, path, results):
    global _job
    _job = dist.FileStore(path, size), rank, size
    try:
        results.send((True, function(*_job)))
    except BaseException:
        results.send((False, traceback.format_exc()))


def kill(victim):
    """All ranks call it. The victim dies once none of the others is still in an earlier call."""
    store, rank, size = _job
    store.set(f"kill/{rank}", "")
    if rank == victim:
        store.wait([f"kill/{other}" for other in range(size)])
        os.kill(os.getpid(), signal.SIGKILL)


def processes(size, function, dying=()):
    """The results of `function(store, rank, size)`. The ranks in `dying` must give none."""
    with tempfile.TemporaryDirectory() as folder:
        ends, children, results = {}, [], {}
        for rank in range(size):
            ours, theirs = context.Pipe(duplex=False)
            children.append(
                context.Process(target=_rank, args=(function, rank, size, f"{folder}/s", theirs))
            )
            children[-1].start()
            theirs.close()
            ends[ours] = rank
        try:
            while ends:
                ready = wait(list(ends), PATIENCE)
                assert ready, f"ranks {list(ends.values())} hang"
                for end in ready:
                    rank = ends.pop(end)
                    try:
                        results[rank] = end.recv()
                    except EOFError:
                        assert rank in dying, f"rank {rank} died"
        finally:
            for child in children:
                child.join(0 if ends else 10)
                child.kill()
    failures = [f"rank {rank}: {text}" for rank, (ok, text) in results.items() if not ok]
    assert not failures, "\n".join(failures)
    assert not set(dying) & set(results)
    return [results[rank][1] for rank in sorted(results)]


class on_comm:
    """Turns a function of a communicator into one for `processes`."""

    def __init__(self, function, **options):
        self.function, self.options = function, options

    def __call__(self, store, rank, size):
        with warpwire.Communicator.from_store(store, rank, size, **self.options) as comm:
            return self.function(comm)


class on_group:
    """Turns a function of the rank and size into one for `processes`, within a default group."""

    def __init__(self, function, backend="warpwire", timeout=PATIENCE, **options):
        self.function, self.backend, self.timeout, self.options = (
            function,
            backend,
            timeout,
            options,
        )

    def __call__(self, store, rank, size):
        timeout = datetime.timedelta(seconds=self.timeout)
        dist.init_process_group(
            self.backend, store=store, rank=rank, world_size=size, timeout=timeout, **self.options
        )
        result = self.function(rank, size)
        if dist.is_initialized():
            dist.destroy_process_group()
        return result


def python(code, **options):
    """Starts a fresh interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **pipes, **options)


def noise(seed, *shape, dtype=torch.float32):
    """Small whole numbers, so that sums and products are exact in any order."""
    values = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed))
    return (values.abs() if dtype == torch.uint8 else values).to(dtype)


def same(found, wanted):
    torch.testing.assert_close(found.cpu(), wanted.cpu(), rtol=0, atol=0)
