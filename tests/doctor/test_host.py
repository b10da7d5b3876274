"""The report on one host: made-up ones, and this one."""

import json
import subprocess
import sys

import pytest

from rdma.device_choice import Rail, choose_gid
from rdma.devices import SYSFS, read_ports
from rdma.verbs_options import VerbsOptions
from ssp_coll._bootstrap.network import Address
from ssp_coll._common.settings import Settings
from ssp_coll._tools.doctor import host as host_checks
from ssp_coll._tools.doctor.report import make_report, render
from ssp_coll._tools.doctor.verbs import check_verbs, diagnose
from support.fake_sysfs import FakeSysfs, roce_gids

OPEN_DRIVER = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  550.54.15"
CLOSED_DRIVER = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15"


def cuda_with(dmabuf):
    return {"problem": None, "gpus": [{"dmabuf": dmabuf}]}


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    # These are slow, and no matter of sysfs.
    monkeypatch.setattr(host_checks, "check_mpi", tuple)
    monkeypatch.setattr("ssp_coll._tools.doctor.verbs.find_pyverbs", lambda: None)
    monkeypatch.setattr("ssp_coll._arrays.cuda.report", lambda: cuda_with(dmabuf=True))
    return FakeSysfs(tmp_path / "sys")


def examine(sysfs, topic, **settings):
    host = host_checks.examine_host(Settings(**settings), sysfs.root.parent)
    for as_json in (False, True):
        assert topic in render(make_report([host]), as_json=as_json)
    findings = host["findings"]
    assert all(each["fix"] for each in findings if each["status"] in ("warning", "problem"))
    return [each for each in findings if each["topic"] == topic]


def doctor(*arguments):
    command = [sys.executable, "-m", "ssp_coll", "doctor", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=170)


def test_ports_and_gpus_of_a_large_host(sysfs):
    gpus = sysfs.add_two_sockets(down={2, 4, 5, 6, 7})
    found = examine(sysfs, "gpu")
    assert [each["facts"]["pci"] for each in found] == gpus
    assert [each["facts"]["device"][-1] for each in found[:4]] == list("0133")
    assert "PCIe switch with mlx5_0" in found[0]["summary"]
    assert "through the CPU" in found[2]["summary"]
    assert [each["status"] for each in found] == ["ok"] * 4 + ["warning"] * 4
    ports = examine(sysfs, "port")
    assert ports[0]["summary"] == "mlx5_0 port 1: InfiniBand, 200 Gb/s, LID 26"
    assert (ports[2]["status"], ports[2]["summary"]) == ("note", "mlx5_2 port 1 is down")


def test_a_link_local_gid_is_a_warning(sysfs):
    sysfs.add_nic("made_up", gids=roce_gids())
    (port,) = examine(sysfs, "port")
    assert (port["status"], port["facts"]["gid_index"]) == ("warning", 1)


@pytest.mark.parametrize(
    ("state", "why"),
    [(None, "no RDMA device"), ("1: DOWN", "no port is usable"), ("4: ACTIVE", "cannot be opened")],
)
def test_it_says_why_auto_takes_tcp(sysfs, state, why):
    if state:
        sysfs.add_nic("made_up", state=state)
    (transport,) = examine(sysfs, "transport")
    assert transport["facts"]["between_hosts"] == "tcp"
    assert why in transport["summary"]
    assert examine(sysfs, "transport", transport="verbs")[0]["status"] == "problem"


def test_interfaces_are_shown_fastest_first_with_their_speed(sysfs, monkeypatch):
    found = [Address("eno1", "10.1.0.1", False, 1000), Address("ib0", "10.2.0.1", False, 200_000)]
    monkeypatch.setattr(host_checks, "local_addresses", lambda sysfs: found)
    (finding,) = examine(sysfs, "interface")
    assert "10.2.0.1 (ib0, 200 Gb/s), 10.1.0.1 (eno1, 1 Gb/s)" in finding["summary"]
    assert finding["facts"]["addresses"] == ["10.2.0.1", "10.1.0.1"]


def test_an_interface_that_does_not_exist_is_a_problem(sysfs):
    assert examine(sysfs, "interface", socket_ifname="made_up")[0]["status"] == "problem"


@pytest.mark.parametrize(
    ("driver", "kernel", "peermem", "setting", "status", "words"),
    [
        (OPEN_DRIVER, "5.15.0-91-generic", False, "auto", "ok", "offer dma-buf"),
        (OPEN_DRIVER, "5.4.0", True, "auto", "ok", "offer nvidia-peermem"),
        (CLOSED_DRIVER, "6.8.0", False, "auto", "warning", "neither"),
        (CLOSED_DRIVER, "6.8.0", False, "require", "problem", "neither"),
        ("", "6.8.0", False, "auto", "warning", "not loaded"),
    ],
)
def test_gpudirect(sysfs, driver, kernel, peermem, setting, status, words):
    sysfs.add_two_sockets()
    sysfs.write("../proc/driver/nvidia/version", driver)
    sysfs.write("../proc/sys/kernel/osrelease", kernel)
    if peermem:
        sysfs.write("module/nvidia_peermem/version", "550.54.15")
    (found,) = examine(sysfs, "gpudirect", gpudirect=setting)
    assert found["status"] == status
    assert words in found["summary"]


def test_cuda_is_asked_only_where_there_is_a_gpu_and_can_rule_dma_buf_out(sysfs, monkeypatch):
    monkeypatch.setattr("ssp_coll._arrays.cuda.report", pytest.fail)
    assert examine(sysfs, "gpu")[0]["status"] == "note"
    sysfs.add_two_sockets()
    sysfs.write("../proc/driver/nvidia/version", OPEN_DRIVER)
    sysfs.write("../proc/sys/kernel/osrelease", "6.8.0")
    monkeypatch.setattr("ssp_coll._arrays.cuda.report", lambda: cuda_with(dmabuf=False))
    assert not examine(sysfs, "gpudirect")[0]["facts"]["dma_buf"]


@pytest.mark.parametrize(
    ("pyverbs_failure", "blame"), [("", "the fabric works"), ("no", "the host or the fabric")]
)
def test_pyverbs_tells_a_broken_build_from_a_broken_fabric(sysfs, pyverbs_failure, blame):
    sysfs.add_nic("mlx5_0")
    (port,) = read_ports(sysfs.root)
    ours, _ = diagnose(Rail(port, choose_gid(port)), "it failed", pyverbs_failure)
    assert ours.status == "problem"
    assert blame in ours.fix


def test_the_command_reports_on_this_host():
    done = doctor("--json")
    report = json.loads(done.stdout)
    assert done.returncode == (not report["ok"])
    topics = {each["topic"] for each in report["hosts"][0]["findings"]}
    assert topics >= {"verbs", "numa", "memlock", "shared memory", "mpi", "gpu", "transport"}


def test_the_command_tests_every_pair():
    job = json.loads(doctor("--json", "-n", "3", "--transport", "tcp").stdout)["job"]
    assert [(link["rank"], link["peer"]) for link in job["links"]] == [(0, 1), (0, 2), (1, 2)]
    assert all(link["transport"] == "tcp" and link["bytes_per_second"] for link in job["links"])


@pytest.mark.verbs
def test_both_writes_work_on_a_real_device():
    findings, obstacle = check_verbs(VerbsOptions(), SYSFS)
    assert [(each.topic, each.status) for each in findings] == [("verbs", "ok"), ("pyverbs", "ok")]
    assert not obstacle
