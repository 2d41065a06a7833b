"""Finds a host's devices. It only reads, and asks each vendor's library in a process with a time limit."""
import hashlib
import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import processes
from .devices import Device, Inventory, Nature
from .facts import read, tool_output
from .outcomes import Outcome, Result, outcome_of, tail_of
from .programs import Programs

LIMIT_S = 45
SOFTWARE_INTERFACES = ("veth", "tun", "dummy")
SOFTWARE_PROVIDERS = ("tcp", "net", "shm", "sm2", "sockets", "udp")
HARDWARE_PROVIDERS = ("efa", "efa-direct", "cxi", "opx", "psm2")

Facts = dict[str, str]


@dataclass(frozen=True)
class DpdkPort:
    device: str
    address: str


def nature_of_nic(entry: Path) -> Nature:
    if not (entry.is_relative_to("/sys") and entry.exists()):
        return Nature.STAND_IN
    # Soft-RoCE and siw name the interface that they run on, which may be hardware.
    if (entry / "parent").exists() or not (entry / "device").exists():
        return Nature.SOFTWARE
    return Nature.HARDWARE


def rdma_device(facts: Facts) -> Device:
    entry = Path(facts.pop("sysfs"))
    nature = nature_of_nic(entry)
    if nature == Nature.HARDWARE:
        facts["driver"] = (entry / "device/driver").resolve().name
        facts["pci"] = (entry / "device").resolve().name
    for name in ("board_id", "device/numa_node", "device/current_link_speed", "device/current_link_width",
                 "ports/1/rate"):
        if text := read(entry / name):
            facts[Path(name).name] = text
    model = " ".join(facts.get(name, "") for name in ("link", "vendor", "part"))
    return Device("rdma", facts.pop("name"), nature, model, facts.pop("problem"), facts)


def fabric_device(facts: Facts) -> Device:
    provider = "efa-direct" if facts["fabric"] == "efa-direct" else facts["provider"].partition(";")[0]
    if provider in HARDWARE_PROVIDERS:
        return Device("fabric", f"{provider}:{facts['domain']}", Nature.HARDWARE, provider, "", facts)
    # The others have a domain for each interface or NIC, which the dialled address picks.
    del facts["fabric"], facts["domain"]
    nature = Nature.SOFTWARE if provider in SOFTWARE_PROVIDERS else Nature.UNKNOWN
    problem = "" if provider == "tcp" else "only the providers of NICs, and tcp, are tried"
    return Device("fabric", provider, nature, provider, problem, facts)


def gpu_device(facts: Facts) -> Device:
    nature = Nature.STAND_IN if facts.pop("driver") == "stand-in" else Nature.HARDWARE
    return Device("gpu", facts.pop("name"), nature, facts.pop("model"), "", facts)


def dpdk_device(port: DpdkPort) -> Device:
    vendor = read(Path("/sys/bus/pci/devices", port.device.partition(",")[0], "vendor"))
    nature = Nature.HARDWARE if vendor else Nature.UNKNOWN
    if port.device.startswith("net_") or vendor == "0x1af4":  # a virtual device of DPDK's, or virtio
        nature = Nature.SOFTWARE
    return Device("dpdk", port.device, nature, facts={"address": port.address})


def interface_with(address: str) -> Device:
    try:
        interfaces = json.loads(tool_output("ip", "-json", "-details", "address"))
    except ValueError:
        interfaces = []
    for interface in interfaces:
        if address not in (each.get("local") for each in interface.get("addr_info", [])):
            continue
        name = interface["ifname"]
        kind = interface.get("linkinfo", {}).get("info_kind")
        driver = Path("/sys/class/net", name, "device/driver").resolve().name
        nature = Nature.HARDWARE if Path("/sys/class/net", name, "device").exists() else Nature.UNKNOWN
        if name == "lo" or kind in SOFTWARE_INTERFACES or driver == "virtio_net":
            nature = Nature.SOFTWARE
        return Device("tcp", name, nature, facts={"address": address, "mtu": str(interface["mtu"])})
    return Device("tcp", address, Nature.SOFTWARE if address.startswith("127.") else Nature.UNKNOWN)


def unreachable_nics(found: Sequence[Device]) -> list[Device]:
    listed = [device.name for device in found if device.kind == "rdma"]
    problem = "libibverbs does not list it: install ibverbs-providers, and give a container /dev/infiniband"
    return [Device("rdma", entry.name, nature_of_nic(entry), problem=problem)
            for entry in sorted(Path("/sys/class/infiniband").glob("*")) if entry.name not in listed]


def in_natural_order(device: Device) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(8), device.name)


def survey(programs: Programs, host: str, address: str, port: DpdkPort | None,
           record: Callable[[Result], None]) -> Inventory:
    """`address` is this host's own on the way to the peer. A driver that hangs or crashes is recorded."""
    devices = [interface_with(address), Device("shm", "memory", Nature.HARDWARE)]
    absent = {}
    readers: Mapping[str, Callable[[Facts], Device]] = {
        "rdma": rdma_device, "fabric": fabric_device, "gpu": gpu_device}
    for kind, reader in readers.items():
        ending = processes.run([str(programs.paths["survey"]), kind], {}, time.monotonic() + LIMIT_S)
        listed = [reader(json.loads(line)) for line in re.findall(r"^\{.*\}$", ending.output, re.MULTILINE)]
        found = sorted({device.name: device for device in listed}.values(), key=in_natural_order)
        devices += found
        outcome, reason = outcome_of(ending)
        # The status 1 says that there are none.
        if ending.status not in (0, 1):
            record(Result(f"survey/{kind}", outcome, reason, commands=[ending.command],
                          output=tail_of(ending.output)))
        if all(device.problem for device in found):
            problems = "; ".join(f"{device.name}: {device.problem}" for device in found)
            absent[kind] = problems or ("no device is listed" if outcome == Outcome.PASSED else reason)
    devices += unreachable_nics(devices)
    if port:
        devices.append(dpdk_device(port))
    else:
        absent["dpdk"] = "no port was named with --dpdk-device"
    machine = hashlib.sha256(read(Path("/proc/sys/kernel/random/boot_id")).encode()).hexdigest()[:16]
    return Inventory(host, machine, devices, absent)
