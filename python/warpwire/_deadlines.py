"""Deadlines that do not count the time for which the process was suspended."""

from __future__ import annotations

from collections.abc import Callable

from ._native import running_time

__all__ = ["Timeout", "running_time", "within"]


class Timeout(float):
    """A number of seconds, with the name of the argument that errors tell the user to raise."""

    argument: str

    @classmethod
    def set_by(cls, argument: str, seconds: float) -> Timeout:
        timeout = cls(seconds)
        timeout.argument = argument
        return timeout


def within(seconds: float, wait: Callable[[float], bool]) -> bool:
    """Calls `wait(seconds left)` until it returns true, and returns false if time runs out."""
    deadline = running_time() + seconds
    while not wait(max(deadline - running_time(), 0)):
        if running_time() >= deadline:
            return False
    return True
