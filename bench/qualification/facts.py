"""The facts about a host that explain a finding. Only what is named here is read."""
import os
import platform
import re
import resource
import shutil
import time
from pathlib import Path

from . import processes
from .programs import Programs, libraries_of

TOOL_LIMIT_S = 15
SETTINGS = ("kernel/io_uring_disabled", "kernel/yama/ptrace_scope", "vm/nr_hugepages", "vm/max_map_count",
            "net/core/rmem_max", "net/core/wmem_max", "net/ipv4/tcp_congestion_control")
MODULES = re.compile(r"mlx[45]_.*|ib_.*|rdma_.*|efa|ena|bnxt_.*|irdma|ice|siw|vfio.*"
                     r"|nvidia.*|nv_peer_mem|gdrdrv")
# A pattern could let in a secret, so each is named.
VARIABLES = ("CUDA_VISIBLE_DEVICES", "FI_PROVIDER", "FI_EFA_USE_DEVICE_RDMA", "FI_EFA_FORK_SAFE",
             "RDMAV_FORK_SAFE", "LD_LIBRARY_PATH", "LD_PRELOAD", "HEADRACE_RDMA_DEVICES", "HEADRACE_TOPOLOGY",
             "HEADRACE_RDMA_FROM", "HEADRACE_RDMA_TO")


def read(file: Path) -> str:
    """Empty if it cannot be read."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def tool_output(name: str, *arguments: str) -> str:
    # An ordinary user's PATH often lacks sbin.
    tool = shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")
    if tool is None:
        return f"{name} is not installed"
    return processes.run([tool, *arguments], {}, time.monotonic() + TOOL_LIMIT_S).output


def first_match(pattern: str, file: str) -> str:
    match = re.search(pattern, read(Path(file)), re.MULTILINE)
    return match[1] if match else ""


def limits_of(which: int) -> str:
    soft, hard = ("unlimited" if each < 0 else each for each in resource.getrlimit(which))
    return f"{soft}, and at most {hard}"


def host_facts(programs: Programs) -> dict[str, object]:
    tool = programs.paths.get("throughput", programs.paths["survey"])
    return {
        "kernel": f"{platform.release()} {platform.version()} {platform.machine()}",
        "iommu_parameters": re.findall(r"\S*iommu\S*", read(Path("/proc/cmdline"))),
        "system": first_match(r'^PRETTY_NAME="?([^"\n]*)', "/etc/os-release"),
        "c_library": os.confstr("CS_GNU_LIBC_VERSION"),
        "product": read(Path("/sys/class/dmi/id/product_name")),
        "processor": first_match(r"^model name\s*: (.*)", "/proc/cpuinfo"),
        "usable_cores": len(os.sched_getaffinity(0)),
        "load": read(Path("/proc/loadavg")),
        "memory": first_match(r"^MemTotal:\s*(.*)", "/proc/meminfo"),
        "numa_nodes": read(Path("/sys/devices/system/node/online")),
        "page_size": resource.getpagesize(),
        "transparent_huge_pages": read(Path("/sys/kernel/mm/transparent_hugepage/enabled")),
        "is_root": os.geteuid() == 0,
        "limits": {"locked_memory": limits_of(resource.RLIMIT_MEMLOCK),
                   "files": limits_of(resource.RLIMIT_NOFILE)},
        "settings": {name: read(Path("/proc/sys", name)) for name in SETTINGS},
        "variables": {name: os.environ[name] for name in VARIABLES if name in os.environ},
        "drivers": {module.name: read(module / "version") or "the kernel's"
                    for module in sorted(Path("/sys/module").glob("*")) if MODULES.fullmatch(module.name)},
        "libraries": {name: str(path.resolve()) for name, path in libraries_of(tool).items()},
        "gpus": tool_output("nvidia-smi", "--format=csv", "--query-gpu=index,name,pci.bus_id,driver_version,"
                            "vbios_version,memory.total,memory.used,compute_mode").splitlines(),
        "gpu_topology": tool_output("nvidia-smi", "topo", "--matrix").splitlines(),
    }
