"""Ranks that join a running communicator."""

import os
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, python

import warpwire


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    """Several ranks are threads of one process, for which MPS has too few queues."""
    monkeypatch.setenv("WARPWIRE_DEVICE", "cpu")


def greet(comm):
    return comm.all_gather(bytes([comm.rank])), comm.parent_ranks


def joined(job):
    with warpwire.Communicator.join(job) as comm:
        return greet(comm)


def test_a_process_joins_through_its_environment_and_a_thread_through_a_job():
    def old(comm):
        invitation = comm.invite(2)
        first, second = pickle.loads(pickle.dumps(invitation.jobs))
        assert (first.rank, second.rank, second.size) == (2, 3, 4)
        assert first.key not in repr(first)
        if comm.rank == 0:
            code = """
                import warpwire
                with warpwire.Communicator.from_env() as comm:
                    print(comm.rank, len(comm.all_gather(bytes([comm.rank]))))
            """
            started.extend([python(code, env=os.environ | first.variables())])
            started.append(pool.submit(joined, second))
        with comm.grow(invitation, timeout=PATIENCE) as grown:
            found = greet(grown)
        with pytest.raises(warpwire.InvalidError, match="Invitation is closed"):
            comm.grow(invitation)
        comm.barrier()
        return found

    started, wanted = [], ([b"\0", b"\1", b"\2", b"\3"], [0, 1, None, None])
    with ThreadPoolExecutor() as pool:
        assert warpwire.run_threads(2, old) == [wanted] * 2
        assert started[0].communicate(timeout=PATIENCE)[0] == "2 4\n"
        assert started[1].result()[0] == wanted[0]


def test_a_rank_can_be_started_before_its_invitation():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        root = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor() as pool, warpwire.Communicator.from_env() as comm:
        early = pool.submit(joined, warpwire.Job(1, 2, root, "a long secret"))
        with comm.grow(comm.invite(root=root, key="a long secret")) as grown:
            assert greet(grown) == ([b"\0", b"\1"], [0, None])
        assert early.result()[0] == [b"\0", b"\1"]


def test_a_communicator_outlives_invitations_that_fail():
    with warpwire.Communicator.from_env() as comm, warpwire.Communicator.from_env() as other:
        with pytest.raises(warpwire.DeadlineError):
            comm.grow(comm.invite(), timeout=0.1)
        with pytest.raises(warpwire.InvalidError, match="another communicator"):
            comm.grow(other.invite())
        with pytest.raises(warpwire.InvalidError, match="without root"):
            comm.invite(key="secret")
        with pytest.raises(warpwire.InvalidError, match="negative"):
            comm.invite(-1)
        assert comm.all_gather(b"still here") == [b"still here"]
