"""What a user can set on the verbs transport."""

from dataclasses import dataclass

MAX_RAILS = 4  # kMaxRails in native/fabric.hpp

_RANGES = {
    "port": (1, 255),
    "gid_index": (0, 255),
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

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise ValueError(f"{name} must be from {low} to {high}, not {value}")
        if len(self.devices) > MAX_RAILS:
            raise ValueError(f"at most {MAX_RAILS} devices can be named, not {len(self.devices)}")
        if len(set(self.devices)) < len(self.devices):
            raise ValueError(f"a device is named twice in {','.join(self.devices)}")
