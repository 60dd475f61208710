"""Where DeepEP defines its events."""

from warpwire.deep_ep._events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
