"""The threads that all process groups share. An idle group has none."""

from __future__ import annotations

import collections
import os
import queue
import threading
from collections.abc import Callable
from typing import TypeAlias

#: A task must not raise.
Task: TypeAlias = Callable[[], None]

#: How long a thread waits for another task before it ends.
LINGER_SECONDS = 1.0
#: How long the interpreter's exit waits for tasks that no group waits for.
EXIT_SECONDS = 5.0


class Workers:
    """Starts each task at once, since any can be waiting for any other."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._idle: list[queue.SimpleQueue[Task]] = []
        self._busy = 0

    def run(self, task: Task) -> None:
        with self._changed:
            self._busy += 1
            if self._idle:
                self._idle.pop().put(task)
                return
        tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        tasks.put(task)
        thread = threading.Thread(None, self._serve, "warpwire-worker", [tasks], daemon=True)
        try:
            thread.start()
        except RuntimeError:
            # The interpreter is exiting, or the system has no more threads.
            with self._changed:
                self._busy -= 1
            task()

    def _serve(self, tasks: queue.SimpleQueue[Task]) -> None:
        while True:
            try:
                tasks.get(timeout=LINGER_SECONDS)()
            except queue.Empty:
                with self._changed:
                    if tasks in self._idle:
                        self._idle.remove(tasks)
                        return
            else:
                with self._changed:
                    self._busy -= 1
                    self._idle.append(tasks)
                    self._changed.notify_all()

    def _leave(self, failure: str | None) -> None:
        """Waits for the tasks: a thread still in torch's C++ at exit would abort the process."""
        with self._changed:
            self._changed.wait_for(lambda: not self._busy, EXIT_SECONDS)


workers = Workers()


class SerialQueue:
    """Tasks that run one after another."""

    def __init__(self) -> None:
        #: The first is running.
        self._tasks: collections.deque[Task] = collections.deque()
        self._lock = threading.Lock()

    def put(self, task: Task) -> None:
        with self._lock:
            self._tasks.append(task)
            first = len(self._tasks) == 1
        if first:
            workers.run(self._run)

    def busy(self) -> bool:
        return bool(self._tasks)

    def _run(self) -> None:
        more = True
        while more:
            self._tasks[0]()
            with self._lock:
                done = self._tasks.popleft()
                more = bool(self._tasks)
            # What it holds is freed outside the lock.
            del done
