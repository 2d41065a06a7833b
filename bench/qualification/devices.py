"""What a host has, and how far figures from it can be believed."""
import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


class Nature(str, enum.Enum):
    """In order of doubt."""
    HARDWARE = "hardware"
    UNKNOWN = "not known to be hardware"
    SOFTWARE = "software device"
    STAND_IN = "stand-in"


def least_real(natures: Iterable[Nature]) -> Nature:
    return max(natures, key=list(Nature).index)


@dataclass(frozen=True)
class Device:
    # One of tcp, shm, rdma, fabric, dpdk and gpu.
    kind: str
    name: str
    nature: Nature
    # Devices of one model behave alike. For libfabric it is the provider.
    model: str = ""
    # Why it cannot be used; empty if it can.
    problem: str = ""
    facts: Mapping[str, str] = field(default_factory=dict)

    def label(self) -> str:
        return f"{self.kind} {self.name} ({self.nature.value})"


@dataclass(frozen=True)
class Inventory:
    host: str
    # The same for two runs on one machine, such as in two containers.
    machine: str
    devices: Sequence[Device]
    # For each kind that has no usable device, the reason.
    absent: Mapping[str, str]

    def usable(self, kind: str) -> list[Device]:
        return [device for device in self.devices if device.kind == kind and not device.problem]


def inventory_from(fields: Mapping[str, Any]) -> Inventory:
    """Reads the peer's. Throws KeyError, TypeError or ValueError if it is malformed."""
    devices = [Device(str(each["kind"]), str(each["name"]), Nature(each["nature"]), str(each["model"]),
                      str(each["problem"]), dict(each["facts"])) for each in fields["devices"]]
    return Inventory(str(fields["host"]), str(fields["machine"]), devices, dict(fields["absent"]))
