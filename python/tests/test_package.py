"""The wheel as a whole: its import, its command, signals, and the interpreter's exit."""

import inspect
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, python

import warpwire

COMMAND = sys.executable, "-m", "warpwire"


def test_importing_starts_nothing():
    child = python("""
        import os, sys
        state = lambda: (os.listdir("/proc/self/task"), os.listdir("/proc/self/fd"))
        before = state()
        import warpwire
        assert state() == before
        assert "libcuda" not in open("/proc/self/maps").read()
        assert not {"torch", "numpy", "distributed"} & set(sys.modules)
    """)
    assert child.communicate() == ("", "")


def test_the_command_runs_the_sample():
    sample = ROOT / "examples/data/granite-layer12.safetensors"
    command = [
        *COMMAND,
        "moe",
        "--input",
        sample,
        "--experts",
        "32",
        "--ranks",
        "2",
        "--iters",
        "1",
    ]
    report = json.loads(
        subprocess.run([*command, "--json"], check=True, capture_output=True).stdout
    )
    assert os.environ["WARPWIRE_DEVICE"] in json.dumps(report)
    refused = subprocess.run([*COMMAND, "moe"], capture_output=True, text=True)
    assert refused.returncode == 2
    assert "--experts" in refused.stderr


def test_the_stub_matches_the_native_module():
    stub = Path(warpwire.__file__).with_name("_native.pyi").read_text()
    for name, item in vars(warpwire._native).items():
        if not name.startswith("_"):
            assert f" {name}" in stub or f"\n{name}:" in stub
            methods = vars(item) if inspect.isclass(item) else ()
            assert all(f"def {one}(" in stub for one in methods if not one.startswith("_"))


def test_the_examples_in_the_manual_run():
    page = (ROOT / "docs/python.md").read_text()
    code = page.split("```python\n")[1].split("```")[0]
    subprocess.run(
        [*COMMAND, "run", "-n", "2", "--", sys.executable, "-c", code],
        check=True,
        env=os.environ | {"WARPWIRE_DEVICE": "cpu"},
    )


TWO_THREADS = """
table, meeting = [0, 0], threading.Barrier(2)
def join(rank):
    def gather(part, _):
        table[rank] = part
        meeting.wait()
        parts = table.copy()
        meeting.wait()
        return parts
    return warpwire.Communicator.connect(gather, rank, 2)
threading.Thread(target=lambda: (join(1), time.sleep(60)), daemon=True).start()
"""
WAITS = {
    "connect": "os.environ.update(WARPWIRE_RANK='0', WARPWIRE_WORLD_SIZE='2', WARPWIRE_JOB_KEY='k',"
    "WARPWIRE_ROOT='127.0.0.1:0'); warpwire.Communicator.from_env()",
    "barrier": TWO_THREADS + "join(0).barrier()",
    "stream": "warpwire.Communicator.from_env().rma().wait_signal([0], 0)",
    "threads": "warpwire.run_threads(2, lambda comm: comm.rma().wait_signal([0], 0))",
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_lets_other_threads_run_and_answers_ctrl_c(wait):
    # The signal comes from a Python thread, which could not run if the wait held the GIL.
    # A shell's background job starts with it ignored.
    child = python(
        "import os, signal, threading, time, warpwire\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()\n" + WAITS[wait],
        env=os.environ | {"WARPWIRE_DEVICE": "cpu", "WARPWIRE_TIMEOUT_MS": "600000"},
    )
    try:
        assert child.communicate(timeout=50)[1].endswith("KeyboardInterrupt\n")
    finally:
        child.kill()
    assert child.returncode == -signal.SIGINT


def launch(code):
    command = [*COMMAND, "run", "-n", "2", "--", sys.executable, "-c", inspect.cleandoc(code)]
    environment = os.environ | {"WARPWIRE_DEVICE": "cpu", "WARPWIRE_TIMEOUT_MS": "600000"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=100)


def test_the_exit_finishes_what_was_enqueued_and_a_forked_child_disturbs_nothing():
    done = launch("""
        import os, sys, warnings, warpwire
        # From 3.12 on, Python warns of any fork beside a thread.
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        comm = warpwire.Communicator.from_env()
        collectives, stream = comm.collectives(), comm.stream()
        if os.fork() == 0:
            sys.exit()
        os.wait()
        comm.barrier()
        data = comm.buffer(1 << 20, "float32")
        collectives.all_reduce(data, data, stream=stream)
        if comm.rank == 1:
            stream.synchronize()
    """)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_uncaught_exception_ends_the_peers_waits():
    done = launch("""
        import warpwire
        comm = warpwire.Communicator.from_env()
        collectives = comm.collectives()
        assert comm.rank == 1, "no such file"
        try:
            collectives.barrier()
        except warpwire.PeerFailedError as error:
            print(error)
    """)
    assert "rank 0" in done.stdout
    assert "AssertionError: no such file" in done.stdout
