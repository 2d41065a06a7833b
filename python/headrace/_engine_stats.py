"""An Engine's figures. docs/api.md describes each, under Stats."""
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class RailStats:
    transport: str
    address: str
    detail: str
    bytes_sent: int
    bytes_received: int
    state: Literal["active", "standby", "probing", "down"]
    rate: float
    delay_seconds: float
    failovers: int


@dataclass(frozen=True)
class GpuRouteStats:
    route: Literal["dma_buf", "peer_memory", "ipc", "staged"]
    reason: str
    bytes_sent: int
    bytes_received: int


@dataclass(frozen=True)
class Fallback:
    what: str
    reason: str


@dataclass(frozen=True)
class ChannelStats:
    peer: str
    state: Literal["connecting", "open", "closing", "closed", "failed"]
    reason: str
    messages_sent: int
    messages_received: int
    bytes_sent: int
    bytes_received: int
    bytes_copied: int
    bytes_staged: int
    rails: list[RailStats]
    gpu_routes: list[GpuRouteStats]
    fallbacks: list[Fallback]


@dataclass(frozen=True)
class ListenerStats:
    accepted: int
    refused: int
    last_refusal: str


@dataclass(frozen=True)
class TransportReport:
    transport: str
    usable: bool
    detail: str


def channel_stats(fields: dict[str, Any]) -> ChannelStats:
    for name, kind in (("rails", RailStats), ("gpu_routes", GpuRouteStats), ("fallbacks", Fallback)):
        fields[name] = [kind(**item) for item in fields[name]]
    return ChannelStats(**fields)
