import os
import subprocess
from pathlib import Path

import pytest


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


class Cable:
    """Joins two more of the guest's devices. Their packets cross it, where rxe0's never leave."""

    devices = "rxe_a", "rxe_b"

    def drop_packets(self, dropping, ends="ab"):
        # Both ends are this host's, so Linux takes each packet for a forgery unless told not to.
        for end in ends:
            Path(f"/proc/sys/net/ipv4/conf/cable_{end}/accept_local").write_text("01"[not dropping])

    def set_address(self, end, present, number=None):
        address = f"10.78.0.{number or 'ab'.index(end) + 1}/24"
        shell(f"ip address {'add' if present else 'delete'} {address} dev cable_{end}")

    def reset_addresses(self):
        shell("ip -4 address flush dev cable_a; ip -4 address flush dev cable_b")
        for end in "ab":
            self.set_address(end, True)
        for number, device in enumerate(self.devices, 1):  # The GIDs follow in the background.
            gids = f"/sys/class/infiniband/{device}/ports/1/gids"
            shell(f"until grep -qs ffff:0a4e:000{number} {gids}/[0-9]; do sleep 0.1; done")

    def answer_arp(self, answering):
        # Dropping packets is not enough: two requests that cross still resolve each other.
        for end in "ab":
            Path(f"/proc/sys/net/ipv4/conf/cable_{end}/arp_ignore").write_text("80"[answering])
        shell("ip neighbour flush to 10.78.0.0/24")


@pytest.fixture(scope="module")
def laid_cable():
    if "RIG_GUEST" not in os.environ:
        pytest.skip("needs the guest, where a link can be cut")
    shell("""
        ip link add cable_a mtu 9000 up type veth peer name cable_b mtu 9000
        ip link set cable_b up
        rdma link add rxe_a type rxe netdev cable_a
        rdma link add rxe_b type rxe netdev cable_b
    """)
    cable = Cable()
    cable.reset_addresses()
    yield cable
    shell("rdma link delete rxe_a; rdma link delete rxe_b; ip link delete cable_a")


@pytest.fixture
def cable(laid_cable):
    laid_cable.drop_packets(False)
    return laid_cable


@pytest.fixture
def two_devices():
    """Their names. The guest gets its second one for the length of the test."""
    if not (interface := os.environ.get("RIG_SPARE_INTERFACE")):
        names = sorted(path.name for path in Path("/sys/class/infiniband").iterdir())
        if len(names) < 2:
            pytest.skip("needs two RDMA devices")
        yield tuple(names[:2])
        return
    subprocess.run(["rdma", "link", "add", "rxe1", "type", "rxe", "netdev", interface], check=True)
    yield "rxe0", "rxe1"
    subprocess.run(["rdma", "link", "delete", "rxe1"], check=True)
