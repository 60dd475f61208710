"""Where some engines import DeepEP's events from."""

from ._events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
