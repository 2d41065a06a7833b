"""The listening end of a transfer, on this host or at the peer's request."""
import json
import re
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from .plan import Service
from .processes import Ending, Process
from .programs import Programs

START_LIMIT_S = 20
STOP_LIMIT_S = 5


class Server(Protocol):
    def host(self) -> str:
        """The address at which the dialler reaches it."""

    def start(self, service: str) -> list[int]:
        """Gives the ports of the service with that name, or none if it did not start. `stop` must follow."""

    def stop(self) -> Ending:
        """Gives the service a moment to end by itself."""


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class LocalServer(ExitStack):
    def __init__(self, programs: Programs, services: Mapping[str, Service], host: str,
                 key_file: Path) -> None:
        super().__init__()
        self._programs = programs
        self._services = services
        self._host = host
        self._key_file = key_file
        self._running: Process | str = "nothing was started"

    def host(self) -> str:
        return self._host

    def start(self, service: str) -> list[int]:
        self.close()
        chosen = self._services.get(service)
        if chosen is None or chosen.tool not in self._programs.paths:
            self._running = f"the listener has no such service as {service[:200]!r}"
            return []
        # Failover gets a second address, for the relay to stand before.
        addresses = [address_of(self._host, 0)] * (2 if chosen.route.name.endswith("+tcp") else 1)
        words = [str(self._programs.paths[chosen.tool]), "--json", *chosen.flags(),
                 "--key-file", str(self._key_file), "--listen", ",".join(addresses)]
        try:
            process = self._running = self.enter_context(Process(words, chosen.route.variables))
        except OSError as error:
            self._running = str(error)
            return []

        def greetings() -> list[str]:
            return re.findall(r'^\{"listening": .*\}$', process.output(), re.MULTILINE)

        if not process.wait(time.monotonic() + START_LIMIT_S, lambda: bool(greetings())):
            return []
        return [int(each.rpartition(":")[2]) for each in json.loads(greetings()[0])["listening"].split(",")]

    def stop(self) -> Ending:
        running, self._running = self._running, "nothing was started"
        if isinstance(running, str):
            return Ending("", 1, running)
        ending = running.finish(time.monotonic() + STOP_LIMIT_S)
        self.close()
        return ending
