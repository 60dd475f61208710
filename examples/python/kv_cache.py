"""Paged KV cache, from prefill workers to decode workers that join and die while it runs.

    python kv_cache.py

Each pair of workers has a communicator of its own, so a death disturbs no other pair, and each
worker registers its one cache with all of its communicators. A prefill worker says where a
request's pages lie. The decode worker gets them and answers, and only then are they used again.
A request whose decode worker dies goes to another.

Do not run it under MPS, where killing a process can hang the GPU for the others.
"""

import contextlib
import itertools
import multiprocessing
import os
import random
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

import warpwire

LAYERS, PAGES, PAGE = 4, 64, (2, 16, 128)  # A page has the keys and values of 16 tokens.
MOST_PAGES, PREFILL_WORKERS, DECODE_WORKERS = 8, 2, 3
PREFILL, DECODE = 0, 1  # The ranks of a pair
OFFERED, TAKEN = 0, 1  # Its signals
REST, PATIENCE = 0.001, 60  # Seconds

Request = tuple[int, list[int]]  # Its number, and its pages


class Pair:
    """What one prefill worker and one decode worker share."""

    def __init__(self, comm: warpwire.Communicator, cache: torch.Tensor) -> None:
        self.comm, self.rma = comm, comm.rma(signals=2)
        self.cache = comm.register("cache", cache)
        self.mailbox = comm.window("mailbox", 2 + MOST_PAGES, "int64")
        self.request: Request | None = None


@dataclass
class Router:
    """Stands in for the service that introduces workers to each other."""

    knocks: list[Any]  # For each prefill worker, a queue of the decode workers that want to join
    jobs: list[Any]  # For each decode worker, a queue of its invitations
    served: list[Any]  # For each decode worker, a semaphore that counts its requests
    stop: Any


def options() -> warpwire.Options:
    device = os.environ.get("WARPWIRE_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
    return {"device": device, "timeout": PATIENCE, "settings": {"WARPWIRE_ON_FAULT": "continue"}}


def new_cache() -> torch.Tensor:
    cache = torch.zeros(LAYERS, PAGES, *PAGE, dtype=torch.bfloat16, device=str(options()["device"]))
    cache.share_memory_()  # The emulator needs this, and a GPU ignores it.
    return cache


def attention_state(number: int, pages: int, like: torch.Tensor) -> torch.Tensor:
    """Stands in for the model."""
    generator = torch.Generator().manual_seed(number)
    return torch.randn(LAYERS, pages, *PAGE, generator=generator).to(like)


def prefill(me: int, router: Router) -> None:
    cache, free = new_cache(), list(range(PAGES))
    numbers, done = itertools.count(me, PREFILL_WORKERS), 0
    pairs: list[Pair] = []
    orphans: deque[Request] = deque()

    def compute() -> Request:
        random.shuffle(free)
        number, pages = next(numbers), [free.pop() for _ in range(random.randint(1, MOST_PAGES))]
        cache[:, pages] = attention_state(number, len(pages), cache)
        return number, pages

    def offer(pair: Pair) -> None:
        number, pages = pair.request = orphans.popleft() if orphans else compute()
        letter = torch.tensor([number, len(pages), *pages], device=cache.device)
        pair.rma.put(DECODE, pair.mailbox[: len(letter)], letter, signal=OFFERED)

    with warpwire.Communicator.from_env(**options()) as alone:
        while not router.stop.is_set() or len(free) < PAGES:
            if not (pairs and router.knocks[me].empty()):
                newcomer, invitation = router.knocks[me].get(), alone.invite()
                router.jobs[newcomer].put(invitation.jobs[0])
                pairs.append(Pair(alone.grow(invitation), cache))
            for pair in list(pairs):
                try:
                    if not pair.request and (orphans or not router.stop.is_set()):
                        offer(pair)
                    if pair.request and pair.rma.wait_any([(DECODE, TAKEN)], timeout=REST):
                        free += pair.request[1]
                        pair.request, done = None, done + 1
                except warpwire.PeerFailedError:
                    orphans.extend([pair.request] if pair.request else [])
                    pairs.remove(pair)
                    pair.comm.close()
                    print(f"prefill worker {me} lost a decode worker", flush=True)
        for pair in pairs:
            pair.comm.close()
    assert next(numbers) == me + done * PREFILL_WORKERS
    print(f"prefill worker {me} handed over all of its {done} requests", flush=True)


def decode(me: int, router: Router) -> None:
    cache, pairs = new_cache(), []
    for knocks in router.knocks:
        knocks.put(me)
        pairs.append(Pair(warpwire.Communicator.join(router.jobs[me].get(), **options()), cache))
    print(f"decode worker {me} joined", flush=True)

    def take(pair: Pair) -> None:
        number, count, *theirs = torch.from_dlpack(pair.mailbox).tolist()
        ours = random.sample(range(PAGES), count)
        for layer in range(LAYERS):
            pair.rma.get_pages(PREFILL, pair.cache[layer], pair.cache[layer], ours, theirs[:count])
        pair.rma.signal(PREFILL, TAKEN)
        pair.comm.synchronize()
        assert torch.equal(cache[:, ours], attention_state(number, count, cache))
        router.served[me].release()

    while pairs:
        for pair in list(pairs):
            try:
                if pair.rma.wait_any([(PREFILL, OFFERED)], timeout=REST):
                    take(pair)
            except warpwire.PeerFailedError:
                pairs.remove(pair)
                pair.comm.close()


def main() -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    router = Router(
        [context.SimpleQueue() for _ in range(PREFILL_WORKERS)],
        [context.SimpleQueue() for _ in range(DECODE_WORKERS)],
        [context.Semaphore(0) for _ in range(DECODE_WORKERS)],
        context.Event(),
    )
    with contextlib.ExitStack() as stack:

        def start(role: Any, index: int) -> Any:
            worker = context.Process(target=role, args=(index, router))
            worker.start()
            stack.callback(worker.kill)
            return worker

        workers = [start(prefill, index) for index in range(PREFILL_WORKERS)]
        for index in range(DECODE_WORKERS):
            workers.append(start(decode, index))
            for _ in range(10):
                assert router.served[index].acquire(timeout=PATIENCE), "a worker is stuck"
            if index == 1:
                workers.pop(PREFILL_WORKERS).kill()
                print("decode worker 0 was killed", flush=True)
        router.stop.set()
        for worker in workers:
            worker.join(PATIENCE)
            assert worker.exitcode == 0


if __name__ == "__main__":
    main()
