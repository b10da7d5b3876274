"""Topology files: a cluster's hosts, NICs and two tiers of switches."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from ssp_coll._errors import UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
_TIERS = {"bigraph": ("upper", "lower"), "fat_tree": ("spine", "leaf")}


class Nic(NamedTuple):
    host: str
    name: str
    switch: str


@dataclass(frozen=True)
class Topology:
    """Every upper switch is linked to every lower one. A fat tree has NICs only on the lower."""

    kind: str
    upper: tuple[str, ...]
    lower: tuple[str, ...]
    nics: tuple[Nic, ...]
    path: str = field(default="", compare=False)

    @property
    def fingerprint(self) -> str:
        """Equal for files that give equal plans, whatever their path, comments and spacing."""
        content = json.dumps([self.kind, self.upper, self.lower, self.nics])
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    @property
    def host_names(self) -> tuple[str, ...]:
        return tuple(self._by_host)

    def nics_of(self, host: str) -> list[Nic]:
        """The NICs of a host. Its domain may be left out, in the file or in `host`."""
        if host in self._by_host:
            return self._by_host[host]
        short = host.partition(".")[0]
        matches = [name for name in self._by_host if name == short or name.startswith(f"{host}.")]
        if len(matches) != 1:
            raise _refusal(self.path, f"hosts: no entry for {host!r}, which runs ranks of this job")
        return self._by_host[matches[0]]

    @cached_property
    def _by_host(self) -> dict[str, list[Nic]]:
        by_host: dict[str, list[Nic]] = {}
        for nic in self.nics:
            by_host.setdefault(nic.host, []).append(nic)
        return by_host


class _BadKey(Exception):
    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"{key if key.isprintable() else repr(key)}: {reason}")


def load_topology(path: str | os.PathLike[str]) -> Topology:
    """Reads a topology file, or raises UsageError with the key that is wrong and why."""
    name = os.fspath(path)
    try:
        return _parse(tomllib.loads(Path(name).read_text(encoding="utf-8-sig")), name)
    except OSError as error:
        raise _refusal(name, f"cannot be read: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise _refusal(name, f"not valid TOML: {error}") from None
    except _BadKey as error:
        raise _refusal(name, str(error)) from None


def _refusal(path: str, reason: str) -> UsageError:
    fix = "Correct the file; docs/algorithms.md describes the format."
    return UsageError(f"Topology file {path}: {reason}", code="E107", fix=fix)


def _parse(document: dict[str, Any], path: str) -> Topology:
    version = document.get("format_version")
    if type(version) is not int or version != FORMAT_VERSION:
        found = "missing" if version is None else f"is {version!r}"
        raise _BadKey("format_version", f"{found}, and this release reads {FORMAT_VERSION}")
    _expect_keys(document, "", ("format_version", "kind", "switches", "hosts"))
    kind = document["kind"]
    if not isinstance(kind, str) or kind not in _TIERS:
        raise _BadKey("kind", f"must be 'bigraph' or 'fat_tree', not {kind!r}")
    upper, lower = _parse_switches(document["switches"], _TIERS[kind])
    nics = _parse_hosts(document["hosts"])
    for host, name, switch in nics:
        if switch not in upper + lower:
            raise _BadKey(f"hosts.{host}.{name}", f"{switch!r} is not a name in [switches]")
        if kind == "fat_tree" and switch in upper:
            raise _BadKey(f"hosts.{host}.{name}", f"{switch!r} is a spine; hosts attach to leaves")
    return Topology(kind, upper, lower, nics, path)


def _expect_keys(table: dict[str, Any], prefix: str, keys: tuple[str, ...]) -> None:
    for key in table:
        if key not in keys:
            raise _BadKey(prefix + key, f"unknown key; the keys here are {', '.join(keys)}")
    for key in keys:
        if key not in table:
            raise _BadKey(prefix + key, "missing")


def _parse_switches(table: object, tiers: tuple[str, str]) -> list[tuple[str, ...]]:
    if not isinstance(table, dict):
        raise _BadKey("switches", f"must be a table with the keys {' and '.join(tiers)}")
    _expect_keys(table, "switches.", tiers)
    seen = set()
    for tier in tiers:
        names = table[tier]
        if not (isinstance(names, list) and names and all(isinstance(n, str) for n in names)):
            raise _BadKey(f"switches.{tier}", "must be a list of one or more names")
        for name in names:
            if name in seen:
                raise _BadKey(f"switches.{tier}", f"{name!r} is named twice")
            seen.add(name)
    return [tuple(table[tier]) for tier in tiers]


def _parse_hosts(table: object) -> tuple[Nic, ...]:
    if not isinstance(table, dict) or not table:
        raise _BadKey("hosts", "must be a table of one or more hosts")
    nics = []
    for host, links in table.items():
        if not isinstance(links, dict) or not links:
            raise _BadKey(f"hosts.{host}", 'must map NICs to switches, as in { mlx5_0 = "s0" }')
        for name, switch in links.items():
            if not isinstance(switch, str):
                hint = " (quote a host name that has dots)" if isinstance(switch, dict) else ""
                raise _BadKey(f"hosts.{host}.{name}", f"must be the name of a switch{hint}")
            nics.append(Nic(host, name, switch))
    return tuple(nics)
