"""The cases that have targets, and the settings at which each peer is tried."""
from collections.abc import Callable
from functools import partial

from duel import BANDWIDTH, LATENCY, RATE, Case, Metric, Run
from harness import size_text
from peers import MIB, Figures, Rig

KIB = 1024
WORKING_SET = 512 * MIB
LARGE_SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}
EAGER = {"UCX_RNDV_THRESH": "inf"}


def ucx(transport: str, size: int, metric: Metric) -> dict[str, Run]:
    """UCX at each setting that is its best at some such size."""
    settings: dict[str, dict[str, str]] = {}
    if transport == "shm" or size <= 16 * KIB:
        settings["UCX"] = {}
    if transport == "tcp" and size >= 8 * KIB:
        settings["UCX, 1 MiB segments"] = LARGE_SEGMENTS
        settings["UCX, 1 MiB segments, eager"] = LARGE_SEGMENTS | EAGER
    if transport == "shm" and size >= 8 * KIB:
        settings["UCX, eager"] = EAGER
    test = "tag_lat" if metric is LATENCY else "tag_bw"
    return {name: partial(Rig.ucx, transport=transport, test=test, size=size, settings=chosen)
            for name, chosen in settings.items()}


def limit(name: str, size: int, working_set: int = 0) -> Run:
    return partial(Rig.limit, name=name, size=size, working_set=working_set)


def bare_streams(working_set: int = 0) -> dict[str, Run]:
    return {"bare sockets": limit("socket-stream", MIB, working_set),
            "bare sockets, in steps": limit("socket-steps", MIB, working_set)}


def alone(transport: str, size: int, metric: Metric) -> Run:
    return Case(transport, size, metric, {}).headrace


def among_idle(transport: str, size: int, metric: Metric) -> Case:
    return Case(transport, size, metric, {"alone": alone(transport, size, metric)}, 0.9,
                ("--idle-channels", 256), "beside 256 idle channels")


def reconnecting(size: int, metric: Metric) -> Case:
    return Case("tcp", size, metric, {"without": alone("tcp", size, metric)}, None, ("--reconnect",),
                "with `reconnect`")


def past_switch(transport: str, last_eager: int, metric: Metric) -> Case:
    """The first size that is announced, against the last that is not."""
    below = {f"at {size_text(last_eager)}": alone(transport, last_eager, metric)}
    target = 1.1 if metric is LATENCY else 0.9
    return Case(transport, last_eager + 64, metric, below, target, note="just announced")


def out_of_cache(transport: str, rivals: dict[str, Run], target: float | None) -> Case:
    return Case(transport, MIB, BANDWIDTH, rivals, target, ("--working-set", WORKING_SET),
                f"through {size_text(WORKING_SET)}")


def iperf3(*flags: str) -> Callable[[Rig], Figures]:
    return lambda rig: rig.iperf3(MIB, *flags)


CASES = {
    "tcp-latency": Case("tcp", 8, LATENCY, ucx("tcp", 8, LATENCY), 0.8),
    "tcp-latency-sockperf": Case("tcp", 8, LATENCY, {"sockperf": Rig.sockperf}, 1.05),
    "tcp-latency-limit": Case("tcp", 8, LATENCY, {"bare sockets": limit("socket-latency", 8)}),
    "tcp-rate": Case("tcp", 64, RATE, {"ZeroMQ": partial(Rig.zeromq, size=64)}, 3),
    "tcp-bandwidth": Case("tcp", MIB, BANDWIDTH, {"ZeroMQ": partial(Rig.zeromq, size=MIB), "iperf3": iperf3(),
                                                  **ucx("tcp", MIB, BANDWIDTH)}, 1.15,
                          note="of the peers that copy"),
    "tcp-bandwidth-sendfile": Case("tcp", MIB, BANDWIDTH, {"iperf3 -Z": iperf3("-Z")}, 1.15),
    "tcp-bandwidth-limit": Case("tcp", MIB, BANDWIDTH, bare_streams()),
    "tcp-working-set": out_of_cache("tcp", bare_streams(WORKING_SET), None),
    "tcp-idle-rate": among_idle("tcp", 64, RATE),
    "tcp-idle-bandwidth": among_idle("tcp", MIB, BANDWIDTH),
    "tcp-switch-latency": past_switch("tcp", 64 * KIB, LATENCY),
    "tcp-switch-bandwidth": past_switch("tcp", 32 * KIB, BANDWIDTH),
    "tcp-reconnect-latency": reconnecting(8, LATENCY),
    "tcp-reconnect-rate": reconnecting(64, RATE),
    "tcp-reconnect-bandwidth": reconnecting(MIB, BANDWIDTH),
    "shm-latency": Case("shm", 8, LATENCY, ucx("shm", 8, LATENCY), 0.9),
    "shm-latency-limit": Case("shm", 8, LATENCY, {"a bare cache line": limit("cache-line", 8)}),
    "shm-rate": Case("shm", 64, RATE, ucx("shm", 64, RATE), 1.5),
    "shm-bandwidth": Case("shm", MIB, BANDWIDTH, ucx("shm", MIB, BANDWIDTH), 3),
    "shm-bandwidth-defaults": Case("shm", MIB, BANDWIDTH, {"UCX": ucx("shm", MIB, BANDWIDTH)["UCX"]}),
    "shm-bandwidth-limit": Case("shm", MIB, BANDWIDTH, {"memcpy": limit("memcpy", MIB)}),
    "shm-working-set": out_of_cache("shm", {"memcpy": limit("memcpy", MIB, WORKING_SET)}, 0.85),
    "shm-idle-rate": among_idle("shm", 64, RATE),
    "shm-idle-bandwidth": among_idle("shm", MIB, BANDWIDTH),
    "shm-switch-latency": past_switch("shm", 16 * KIB - 64, LATENCY),
    "shm-switch-bandwidth": past_switch("shm", 16 * KIB - 64, BANDWIDTH),
}
