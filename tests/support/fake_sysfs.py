"""Made-up sysfs trees, laid out as Linux lays out real ones."""

from ipaddress import IPv6Address

V1, V2 = "IB/RoCE v1", "RoCE v2"


def roce_gids(*addresses):
    """A driver's table: the link-local address first, and each address under both versions."""
    return [(address, kind) for address in ("fe80::1", *addresses) for kind in (V1, V2)]


class FakeSysfs:
    def __init__(self, root):
        self.root = root

    def write(self, path, text):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).symlink_to(self.root / target)

    def add_node(self, number, cpus, distances):
        self.write(f"devices/system/node/node{number}/cpulist", cpus)
        self.write(f"devices/system/node/node{number}/distance", distances)

    def add_pci(self, path, node, vendor="0x15b3", kind="0x020700"):
        for name, value in {"numa_node": node, "vendor": vendor, "class": kind}.items():
            self.write(f"devices/{path}/{name}", value)
        self.link(f"bus/pci/devices/{path.rpartition('/')[2]}", f"devices/{path}")

    def add_gpu(self, path, node):
        self.add_pci(path, node, vendor="0x10de", kind="0x030200")

    def add_nic(self, name, *, pci=None, node=-1, node_type="1: CA", **port):
        self.write(f"class/infiniband/{name}/node_type", node_type)
        if pci:
            self.add_pci(pci, node)
            self.link(f"class/infiniband/{name}/device", f"devices/{pci}")
        self.add_port(name, 1, **port)

    def add_port(self, name, number, *, state="4: ACTIVE", rate=200, gids=None, pkeys=(0xFFFF,)):
        """An InfiniBand port, or with `gids` a RoCE port."""
        port = f"class/infiniband/{name}/ports/{number}"
        self.write(f"{port}/state", state)
        self.write(f"{port}/rate", f"{rate} Gb/sec (4X HDR)")
        self.write(f"{port}/lid", "0x1a" if gids is None else "0x0")
        self.write(f"{port}/link_layer", "InfiniBand" if gids is None else "Ethernet")
        for index, pkey in enumerate([*pkeys, 0]):
            self.write(f"{port}/pkeys/{index}", f"{pkey:#06x}")
        unused = "fe80::" if gids is None else "::"
        table = [("fe80::2:c903:1", V1)] if gids is None else gids
        for index, (address, kind) in enumerate([*table, (unused, None)]):
            digits = IPv6Address(address).packed.hex(":", 2)
            self.write(f"{port}/gids/{index}", digits)
            if kind:
                self.write(f"{port}/gid_attrs/types/{index}", kind)

    def add_two_sockets(self, down=()):
        """Eight NICs, each under a PCIe switch with a GPU. Returns the GPUs' addresses."""
        self.add_node(0, "0-7,16-23", "10 21")
        self.add_node(1, "8-15,24-31", "21 10")
        for i in range(8):
            switch = f"pci0000:{i // 2}0/0000:{i // 2}0:0{i}.0/0000:{i}1:00.0"
            state = "1: DOWN" if i in down else "4: ACTIVE"
            self.add_nic(f"mlx5_{i}", pci=f"{switch}/0000:{i}a:00.0", node=i // 4, state=state)
            self.add_gpu(f"{switch}/0000:{i}b:00.0", i // 4)
        return [f"0000:{i}b:00.0" for i in range(8)]
