"""How ranks connect: their secret, their options, and the launcher's terminal."""

import datetime
import functools
import os
import pty
import select
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from support import PATIENCE, on_group, processes, python

import warpwire
import warpwire.deep_ep


def by_store(store, rank, size):
    return warpwire.Communicator.from_store(store, rank, size, device="cpu", timeout=3600)


def by_group(store, rank, size):
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    return warpwire.Communicator.from_group(device="cpu", timeout=3600)


def by_backend(store, rank, size):
    dist.init_process_group("warpwire", store=store, rank=rank, world_size=size)


def by_deep_ep(store, rank, size):
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    return warpwire.deep_ep.Buffer(dist.group.WORLD, 1 << 20)


def meet(way, environments, store, rank, size):
    """The error, if any."""
    os.environ.pop("WARPWIRE_JOB_KEY", None)
    os.environ.update(environments[rank])
    try:
        way(store, rank, size)
    except warpwire.Error as error:
        return f"{type(error).__name__}: {error}"


def homes(folder, *names):
    for name in names:
        (folder / name).mkdir(exist_ok=True)
    return [{"HOME": str(folder / name)} for name in names]


@pytest.mark.parametrize("way", [by_store, by_group, by_backend, by_deep_ep])
def test_ranks_with_different_secrets_are_all_told_what_to_do(way, tmp_path):
    keys = [{"WARPWIRE_JOB_KEY": key} for key in "ab"]
    for environments in keys, homes(tmp_path, "a", "b"):
        for error in processes(2, functools.partial(meet, way, environments)):
            assert error.startswith("MismatchError: rank 0 and rank 1 have different job keys")
            assert "set WARPWIRE_JOB_KEY" in error


def test_the_variable_serves_hosts_that_share_no_home(tmp_path):
    environments = [home | {"WARPWIRE_JOB_KEY": "k"} for home in homes(tmp_path, "a", "b")]
    assert processes(2, functools.partial(meet, by_store, environments)) == [None, None]


def test_a_key_that_others_can_read_is_refused_on_all_ranks(tmp_path):
    environments = homes(tmp_path, "a", "b")
    key = tmp_path / "b/.warpwire/key"
    key.parent.mkdir()
    key.write_text("0" * 32)
    key.chmod(0o644)
    for error in processes(2, functools.partial(meet, by_store, environments)):
        assert f"other users have access to the key file {key}" in error


def record_parts(home, store, rank, size):
    os.environ.pop("WARPWIRE_JOB_KEY", None)
    os.environ["HOME"], seen = home, []

    def gather(part, _):
        seen.append(part)
        store.set(f"{len(seen)}/{rank}", part)
        return [store.get(f"{len(seen)}/{other}") for other in range(size)]

    with warpwire.Communicator.connect(gather, rank, size, device="cpu") as comm:
        comm.barrier()
    return b"".join(seen)


def test_the_key_is_made_on_first_use_and_stays_out_of_the_store(tmp_path):
    parts = b"".join(processes(3, functools.partial(record_parts, str(tmp_path))))
    key = (tmp_path / ".warpwire/key").read_text().strip()
    assert len(key) == 32
    assert key.encode() not in parts
    assert bytes.fromhex(key) not in parts


def route(**options):
    return warpwire.run_threads(2, lambda comm: comm.route(1 - comm.rank), **options)[0]


def test_threads_need_no_key_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert route(device="cpu") == "direct"
    assert not list(tmp_path.iterdir())


def test_the_forms_of_a_timeout():
    def timeout(given):
        with warpwire.Communicator.from_env(device="cpu", timeout=given) as comm:
            return comm.timeout

    year = 365 * 24 * 3600
    forms = None, 2, 0.25, datetime.timedelta(seconds=5), float("inf"), datetime.timedelta.max
    assert [timeout(given) for given in forms] == [30, 2, 0.25, 5, year, year]
    for bad in 0, -1, float("nan"), -float("inf"), 2 * year, "5", True, datetime.timedelta():
        with pytest.raises(warpwire.InvalidError, match="timeout is"):
            timeout(bad)


def test_none_is_every_options_default():
    assert route(device="cpu", net=None, hosts=None, settings=None) == "direct"
    for off in None, False, 0, "off":
        assert route(device="cpu", settings={"WARPWIRE_CHAOS": off}) == "direct"


def subgroups(rank, size):
    sums = []
    for ranks in [0, 1, 2], [0, 1], [2]:
        group, x = dist.new_group(ranks), torch.ones(1)
        if rank in ranks:
            dist.all_reduce(x, group=group)
            with warpwire.Communicator.from_group(group, device="cpu") as comm:
                sums.append((x.item(), comm.route(comm.size - 1 - comm.rank)))
    return sums


def on_three_hosts(*place):
    os.environ["WARPWIRE_HOSTS"] = "3"
    return on_group(subgroups)(*place)


def test_the_hosts_variable_serves_groups_of_every_size():
    first, _, last = processes(3, on_three_hosts)
    assert first == [(3, "tcp"), (2, "tcp")]
    assert last == [(3, "tcp"), (1, "direct")]


def test_deep_ep_does_not_hide_a_faulty_driver(monkeypatch):
    def faulty():
        raise warpwire.SystemCallError("the NVIDIA driver cannot be used")

    monkeypatch.delenv("WARPWIRE_DEVICE")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(warpwire._native, "has_gpu", faulty)
    with pytest.raises(warpwire.SystemCallError, match="driver"):
        warpwire.deep_ep._buffer.connect(None, None, {})


def test_half_of_a_launchers_variables_are_refused():
    code = "import warpwire; warpwire.Communicator.from_env()"
    for variables in {"WORLD_SIZE": "2"}, {"RANK": "0", "WORLD_SIZE": "2"}:
        _, errors = python(code, env=os.environ | variables).communicate(timeout=PATIENCE)
        assert "InvalidError" in errors
        assert "MASTER_PORT" in errors


RANK = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGCONT, signal.SIGTERM])
print("ready", flush=True)
print("read", input(), flush=True)
signal.sigwait([signal.SIGCONT])
print("continued", flush=True)
signal.sigwait([signal.SIGINT])
print("interrupted", flush=True)
print("next", signal.Signals(signal.sigwait([signal.SIGINT, signal.SIGTERM])).name, flush=True)
"""


def test_the_terminal_serves_the_ranks_of_warpwire_run(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    ours, theirs = pty.openpty()
    shell = subprocess.Popen(
        ["setsid", "--ctty", "bash", "--norc", "-i"],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"HISTFILE": str(tmp_path / "history"), "LC_ALL": "C"},
    )

    def answer(keys, expected):
        os.write(ours, keys.encode())
        screen = ""
        while expected not in screen:
            assert select.select([ours], [], [], PATIENCE)[0], screen
            screen += os.read(ours, 4096).decode()

    try:
        rank = tmp_path / "rank.py"
        answer(f"{sys.executable} -m warpwire run -n 1 -- {sys.executable} {rank}\n", "ready")
        answer("hello\n", "read hello")
        answer("\x1a", "Stopped")
        answer("fg\n", "continued")
        # Ctrl-C comes once. The next signal is the launcher's, after its patience has run out.
        answer("\x03", "next SIGTERM")
        answer("echo status $?\n", "status 130")
    finally:
        shell.kill()
        shell.wait()
        os.close(ours)
        os.close(theirs)
