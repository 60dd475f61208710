"""Tags and sources of the torch backend's messages on the CPU, and `monitored_barrier`."""

import datetime

import pytest
import torch
import torch.distributed as dist
from support import PATIENCE, kill, noise, on_group, processes, same

from warpwire import AbortedError, DeadlineError, InvalidError, PeerFailedError

ROUTES = pytest.mark.parametrize("hosts", [None, 3])
#: Empty, on both sides of what fits in an envelope, and longer than the staging holds.
SIZES = 0, 1, 240, 241, 3_000_000


def tags(rank, size):
    messages = {(tag, turn): SIZES[(tag + turn) % 5] for turn in range(2) for tag in range(-2, 3)}
    data = {key: noise(seed, count) for seed, (key, count) in enumerate(messages.items())}
    if rank == 0:
        for work in [dist.isend(data[key], 1, tag=key[0]) for key in messages]:
            work.wait()
        dist.send(torch.tensor([1]), 1, tag=1)
        dist.recv(torch.tensor([0]), 1)
        dist.send(torch.arange(600.0).view(20, 30).t(), 1, tag=1 << 40)
    if rank == 1:
        for tag, turn in sorted(messages, key=lambda key: (-key[0], key[1])):
            dist.recv(tensor := torch.empty(messages[tag, turn]), 0, tag=tag)
            same(tensor, data[tag, turn])
        # The first receive must not hold up the second, whose answer its message waits for.
        last = dist.irecv(crooked := torch.zeros(30, 40)[:, ::2], 0, tag=1 << 40)
        dist.recv(answer := torch.tensor([0]), 0, tag=1)
        dist.send(answer, 0)
        last.wait()
        same(crooked, torch.arange(600.0).view(20, 30).t())
    dist.barrier()


@ROUTES
def test_tags_select_messages(hosts):
    processes(3, on_group(tags, pg_options={"hosts": hosts, "staging_bytes": 4 << 20}))


def any_source(rank, size):
    turns = 20
    if rank:
        for turn in range(turns):
            dist.send(torch.full((100 * (turn % 2) + 200,), 100 * rank + turn), 0, tag=turn % 2)
        dist.send(torch.tensor([rank]), 0, tag=2)
        return
    named = dist.irecv(last := torch.tensor([0]), 2, tag=2)
    seen = {1: [], 2: []}
    for tag in 1, 0:
        for _ in range(turns):
            source = dist.recv(tensor := torch.full((100 * tag + 200,), 0), tag=tag)
            seen[source].append(tensor.unique().item() - 100 * source)
    assert seen[1] == seen[2] == [*range(1, turns, 2), *range(0, turns, 2)]
    named.wait()
    assert (last.item(), dist.recv(last, tag=2), last.item()) == (2, 1, 1)
    with pytest.raises(PeerFailedError, match="all others have left"):
        dist.recv(last)


@ROUTES
def test_a_receive_from_any_source_keeps_each_senders_order(hosts):
    processes(3, on_group(any_source, pg_options={"hosts": hosts}))


def wrong_tag(rank, size):
    if rank == 0:
        dist.send(torch.ones(1), 1, tag=2)
        return
    with pytest.raises(PeerFailedError, match=r"has tag 1, and .* have tags \[2\]"):
        dist.recv(tensor := torch.zeros(1), 0, tag=1)
    assert tensor.item() == 0


def test_a_message_never_goes_to_a_receive_with_another_tag():
    processes(2, on_group(wrong_tag))


def unanswered(rank, size):
    first, second, third = (dist.new_group() for _ in range(3))
    dist.barrier()
    if rank == 0:
        work = dist.irecv(torch.zeros(1), group=first)
        dist.destroy_process_group(first)
        with pytest.raises(AbortedError, match="destroyed before any rank sent"):
            work.wait()
        second.set_timeout(datetime.timedelta(seconds=0.2))
        with pytest.raises(DeadlineError, match="a message with tag 4 from any rank"):
            dist.recv(torch.zeros(1), group=second, tag=4)
        with pytest.raises(InvalidError, match="should fit in 64 bits"):
            dist.recv(torch.zeros(1), group=third, tag=1 << 63)
    dist.barrier()

    work = dist.irecv(torch.zeros(1))
    kill(1)
    with pytest.raises(PeerFailedError, match="rank 1"):
        work.wait()


def test_a_receive_from_any_source_that_nobody_answers_ends():
    processes(2, on_group(unanswered), dying=[1])


def monitored(rank, size):
    group, patient = dist.new_group(), datetime.timedelta(seconds=PATIENCE)
    for _ in range(3):
        group.monitored_barrier(patient)
    dist.barrier()
    if rank == 0:
        with pytest.raises(DeadlineError, match="Ranks 1, 2 failed to pass"):
            group.monitored_barrier(datetime.timedelta(seconds=0.1), wait_all_ranks=True)
    dist.barrier()
    kill(2)
    with pytest.raises(PeerFailedError, match=r"(?i)rank 2"):
        dist.group.WORLD.monitored_barrier(patient)


@ROUTES
def test_a_monitored_barrier_names_who_is_missing(hosts):
    processes(3, on_group(monitored, pg_options={"hosts": hosts}), dying=[2])
