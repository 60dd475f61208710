"""The settings under `warpwire` in Dask's configuration."""

from dataclasses import dataclass
from typing import Any

import dask.config
from dask.utils import parse_bytes, parse_timedelta

from .._errors import InvalidError
from .._settings import Options, resolve

DEFAULTS = {
    "min-frame-size": "1 MiB",
    "window-size": "32 MiB",
    "max-links": 32,
    "idle-timeout": "60s",
    "timeout": "120s",
    "gpu": 0,
    "options": {},
}

dask.config.update_defaults({"warpwire": DEFAULTS})


@dataclass(frozen=True)
class Config:
    min_frame_bytes: int
    window_bytes: int
    max_links: int
    idle_seconds: float
    timeout: float
    gpu: int
    options: Options


def setting(name: str) -> Any:
    """Returns a key's value or default. Dask forgets defaults when its configuration is reset."""
    given = dask.config.get(f"warpwire.{name}", None)
    return DEFAULTS[name] if given is None else given


def options() -> Options:
    given: Options = setting("options")
    try:
        resolve(given)
    except (TypeError, AttributeError) as cause:
        raise InvalidError(f"warpwire.options is {given!r}: {cause}") from cause
    return given


def number(name: str, parse: Any, least: float) -> Any:
    given = setting(name)
    try:
        value = parse(given)
        if value >= least:
            return value
    except (ValueError, TypeError, KeyError, AttributeError) as cause:
        raise InvalidError(f"warpwire.{name} is {given!r}: {cause}") from cause
    raise InvalidError(f"warpwire.{name} is {given!r}, and should be at least {least}")


def read() -> Config:
    return Config(
        min_frame_bytes=number("min-frame-size", parse_bytes, 1),
        window_bytes=number("window-size", parse_bytes, 4096),
        max_links=number("max-links", int, 0),
        idle_seconds=number("idle-timeout", parse_timedelta, 0.001),
        timeout=number("timeout", parse_timedelta, 0.001),
        gpu=number("gpu", int, 0),
        options=options(),
    )
