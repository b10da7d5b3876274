"""Every environment variable that tunes the library. docs/command-line.md lists them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rdma.verbs_options import VerbsOptions
from ssp_coll._common.log import LEVELS
from ssp_coll._errors import UsageError

TRANSPORTS = ("auto", "shm", "verbs", "tcp")


@dataclass(frozen=True)
class Settings:
    transport: str = "auto"
    timeout: float | None = None
    """Seconds, in place of the default timeout."""
    min_size: int | None = None
    socket_ifname: str | None = None
    topology: Path | None = None
    trace: Path | None = None
    latency_ms: float = 0.0
    gpudirect: str = "auto"
    verbs: VerbsOptions = field(default_factory=VerbsOptions)
    log: str | None = None


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"it must be one of {', '.join(choices)}")
        return text

    return parse


def _switch(text: str) -> bool:
    return _one_of("0", "1")(text) == "1"


def _integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError("it must be a whole number") from None


def _count(text: str) -> int:
    if (value := _integer(text)) < 1:
        raise ValueError("it must be at least 1")
    return value


def _hexadecimal(text: str) -> int:
    # Without the prefix, 8001 could be meant either way, or as NCCL_IB_PKEY's index.
    if not re.fullmatch(r"0x[0-9a-f]+", text, re.IGNORECASE):
        raise ValueError("it must be a hexadecimal number such as 0x8001, not an index")
    return int(text, 16)


def _duration(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError("it must be a finite number without a unit, and not negative")
    return value


def _timeout(text: str) -> float:
    if not (seconds := _duration(text)):
        raise ValueError("it must be above 0")
    return seconds


def _names(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(","))
    if not all(names):
        raise ValueError("it must be names separated by commas")
    return names


def _path(text: str) -> Path:
    return Path(text).absolute()  # The program may change directory later.


_Parsers = dict[str, tuple[str, Callable[[str], Any]]]

_GENERAL: _Parsers = {
    "SSP_TRANSPORT": ("transport", _one_of(*TRANSPORTS)),
    "SSP_TIMEOUT": ("timeout", _timeout),
    "SSP_MIN_SIZE": ("min_size", _count),
    "SSP_SOCKET_IFNAME": ("socket_ifname", lambda text: ",".join(_names(text))),
    "SSP_TOPOLOGY": ("topology", _path),
    "SSP_TRACE": ("trace", _path),
    "SSP_LATENCY_MS": ("latency_ms", _duration),
    "SSP_GPUDIRECT": ("gpudirect", _one_of("auto", "require", "off")),
    "SSP_LOG": ("log", lambda text: _one_of(*LEVELS)(text.lower())),
}
_VERBS: _Parsers = {
    "SSP_IB_DEVICE": ("devices", _names),
    "SSP_IB_HCA": ("port_filter", str),
    "SSP_IB_PORT": ("port", _integer),
    "SSP_IB_GID_INDEX": ("gid_index", _integer),
    "SSP_IB_PKEY": ("pkey", _hexadecimal),
    "SSP_IB_SL": ("service_level", _integer),
    "SSP_IB_TRAFFIC_CLASS": ("traffic_class", _integer),
    "SSP_IB_QPS": ("queue_pairs", _integer),
    "SSP_IB_INLINE": ("inline", _switch),
    "SSP_IB_SIGNAL_EVERY": ("signal_every", _integer),
    "SSP_IB_POLL_BATCH": ("poll_batch", _integer),
    "SSP_IB_RELAXED_ORDERING": ("relaxed_ordering", _switch),
    "SSP_NUMA_BIND": ("numa_bind", _switch),
}
VARIABLES = (*_GENERAL, *_VERBS)


def load_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    """Reads the settings. An empty variable counts as unset."""
    verbs = _override(VerbsOptions(), _VERBS, environ)
    settings: Settings = _override(Settings(verbs=verbs), _GENERAL, environ)
    return settings


def _override(options: Any, parsers: _Parsers, environ: Mapping[str, str]) -> Any:
    for variable, (name, parse) in parsers.items():
        if text := environ.get(variable, "").strip():
            try:
                options = replace(options, **{name: parse(text)})
            except ValueError as error:
                raise UsageError(
                    f"{variable}={text!r} cannot be used: {error}",
                    code="E107",
                    fix="Correct or unset it.",
                ) from None
    return options
