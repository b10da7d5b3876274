"""What a user can set on the verbs transport."""

import re
from dataclasses import dataclass

MAX_RAILS = 4  # kMaxRails in native/fabric.hpp

# NCCL_IB_HCA's syntax. Its entries may go on with a rail and a plane, which mean nothing here.
_FILTER_ENTRY = re.compile(r"(?P<name>[^\s:,^=]+)(?::(?P<port>\d*))?(?::\d*){0,2}")

_RANGES = {
    "port": (1, 255),
    "gid_index": (0, 255),
    "pkey": (1, 0xFFFF),
    "service_level": (0, 15),
    "traffic_class": (0, 255),
    "queue_pairs": (1, 8),
    "signal_every": (1, 128),
    "poll_batch": (1, 256),
}


@dataclass(frozen=True)
class VerbsOptions:
    """Raises ValueError, naming the field and its range, for a value that no device accepts."""

    devices: tuple[str, ...] = ()
    """Devices to stripe over, in the same order on every host. Empty: the nearest one."""
    port: int | None = None
    gid_index: int | None = None
    service_level: int = 0
    traffic_class: int = 0
    queue_pairs: int = 2
    """For each peer and device. All but the first carry only stripes of large writes."""
    inline: bool = True
    signal_every: int = 64
    """Ask for a completion once in this many work requests."""
    poll_batch: int = 32
    numa_bind: bool = True
    port_filter: str = ""
    """`[^][=]NAME[:PORT],...`: the ports to use. `^` excludes. Without `=`, a name is a prefix."""
    pkey: int | None = None
    """The InfiniBand partition, with or without the bit for full membership."""
    relaxed_ordering: bool = True

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise ValueError(f"{name} must be from {low} to {high}, not {value}")
        if len(self.devices) > MAX_RAILS:
            raise ValueError(f"at most {MAX_RAILS} devices can be named, not {len(self.devices)}")
        if len(set(self.devices)) < len(self.devices):
            raise ValueError(f"a device is named twice in {','.join(self.devices)}")
        self._filter_entries()

    def admits(self, device: str, port: int) -> bool:
        """Whether `port_filter` lets a rank use this port."""
        is_exact = self.port_filter.removeprefix("^").startswith("=")
        is_listed = any(
            (device == name if is_exact else device.startswith(name)) and number in (None, port)
            for name, number in self._filter_entries()
        )
        return not self.port_filter or is_listed != self.port_filter.startswith("^")

    def _filter_entries(self) -> list[tuple[str, int | None]]:
        entries = []
        for text in self.port_filter.removeprefix("^").removeprefix("=").split(","):
            if match := _FILTER_ENTRY.fullmatch(text.strip()):
                entries.append((match["name"], int(match["port"]) if match["port"] else None))
            elif text.strip() or (self.port_filter and not entries):
                raise ValueError("a filter must be like mlx5_0,mlx5_1:2, after an optional ^ and =")
        return entries
