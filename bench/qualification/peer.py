"""What two hosts' runs say to each other.

    dialler                                  listener
    host, parts, seconds left     ---->
                                  <----      host
    start: a service's name       ---->
                                  <----      ports           these four, for each step between the hosts
    stop                          ---->
                                  <----      ending
    results                       ---->
              each host runs its own steps
    results                       ---->
                                  <----      results
"""
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from .outcomes import Result, result_from
from .processes import Ending
from .programs import CannotStart
from .report import say
from .server import START_LIMIT_S, LocalServer, address_of
from .wire import Message, PeerLost, Wire

REDIAL_S = 60
# How much longer than its own limits the other end may take.
SLACK_S = 15

Address = tuple[str, int]


@contextmanager
def reading_message() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        raise PeerLost(f"the other end sent a malformed message ({error!r})") from error


def await_dialler(address: Address, key: bytes) -> Wire:
    """A caller that lacks the key does not end the wait."""
    try:
        family = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0][0]
        entrance = socket.create_server(address, family=family)
    except OSError as error:
        raise CannotStart(f"cannot listen on {address_of(*address)}: {error}") from error
    with entrance:
        say(f"listening on {address_of(*entrance.getsockname()[:2])}")
        while True:
            connection, caller = entrance.accept()
            try:
                return Wire(connection, key, dialled=False)
            except PeerLost as error:
                connection.close()
                say(f"refused {caller[0]}: {error}")


def dial(address: Address, key: bytes) -> Wire:
    """The two hosts may be started in either order."""
    say(f"dialling {address_of(*address)}, for up to {REDIAL_S} s")
    give_up = time.monotonic() + REDIAL_S
    while True:
        try:
            return Wire(socket.create_connection(address, timeout=REDIAL_S), key, dialled=True)
        except (OSError, PeerLost) as error:
            if not isinstance(error, ConnectionRefusedError) or time.monotonic() > give_up:
                raise CannotStart(f"cannot reach {address_of(*address)}: {error}") from error
        time.sleep(0.2)


class RemoteServer:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._host = wire.remote_host()

    def host(self) -> str:
        return self._host

    def start(self, service: str) -> list[int]:
        with reading_message():
            return [int(port) for port in self._ask(start=service)["ports"]]

    def stop(self) -> Ending:
        with reading_message():
            ending = self._ask(stop=True)["ending"]
            status = None if ending["status"] is None else int(ending["status"])
            return Ending(str(ending["command"]), status, str(ending["output"]))

    def _ask(self, **request: object) -> Message:
        self._wire.send(**request)
        return self._wire.receive(time.monotonic() + START_LIMIT_S + SLACK_S)


def send_results(wire: Wire, results: Sequence[Result]) -> None:
    wire.send(results=[asdict(result) for result in results])


def results_in(message: Message) -> list[Result]:
    with reading_message():
        return [result_from(each) for each in message["results"]]


def serve(wire: Wire, server: LocalServer, deadline: float) -> list[Result]:
    """Starts and stops services until the dialler has done, and gives its results."""
    while True:
        message = wire.receive(deadline + SLACK_S)
        if "start" in message:
            wire.send(ports=server.start(str(message["start"])))
        elif "stop" in message:
            wire.send(ending=asdict(server.stop()))
        else:
            return results_in(message)
