"""Where some engines import DeepEP's events from."""

from warpwire.deep_ep._events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
