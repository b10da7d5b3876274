"""All checks of one host."""

from __future__ import annotations

import resource
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rdma import _fabric, devices
from rdma.device_choice import choose_gid, port_problem
from rdma.devices import NumaNode, Port
from ssp_coll._bootstrap.network import choose_addresses, local_addresses
from ssp_coll._common.settings import Settings
from ssp_coll._errors import SspError
from ssp_coll._tools.doctor.gpus import check_gpus
from ssp_coll._tools.doctor.mpi import check_mpi
from ssp_coll._tools.doctor.report import Finding
from ssp_coll._tools.doctor.verbs import check_verbs

_MIB = 1 << 20
_AMPLE_SHARED_BYTES = 256 * _MIB
_AMPLE_LOCKED_BYTES = 4096 * _MIB


def examine_host(settings: Settings, root: Path = Path("/")) -> dict[str, Any]:
    """`root` is where /sys and /proc are."""
    sysfs = root / "sys"
    ports, nodes = devices.read_ports(sysfs), devices.read_numa_nodes(sysfs)
    verbs_findings, verbs_obstacle = check_verbs(settings.verbs, sysfs)
    findings = [
        *_check_ports(ports, settings.verbs.gid_index),
        *verbs_findings,
        _describe_numa(nodes, ports),
        _check_memlock(has_device=bool(ports)),
        _check_shared_memory(root),
        *check_mpi(),
        *check_gpus(settings, ports, nodes, root),
        _check_interface(settings.socket_ifname, sysfs),
        _check_transport(settings.transport, verbs_obstacle),
    ]
    return {"name": socket.gethostname(), "findings": [asdict(each) for each in findings]}


def _check_ports(ports: Sequence[Port], gid_index: int | None) -> Iterator[Finding]:
    problems = [port_problem(port, gid_index) for port in ports]
    for port, problem in zip(ports, problems, strict=True):
        facts = asdict(port)
        facts["place"] = facts.pop("location")  # as format 1 names it
        facts["gids"] = [gid | {"address": str(gid["address"])} for gid in facts["gids"]]
        if problem:
            summary, _, fix = problem.partition(": ")
            yield Finding("port", "warning" if all(problems) else "note", summary, fix, facts)
            continue
        gid = choose_gid(port, gid_index)
        facts["gid_index"] = gid.index
        summary = f"{port}: {port.link_layer}, {port.gigabits:g} Gb/s, "
        if port.link_layer == "InfiniBand":
            yield Finding("port", "ok", summary + f"LID {port.lid}", facts=facts)
            continue
        summary += f"GID {gid.index} ({gid.kind}, {gid.address} on {gid.interface or 'its port'})"
        if gid.is_routable:
            yield Finding("port", "ok", summary, facts=facts)
        else:
            fix = "give its interface an IP address and use that address's RoCE v2 GID"
            yield Finding("port", "warning", summary + ", which crosses no router", fix, facts)


def _describe_numa(nodes: Mapping[int, NumaNode], ports: Sequence[Port]) -> Finding:
    facts, parts = {}, []
    for number, node in nodes.items():
        near = sorted({port.device for port in ports if port.location.numa_node == number})
        facts[str(number)] = {"cpus": sorted(node.cpus), "devices": near}
        parts.append(", ".join([f"node {number}: {len(node.cpus)} CPUs", *near]))
    return Finding("numa", "ok", "; ".join(parts) or "the kernel shows no nodes", facts=facts)


def _check_memlock(*, has_device: bool) -> Finding:
    _, limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)  # Verbs raises the soft limit to this.
    if limit == resource.RLIM_INFINITY:
        return Finding("memlock", "ok", "unlimited", facts={"bytes": None})
    amount, facts = f"{limit // 1024} KiB", {"bytes": limit}
    if not has_device or limit >= _AMPLE_LOCKED_BYTES:
        return Finding("memlock", "ok", f"{amount}; only verbs locks memory", facts=facts)
    fix = (
        "`ulimit -l unlimited`: memlock in /etc/security/limits.conf, --ulimit memlock=-1 for "
        "Docker; in Slurm LimitMEMLOCK for slurmd, and --propagate=NONE"
    )
    return Finding("memlock", "warning", f"{amount}, and verbs locks every mailbox", fix, facts)


def _check_shared_memory(root: Path) -> Finding:
    room, limit, fix = _fabric.memory_headroom(str(root).rstrip("/"))
    summary, facts = f"{room // _MIB} MiB can be had, bounded by {limit}", {"bytes": room}
    if room >= _AMPLE_SHARED_BYTES:
        return Finding("shared memory", "ok", summary, facts=facts)
    return Finding("shared memory", "warning", summary, fix, facts)


def _check_interface(ifname: str | None, sysfs: Path) -> Finding:
    try:
        addresses = choose_addresses(local_addresses(sysfs), ifname)
    except SspError as error:
        if ifname:
            return Finding("interface", "problem", error.message, error.fix)
        return Finding("interface", "note", "only loopback is up, so a job cannot span hosts")
    summary = f"other hosts are offered {', '.join(map(str, addresses))} for set-up and tcp"
    facts = {
        "addresses": [address.ip for address in addresses],
        "megabits": {address.interface: address.megabits or None for address in addresses},
    }
    return Finding("interface", "ok", summary, facts=facts)


def _check_transport(chosen: str, verbs_obstacle: str) -> Finding:
    facts = {"within_host": "shm", "between_hosts": "tcp" if verbs_obstacle else "verbs"}
    why = verbs_obstacle or "a port is up"
    summary = f"auto takes shm within a host, and {facts['between_hosts']} between hosts as {why}"
    if chosen != "auto":
        summary += f"; but the transport is set to {chosen}"
    if chosen == "verbs" and verbs_obstacle:
        return Finding("transport", "problem", summary, "repair verbs, or use auto", facts)
    return Finding("transport", "ok", summary, facts=facts)
