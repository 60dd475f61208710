"""What a job loads when it starts, and what its errors lead with."""

import errno
import os
import re
import socket

import pytest
import torch
import torch.distributed as dist
from support import DEVICE, on_group, processes, python

import warpwire

JOB = """
    import torch, torch.distributed as dist, warpwire.torch
    dist.init_process_group("warpwire", store=dist.HashStore(), rank=0, world_size=1)
    x = torch.ones(4, device="cuda")
    dist.all_reduce(x)
    assert x.tolist() == [1] * 4
    dist.destroy_process_group()
"""


@pytest.mark.skipif(DEVICE != "cuda", reason="needs WARPWIRE_DEVICE=cuda")
def test_an_all_reduce_loads_no_kernel_of_moe_or_of_the_benchmarks():
    job = python(JOB, env=os.environ | {"WARPWIRE_LOG": "debug"})
    log = job.communicate(timeout=120)[1]
    assert job.returncode == 0, log
    loaded = set(re.findall(r'kernel="(\w+::\w+)', log))
    assert loaded == {"warpwire_kernels::collectives", "warpwire_kernels::rma"}


def disagree(rank, _):
    with pytest.raises((warpwire.MismatchError, warpwire.PeerFailedError)) as raised:
        dist.all_reduce(torch.ones(4, dtype=[torch.float32, torch.int32][rank]))
    return str(raised.value).splitlines()[0]


def test_the_first_line_of_an_error_names_the_call_and_no_source_file():
    lines = processes(2, on_group(disagree))
    assert all("in `all_reduce`: " in line and ".rs" not in line for line in lines), lines
    assert any("ranks disagree on the element type" in line for line in lines), lines


def test_an_error_of_the_system_keeps_its_errno(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        root = f"127.0.0.1:{taken.getsockname()[1]}"
        for name, value in {"RANK": 0, "WORLD_SIZE": 2, "ROOT": root, "JOB_KEY": "key"}.items():
            monkeypatch.setenv(f"WARPWIRE_{name}", str(value))
        with pytest.raises(warpwire.SystemCallError) as raised:
            warpwire.Communicator.from_env(device="cpu")
    assert (raised.value.errno, raised.value.cuda_error) == (errno.EADDRINUSE, None)


@pytest.mark.parametrize(
    "call",
    [
        lambda comm: comm.rma().signal(-1, 0),
        lambda comm: comm.rma().wait_signal([0], 2**64),
        lambda comm: comm.collectives(sms=-1),
        lambda comm: comm.collectives().send(torch.ones(1), -1),
        lambda comm: comm.devcomm(signals=-1),
        lambda comm: comm.split(-1),
        lambda comm: comm.shrink([-1]),
    ],
)
def test_a_negative_number_is_an_invalid_argument(call):
    comm = warpwire.Communicator.from_env(device="cpu")
    with pytest.raises(warpwire.InvalidError, match="negative, or too large"):
        call(comm)
    comm.abort("the test is over")
    comm.close()
