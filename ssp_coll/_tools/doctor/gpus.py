"""NVIDIA GPUs, their nearest ports and GPUDirect. CUDA is asked only if sysfs shows a GPU."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rdma.device_choice import Seat, VerbsUnavailable, choose_rails
from rdma.devices import NumaNode, PciDistance, Port, read_pci_location, read_text
from ssp_coll._arrays import cuda
from ssp_coll._common.settings import Settings
from ssp_coll._tools.doctor.report import Finding, Status

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_DMA_BUF_KERNEL = (5, 12)
_PEER_MEMORY_MODULES = ("module/nvidia_peermem", "kernel/mm/memory_peers/nv_mem")


def check_gpus(
    settings: Settings, ports: Sequence[Port], nodes: Mapping[int, NumaNode], root: Path
) -> Iterator[Finding]:
    addresses = sorted(
        device.name
        for device in root.glob("sys/bus/pci/devices/*")
        if read_text(device / "vendor") == _NVIDIA
        and read_text(device / "class").startswith(_DISPLAY_CLASS)
    )
    if not addresses:
        yield Finding("gpu", "note", "no NVIDIA GPU is on the PCI bus, so GPUDirect does not apply")
        return
    for index, address in enumerate(addresses):
        seat = Seat(index, len(addresses), (), read_pci_location(address, root / "sys"))
        nearest = None
        with suppress(VerbsUnavailable):
            nearest = choose_rails(ports, nodes, settings.verbs, seat)[0].port
        yield _describe_gpu(address, nearest, root)
    report = cuda.report()
    yield _check_cuda(report, settings.gpudirect)
    exports_dma_buf = all(gpu["dmabuf"] for gpu in report["gpus"])
    yield _check_gpudirect(settings.gpudirect, bool(ports), exports_dma_buf, root)


def _check_cuda(cuda: dict[str, Any], gpudirect: str) -> Finding:
    if cuda["problem"]:
        fix = "check nvidia-smi, CUDA_VISIBLE_DEVICES and the GPUs that the job was given"
        return Finding("cuda", "warning", cuda["problem"], fix, cuda)
    path = (
        "host memory, as SSP_GPUDIRECT is off" if gpudirect == "off" else "CUDA IPC, where it works"
    )
    summary = f"visible GPUs: {len(cuda['gpus'])}; within a host their data goes through {path}"
    return Finding("cuda", "ok", summary, facts=cuda)


def _describe_gpu(address: str, nearest: Port | None, root: Path) -> Finding:
    location = read_pci_location(address, root / "sys")
    information = read_text(root / f"proc/driver/nvidia/gpus/{address}/information")
    model = re.search(r"^Model:\s*(.+)", information, re.MULTILINE)
    summary = f"{model[1] if model else 'GPU'} at {address}"
    if location.numa_node is not None:
        summary += f", node {location.numa_node}"
    facts = {"pci": address, "numa_node": location.numa_node, "device": nearest and nearest.device}
    if not nearest:
        return Finding("gpu", "ok", summary, facts=facts)
    distance = location.farthest([nearest.location])
    if distance is None:
        return Finding("gpu", "ok", f"{summary}, uses {nearest}", facts=facts)
    if distance is PciDistance.SWITCH:
        return Finding("gpu", "ok", f"{summary}, shares a PCIe switch with {nearest}", facts=facts)
    staged = "so GPUDirect is used only with SSP_GPUDIRECT=require"
    if distance is PciDistance.CPU:
        summary += f", reaches {nearest} through the CPU, {staged}"
        return Finding("gpu", "ok", summary, facts=facts)
    fix = "bring up a port on this GPU's node, or use the GPUs that have one"
    summary += f", reaches {nearest} on another node, {staged}"
    return Finding("gpu", "warning", summary, fix, facts)


def _check_gpudirect(setting: str, has_device: bool, exports_dma_buf: bool, root: Path) -> Finding:
    driver = read_text(root / "proc/driver/nvidia/version")
    release = read_text(root / "proc/sys/kernel/osrelease")
    kernel = tuple(map(int, re.findall(r"\d+", release)[:2]))
    facts = {
        "dma_buf": "Open Kernel Module" in driver and kernel >= _DMA_BUF_KERNEL and exports_dma_buf,
        "peermem": any((root / "sys" / module).exists() for module in _PEER_MEMORY_MODULES),
    }
    ways = ["dma-buf"] * facts["dma_buf"] + ["nvidia-peermem"] * facts["peermem"]
    if setting == "off":
        return Finding("gpudirect", "note", "SSP_GPUDIRECT turns it off", facts=facts)
    if ways and has_device:
        summary = f"the kernel and the GPU's driver offer {', or else '.join(ways)}"
        return Finding("gpudirect", "ok", summary, facts=facts)
    status: Status = "problem" if setting == "require" else "warning" if has_device else "note"
    if not has_device:
        lack, fix = "there is no RDMA device", "run on a host with InfiniBand or RoCE"
    elif not driver:
        lack, fix = "NVIDIA's driver is not loaded", "install and load it"
    else:
        lack = "neither dma-buf nor nvidia-peermem is offered"
        fix = "use NVIDIA's open kernel module on Linux 5.12 or later, or `modprobe nvidia-peermem`"
    summary = f"{lack}, so GPU data reaches other hosts only through host memory"
    return Finding("gpudirect", status, summary, fix, facts)
