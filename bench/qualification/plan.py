"""Chooses the steps for the devices that were found. It has no I/O and no clock."""
import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from .devices import Device, Inventory, Nature

PARTS = ("streams", "failover", "benchmarks", "gpu", "conformance")
TOOLS = ("throughput", "pingpong")
TOOL_LIMIT_S = 45
SUITE_LIMIT_S = 240
# One suite that hangs must leave most of the GPU part's ten minutes to the others.
GPU_SUITE_LIMIT_S = 120
ENGINE = ("--threads", "4")
# Each side of a transport's limit on small messages, and sizes that end within a page and within a chunk.
ODD_SIZES = "8,4097,32769,1M,16777213"


class Fault(enum.Enum):
    NONE = enum.auto()
    # The second address is reached through a relay, which does this.
    RELAY_RESETS = enum.auto()
    RELAY_HOLDS = enum.auto()
    # The dialling process's queue pairs go to the error state.
    QUEUE_PAIRS_FAIL = enum.auto()


@dataclass(frozen=True)
class Route:
    """One end's way onto the network: a value of --transport, and what keeps it to certain devices."""
    name: str
    transport: str
    devices: Sequence[Device]
    flags: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Service:
    """A listening end. The peer can ask for it by name, and can put no word into its command."""
    tool: str
    route: Route
    gpu: Device | None = None
    has_engine: bool = False

    def name(self) -> str:
        return f"{self.tool} on {self.route.name}, GPU {self.gpu and self.gpu.name}, engine {self.has_engine}"

    def flags(self) -> list[str]:
        """They serve for the dialling end too."""
        return ["--transport", self.route.transport, *self.route.flags, *(ENGINE if self.has_engine else ()),
                *(["--memory", "cuda", "--device", self.gpu.name] if self.gpu else [])]


@dataclass(frozen=True)
class Transfer:
    near: Service
    far: Service
    flags: Sequence[str]
    fault: Fault = Fault.NONE


@dataclass(frozen=True)
class Program:
    name: str
    arguments: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Impossible:
    reason: str


@dataclass(frozen=True)
class Step:
    name: str
    action: Transfer | Program | Impossible
    devices: Sequence[Device] = ()
    limit_s: float = TOOL_LIMIT_S

    def part(self) -> str:
        return self.name.partition("/")[0]


Steps = Iterator[Step]
Path = tuple[Route, Route]


def route_through(device: Device) -> Route:
    name = f"{device.kind}:{device.name}"
    if device.kind == "rdma":
        return Route(name, "rdma", [device], variables={"HEADRACE_RDMA_DEVICES": device.name})
    if device.kind == "fabric":
        return Route(name, "fabric", [device],
                     ("--fabric-provider", device.model, "--fabric-devices", device.facts["domain"]))
    return Route(device.kind, device.kind, [device])


def models_of(devices: Sequence[Device]) -> dict[str, list[Device]]:
    return {device.model: [each for each in devices if each.model == device.model] for device in devices}


def main_routes(host: Inventory) -> list[Route]:
    """Those that a program gets if it names only the transport. They get every kind of step."""
    routes = [route_through(device) for device in host.usable("tcp")]
    if devices := host.usable("rdma"):
        routes.append(Route("rdma", "rdma", devices))
    for provider, domains in models_of(host.usable("fabric")).items():
        routes.append(Route(f"fabric:{provider}", "fabric", domains, ("--fabric-provider", provider)))
    for port in host.usable("dpdk"):
        routes.append(Route("dpdk", "dpdk", [port],
                            ("--dpdk-device", port.name, "--dpdk-address", port.facts["address"])))
    return routes


def single_routes(route: Route) -> list[Route]:
    """One for each of a route's several NICs."""
    return [route_through(device) for device in route.devices] if len(route.devices) > 1 else []


def with_all_nics(route: Route) -> Route:
    """Within one host, a channel has a rail on each NIC only if the dialler names them."""
    if route.transport != "rdma" or len(route.devices) == 1:
        return route
    return replace(route, variables={"HEADRACE_RDMA_DEVICES": ",".join(each.name for each in route.devices)})


def beside_tcp(route: Route) -> Route:
    """Gives a route that has a rail to fail over to."""
    if route.transport == "tcp":
        return replace(route, name="tcp+tcp")
    return replace(route, name=f"{route.name}+tcp", transport=f"{route.transport}+tcp")


def services_of(host: Inventory) -> dict[str, Service]:
    """All that a host's listener will run. Nothing in it comes from the peer."""
    routes = [route_through(device) for device in host.usable("shm")]
    for route in main_routes(host):
        routes += [route, beside_tcp(route), *single_routes(route)]
    services = (Service(tool, route, gpu, has_engine) for tool in TOOLS for route in routes
                for gpu in (None, *host.usable("gpu")) for has_engine in (False, True))
    return {service.name(): service for service in services}


def transfer(part: str, case: str, path: Path, flags: str, tool: str = "throughput", *,
             gpus: Sequence[Device | None] = (None, None), has_engine: bool = False,
             fault: Fault = Fault.NONE) -> Step:
    near, far = (Service(tool, route, gpu, has_engine) for route, gpu in zip(path, gpus))
    devices = [*near.route.devices, *far.route.devices, *filter(None, gpus)]
    return Step(f"{part}/{near.route.name}/{case}", Transfer(near, far, flags.split(), fault), devices)


def list_flags(path: Path) -> Iterator[tuple[str, str]]:
    for operation in ("write", "read"):
        flags = f"--op {operation} --piece 16K --size 16M"
        yield f"{operation} lists", flags
        if path[0].transport == "rdma":
            yield f"direct {operation} lists", f"{flags} --direct"


def verified_messages(path: Path) -> Step:
    return transfer("streams", "messages", path, f"--verify --size {ODD_SIZES}")


def streams(path: Path) -> Steps:
    yield verified_messages(path)
    for case, flags in list_flags(path):
        yield transfer("streams", case, path, f"--verify {flags}")
    yield transfer("streams", "engine", path, "--verify --size 8,16M", has_engine=True)


def failover(path: Path) -> Steps:
    both = beside_tcp(path[0]), beside_tcp(path[1])
    faults = {"tcp reset": Fault.RELAY_RESETS, "tcp silent": Fault.RELAY_HOLDS}
    if path[0].transport == "rdma":
        faults["queue pairs fail"] = Fault.QUEUE_PAIRS_FAIL
    for case, fault in faults.items():
        # Equal shares make sure that the rail is in use when it is lost.
        yield transfer("failover", case, both, "--verify --size 4M --mode weighted", fault=fault)


def benchmarks(path: Path) -> Steps:
    yield transfer("benchmarks", "latency", path, "--size 8,4K,1M", "pingpong")
    yield transfer("benchmarks", "throughput", path, "--size 64,64K,1M,16M")
    for case, flags in list_flags(path):
        yield transfer("benchmarks", case, path, flags)
    yield transfer("benchmarks", "engine", path, "--size 64M", has_engine=True)


def gpu_transfers(path: Path, pairs: Sequence[tuple[Device, Device]]) -> Steps:
    yield transfer("gpu", "verified messages", path, f"--verify --size {ODD_SIZES}", gpus=pairs[0])
    yield transfer("gpu", "verified round trips", path, "--verify --size 8,64K,1M,16M", "pingpong",
                   gpus=pairs[0])
    for case, flags in list_flags(path):
        yield transfer("gpu", f"verified {case}", path, f"--verify {flags}", gpus=pairs[0])
    yield transfer("gpu", "latency", path, "--size 8,1M", "pingpong", gpus=pairs[0])
    yield transfer("gpu", "throughput", path, "--size 64K,16M", gpus=pairs[0])
    # Tcp stages through host memory, whichever the GPU.
    for pair in pairs[1:] if path[0].transport != "tcp" else []:
        yield transfer("gpu", f"verified, GPU {pair[0].name} to {pair[1].name}", path, "--verify --size 16M",
                       gpus=pair)


def adds_to_gpu_part(route: Route) -> bool:
    """A provider in software stages through host memory, as Tcp does."""
    return route.transport != "fabric" or route.devices[0].nature != Nature.SOFTWARE


def why_absent(kind: str, *hosts: Inventory) -> Impossible | None:
    reasons = dict.fromkeys(f"{host.host}: {host.absent[kind]}" for host in hosts if kind in host.absent)
    return Impossible("; ".join(reasons)) if reasons else None


def between(near: Inventory, far: Inventory) -> Steps:
    """The steps of a dialler and a listener. `far` is `near` itself when a host is alone."""
    far_routes = {route.name: route for route in main_routes(far)}
    paths = [(route, far_routes[route.name]) for route in main_routes(near) if route.name in far_routes]
    reasons = {kind: why_absent(kind, near, far) for kind in ("rdma", "fabric", "dpdk")}
    if far is near and near.usable("dpdk"):
        paths = [path for path in paths if path[0].transport != "dpdk"]
        reasons["dpdk"] = Impossible("two processes cannot share a port, so it needs a second host")
    for name in far_routes.keys() ^ {route.name for route in main_routes(near)}:
        if not reasons.get(name.partition(":")[0]):
            reasons[name] = Impossible("only one of the hosts has it")
    for name, reason in reasons.items():
        for part in ("streams", "failover", "benchmarks"):
            if reason:
                yield Step(f"{part}/{name}", reason)

    # Hosts of one cluster number their NICs alike, and NICs of one number share a switch.
    singles = [pair for own, other in paths for pair in zip(single_routes(own), single_routes(other))]
    striped = [(with_all_nics(own), other) for own, other in paths] if near.machine == far.machine else paths
    for path in striped:
        yield from streams(path)
    yield from map(verified_messages, singles)
    for path in paths:
        yield from failover(path)
    for path in striped:
        yield from benchmarks(path)
    for path in singles:
        yield transfer("benchmarks", "throughput", path, "--size 16M")

    if reason := why_absent("gpu", near, far):
        yield Step("gpu/network", reason)
        return
    for path in striped:
        if adds_to_gpu_part(path[0]):
            yield from gpu_transfers(path, list(zip(near.usable("gpu"), far.usable("gpu"))))


def suites(host: Inventory) -> Iterator[tuple[Route, Program]]:
    """Gives each run of the contracts. One NIC stands for its model."""
    for same in models_of(host.usable("rdma")).values():
        route = route_through(same[0])
        yield route, Program("conformance_rdma", variables=route.variables)
        yield beside_tcp(route), Program("conformance_rdma_tcp", variables=route.variables)
    for route in main_routes(host):
        if route.transport == "fabric":
            variables = {"HEADRACE_FABRIC_PROVIDER": route.devices[0].model}
            # The cases with that tag choose a provider of their own.
            yield route, Program("conformance_fabric", ["~[fabric]"], variables)
    yield route_through(host.usable("shm")[0]), Program("conformance_shm")
    for name in ("tcp_io_uring", "tcp_two_rails"):
        yield Route(name, "tcp", [Device("tcp", "lo", Nature.SOFTWARE)]), Program(f"conformance_{name}")


def gpu_alone(host: Inventory) -> Steps:
    if reason := why_absent("gpu", host):
        yield Step("gpu/this host", reason)
        return
    gpus = host.usable("gpu")
    kernel: Program | Impossible = Program("cuda_kernel")
    if gpus[0].nature == Nature.STAND_IN:
        kernel = Impossible("the stand-in driver cannot run CUDA's runtime")
    yield Step("gpu/kernel example", kernel, gpus[:1])
    yield Step("gpu/cases", Program("cuda_tests", ["~[stand-in]"]), gpus[:1], GPU_SUITE_LIMIT_S)
    shm = route_through(host.usable("shm")[0])
    neighbours = list(zip(gpus, gpus[1:] + gpus[:1])) if len(gpus) > 1 else []
    yield from gpu_transfers((shm, shm), [(gpus[0], gpus[0]), *neighbours])
    for route, program in suites(host):
        if adds_to_gpu_part(route):
            filters = "".join([*program.arguments, "~[#four_gibibytes]"])
            action = Program(program.name, ["--filenames-as-tags", filters],
                             {**program.variables, "HEADRACE_TEST_MEMORY": "cuda"})
            yield Step(f"gpu/conformance/{route.name}", action, [*route.devices, gpus[0]], GPU_SUITE_LIMIT_S)


def within(host: Inventory) -> Steps:
    """The steps that each host runs by itself."""
    shm = route_through(host.usable("shm")[0])
    yield from streams((shm, shm))
    yield from benchmarks((shm, shm))
    yield from gpu_alone(host)
    for kind in ("rdma", "fabric"):
        if reason := why_absent(kind, host):
            yield Step(f"conformance/{kind}", reason)
    for route, program in suites(host):
        yield Step(f"conformance/{route.name}", program, route.devices, SUITE_LIMIT_S)
    yield Step("conformance/dpdk", Impossible("its two ends are on one host, and cannot share a port"))
