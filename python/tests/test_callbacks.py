"""The callbacks of the torch backend's CPU futures, and the calls that they make."""

import functools
import time

import pytest
import torch
import torch.distributed as dist
from support import DEVICE, PATIENCE, on_group, processes, same
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from warpwire import MismatchError, PeerFailedError
from warpwire.torch import _callbacks


def total(value, group=None):
    return dist.all_reduce(torch.tensor([value]), group=group, async_op=True).get_future()


def chains(rank, size):
    store, other, ran = dist.group.WORLD.get_group_store(), dist.new_group(), []

    def again(future):
        ran.append(value := future.value()[0].item())
        return total(value).then(lambda inner: total(inner.value()[0].item()).wait()).wait()

    # All of rank 0's callbacks are added before any future is complete, and rank 1's afterwards.
    if rank == 1:
        store.wait(["added"])
    futures, elsewhere = [], []
    for value in range(1, 5):
        first = total(value)
        if rank == 1:
            first.wait()
        futures += [first.then(again), total(100 * value)]
        futures[-2] = futures[-2].then(again)
        first.add_done_callback(lambda _, value=value: elsewhere.append(total(-value, other)))
    store.set("added", "")
    total(0).then(lambda _: None).wait()
    assert ran == [2, 8, 4, 16, 6, 24, 8, 32]
    found = sorted(future.wait()[0].item() for future in futures + elsewhere)
    assert found == [-8, -6, -4, -2, 32, 64, 96, 128, 200, 400, 600, 800]


def test_calls_from_callbacks_take_the_place_where_those_were_added():
    processes(2, on_group(chains))


def answers(rank, size):
    if rank == 1:
        for value in 1, 2:
            dist.send(tensor := torch.tensor([value]), 0)
            dist.recv(tensor, 0)
            assert tensor.item() == 10 * value
        return
    futures = [dist.irecv(torch.tensor([0]), 1).get_future() for _ in range(2)]
    torch.futures.wait_all(
        [one.then(lambda done: dist.send(10 * done.value()[0], 1)) for one in futures]
    )


def test_a_callback_does_not_wait_for_later_calls():
    processes(2, on_group(answers))


def fails(rank, size):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        total(1).then(lambda _: 1 / 0).wait()
    future = dist.all_reduce(torch.ones(1 + rank), async_op=True).get_future()
    with pytest.raises(RuntimeError, match=f"{MismatchError.__name__}|{PeerFailedError.__name__}"):
        torch.futures.wait_all([future.then(lambda done: done.value())])


def test_errors_pass_through_callbacks():
    processes(2, on_group(fails))


def power_sgd(rank, size):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*[torch.nn.Linear(32, 32, bias=False) for _ in range(4)])
    model = torch.nn.parallel.DistributedDataParallel(layers.to(DEVICE), bucket_cap_mb=0.001)
    state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    torch.manual_seed(rank)
    for _ in range(5):
        model(torch.randn(8, 32, device=DEVICE)).square().mean().backward()
    mine = torch.cat([one.grad.flatten() for one in layers.parameters()])
    dist.all_gather(both := [mine.clone(), mine.clone()], mine)
    same(*both)


def test_ddp_with_a_hook_that_chains_calls():
    processes(2, on_group(power_sgd))


def beside_the_program(rank, size):
    """Rank 0 adds each callback before its future is complete, and rank 1 afterwards."""
    store, other = dist.group.WORLD.get_group_store(), dist.new_group()
    ways = [(other, lambda one: one), (None, lambda one: torch.futures.collect_all([one]))]
    for turn, (group, wrap) in enumerate(ways):
        if rank == 1:
            store.wait([f"added/{turn}"])
        first = wrap(total(1))
        if rank == 1:
            first.wait()
        second = first.then(lambda _, group=group: total(10, group).wait())
        if rank == 0:
            store.set(f"added/{turn}", "")
        assert total(100, group).wait()[0].item() == 200
        assert second.wait()[0].item() == 20


def test_callbacks_come_before_later_calls_on_any_group():
    processes(2, on_group(beside_the_program))


def with_transfers(rank, size):
    """Rank 0's callbacks are added before their futures are complete."""
    _callbacks.GRACE_SECONDS = PATIENCE
    store, first, second = dist.group.WORLD.get_group_store(), torch.tensor([1]), torch.tensor([2])
    if rank == 0:
        total(0).then(lambda _: dist.send(first, 1))
        store.set("sending", "")
        dist.send(second, 1)
        dist.irecv(torch.zeros(1), 1).get_future().then(lambda _: dist.all_reduce(first))
        store.set("reducing", "")
    else:
        store.wait(["sending"])
        total(0)
        for tensor in first, second:
            dist.recv(tensor, 0)
        store.wait(["reducing"])
        dist.send(torch.zeros(1), 0)
        dist.all_reduce(first)
    dist.all_reduce(second)
    return first.item(), second.item()


def test_callbacks_come_before_later_calls_where_either_is_a_transfer():
    assert processes(2, on_group(with_transfers)) == [(2, 4)] * 2


def passed(calls, rank, size):
    """The callback's future needs the later call."""
    _callbacks.GRACE_SECONDS, tensor = 0.01, torch.zeros(1)
    store = dist.group.WORLD.get_group_store()
    if rank == 1:
        dist.recv(tensor, 0)
        store.wait(["sent"])
        dist.isend(tensor, 0)
        store.wait(["over"])
        return
    future = dist.irecv(tensor, 1).get_future().then(lambda _: calls and dist.send(tensor, 1))
    dist.send(torch.zeros(1), 1)
    store.set("sent", "")
    if calls:
        with pytest.raises(RuntimeError, match="has been passed"):
            future.wait()
    else:
        future.wait()
    store.set("over", "")


@pytest.mark.parametrize("calls", [False, True])
def test_a_callback_that_had_to_be_passed_makes_no_call_out_of_order(calls):
    processes(2, on_group(functools.partial(passed, calls)))


def through_another_group(rank, size):
    store, other = dist.group.WORLD.get_group_store(), dist.new_group()

    def there_and_back(_):
        if rank == 1:
            store.wait(["inner"])
        future = total(2, other).then(lambda _: total(3).wait())
        store.set("inner", "")
        return future.wait()

    if rank == 1:
        store.wait(["outer"])
    future, later = total(1).then(there_and_back), total(100)
    store.set("outer", "")
    return future.wait()[0].item(), later.wait()[0].item()


def test_an_inner_callback_keeps_the_outer_ones_place():
    assert processes(2, on_group(through_another_group)) == [(6, 200)] * 2


def never_asks(rank, size):
    def recovers(future):
        try:
            return future.value()
        except RuntimeError:
            return "recovered"

    work = dist.all_reduce(tensor := torch.ones(1 + rank), async_op=True)
    with pytest.raises(RuntimeError, match="disagree"):
        work.get_future().then(lambda _: tensor).then(lambda _: tensor).wait()
    assert work.get_future().then(recovers).wait() == "recovered"
    with pytest.raises(RuntimeError, match="disagree"):
        work.result()


def test_a_failed_calls_result_is_not_passed_on():
    processes(2, on_group(never_asks))


def polls(rank, size):
    group = dist.new_group()
    work = dist.all_reduce(torch.ones(1 + rank), group=group, async_op=True)
    while not work.is_completed():
        time.sleep(0.01)
    with pytest.raises(RuntimeError, match="disagree"):
        dist.destroy_process_group(group)


def test_a_failure_that_was_taken_for_completion_fails_destroy():
    processes(2, on_group(polls))
