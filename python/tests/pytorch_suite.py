"""Runs PyTorch's own `distributed_test` on the backend, on the CPU.

    python pytorch_suite.py [--backend gloo] [--ranks N] [PATTERN ...]

It runs the tests whose names match one of the regular expressions, or else all of them. Their code
is not changed. They choose what to do by the backend's name, and know only PyTorch's own. So they
are imported for gloo, and then make their groups with a name that compares equal to "gloo".
"""

import argparse
import collections
import importlib
import multiprocessing
import os
import re
import sys
import tempfile
import time
import unittest
from pathlib import Path

PATIENCE = 150


class LikeGloo(str):
    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")

    def __ne__(self, other):
        return not self == other


def load(backend, size, folder):
    """Returns the tests' module, and a class that has them all."""
    os.environ.update(
        BACKEND="gloo",
        WORLD_SIZE=str(size),
        TEMP_DIR=folder,
        INIT_METHOD=f"file://{folder}/again",
        MASTER_ADDR="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",
    )
    importlib.import_module("warpwire.torch")
    importlib.import_module("torch._dynamo")
    module = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    module.BACKEND = LikeGloo(backend)
    return module, type("Tests", (module.TestDistBackend, module.DistributedTest._DistTestBase), {})


def rank_main(module, tests, rank, name, folder, pipe):
    os.environ["TEMP_DIR"], module.INIT_METHOD = folder, f"file://{folder}/again"
    log = os.open(f"{folder}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    tests._run(rank, name, f"{folder}/store", pipe)


def run(module, tests, size, name):
    """Returns "passed", "skipped" or "failed", and what the ranks printed."""
    test = getattr(tests, name)
    if hasattr(test, "_skipped_reason") or getattr(test, "__unittest_skip__", False):
        return "skipped", ""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        for part in "barrier", "test_dir":
            Path(folder, part).mkdir()
        pipes = [context.Pipe() for _ in range(size)]
        ranks = [
            context.Process(target=rank_main, args=(module, tests, rank, name, folder, theirs))
            for rank, (_, theirs) in enumerate(pipes)
        ]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + PATIENCE
        for rank in ranks:
            rank.join(max(deadline - time.monotonic(), 0))
            rank.kill()
            rank.join()
        codes = {rank.exitcode for rank in ranks}
        if codes <= {skip.exit_code for skip in module.TEST_SKIPS.values()}:
            return "skipped", ""
        return "passed" if codes == {0} else "failed", Path(folder, "log").read_text()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", default="warpwire")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("patterns", nargs="*", default=[""])
    args = parser.parse_args()
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        module, tests = load(args.backend, args.ranks, folder)
        for name in unittest.defaultTestLoader.getTestCaseNames(tests):
            if any(re.search(pattern, name) for pattern in args.patterns):
                began = time.monotonic()
                outcome, log = run(module, tests, args.ranks, name)
                counts[outcome] += 1
                print(f"{outcome:7} {time.monotonic() - began:5.1f} s  {name}", flush=True)
                if outcome == "failed":
                    print(log, flush=True)
    print(", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped")))
    return int(counts["failed"] > 0 or not counts["passed"])


if __name__ == "__main__":
    sys.exit(main())
