"""Ranks notice near twins of a tag or a type."""

import numpy
import pytest
import torch
import torch.distributed as dist
from support import DEVICE, on_group, processes

import warpwire
from warpwire import MismatchError, PeerFailedError, deep_ep

TOLD = MismatchError, PeerFailedError
TWINS = [
    ("bool", "uint8"),
    ("complex64", "float64"),
    ("U1", "S4"),
    ("datetime64[s]", "datetime64[ms]"),
    ("<f4", ">f4"),
    ("i2,i4", "i4,i2"),
]


def small(comm):
    return comm.collectives(sms=1, staging_bytes=1 << 16)


def exchange(comm, run, data, tag=0):
    (run.recv if comm.rank else run.send)(data, 1 - comm.rank, tag=tag)
    run.barrier()


@pytest.mark.parametrize("tags", [(0, 4096), (1, 1 + 2**32), (-1, 2**64 - 1), (2**64, 2**65)])
def test_tags_are_compared_in_full(tags):
    def rank(comm):
        run, data = small(comm), numpy.ones(1)
        for tag in tags:
            exchange(comm, run, data, tag)
        comm.barrier()
        with pytest.raises(TOLD, match="disagree on the tag"):
            exchange(comm, run, data, tags[comm.rank])

    warpwire.run_threads(2, rank, device="cpu")


@pytest.mark.parametrize("dtypes", TWINS)
def test_every_element_type_is_compared(dtypes):
    def rank(comm):
        for call in (
            lambda run, data: run.broadcast(data, 0),
            lambda run, data: run.all_to_all(data, data, [1, 1], [1, 1]),
            lambda run, data: exchange(comm, run, data),
        ):
            run = small(comm)
            for dtype in dtypes:
                call(run, numpy.ones(2, dtype))
            comm.barrier()
            with pytest.raises(TOLD, match="disagree on the element type"):
                call(run, numpy.ones(2, dtypes[comm.rank]))

    warpwire.run_threads(2, rank, device="cpu")


def torch_twins(rank, _):
    def of(*dtypes):
        return torch.zeros(8, dtype=dtypes[rank], device=DEVICE)

    for call in (
        lambda group: dist.all_reduce(of(torch.bool, torch.uint8), dist.ReduceOp.MAX, group),
        lambda group: dist.broadcast(of(torch.float8_e4m3fn, torch.float8_e5m2), 0, group),
        lambda group: group.allreduce([of(torch.complex64, torch.float32)[: 4 + 4 * rank]]).wait(),
    ):
        group = dist.new_group(backend="warpwire")
        with pytest.raises(TOLD, match="disagree on the element type"):  # noqa: PT012
            try:
                call(group)
            finally:
                dist.barrier(group)


def test_torch_compares_the_types_that_it_reduces_as_others():
    processes(2, on_group(torch_twins, "gloo"))


def deep_ep_twins(rank, _):
    buffer = deep_ep.Buffer(dist.group.WORLD)
    x = torch.zeros(1, 16, dtype=(torch.bfloat16, torch.float16)[rank], device=DEVICE)
    ids = torch.zeros(1, 1, dtype=torch.int64, device=DEVICE)
    counts = torch.zeros(2, dtype=torch.int32, device=DEVICE)
    with pytest.raises(warpwire.Error, match="element type"):  # noqa: PT012
        buffer.dispatch(x, num_tokens_per_expert=counts, topk_idx=ids)
        buffer.destroy()


def test_deep_ep_compares_the_type_of_its_rows():
    processes(2, on_group(deep_ep_twins, "gloo"))
