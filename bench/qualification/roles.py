"""The course of a run: alone, as the dialler, and as the listener."""
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

from . import peer, plan
from .devices import Inventory, inventory_from
from .facts import host_facts
from .outcomes import Outcome, Result
from .report import say
from .runner import Runner
from .server import LocalServer
from .survey import DpdkPort, survey
from .wire import Message, PeerLost, Wire

LOOPBACK = "127.0.0.1"
DOCTOR = plan.Step("doctor", plan.Program("doctor"))


@dataclass
class Host:
    runner: Runner
    port: DpdkPort | None

    def run_alone(self) -> None:
        own, _ = self._examine(LOOPBACK)
        with self._server(own, LOOPBACK) as server:
            self.runner.run([DOCTOR, *plan.between(own, own), *plan.within(own)], server)

    def run_as_dialler(self, wire: Wire) -> None:
        own, description = self._examine(wire.local_host())
        is_connected = self._outlive_peer(lambda: self._lead(wire, own, description))
        results = self._run_own_steps(own)
        if is_connected and self._outlive_peer(lambda: peer.send_results(wire, results)):
            self._outlive_peer(lambda: self._await_results(wire))

    def run_as_listener(self, wire: Wire) -> None:
        own, description = self._examine(wire.local_host())
        results = list(self.runner.report.results)
        is_connected = self._outlive_peer(lambda: self._follow(wire, own, description))
        results += self._run_own_steps(own)
        # It reads first, since neither end would read if both wrote more than the sockets hold.
        if is_connected and self._outlive_peer(lambda: self._await_results(wire)):
            self._outlive_peer(lambda: peer.send_results(wire, results))

    def _lead(self, wire: Wire, own: Inventory, description: Message) -> None:
        deadline = self.runner.budget.deadline
        wire.send(host=description, parts=list(self.runner.parts), left_s=deadline - time.monotonic())
        far = self._meet(wire.receive(deadline + peer.SLACK_S))
        self.runner.run(plan.between(own, far), peer.RemoteServer(wire), own.machine == far.machine)
        peer.send_results(wire, self.runner.report.results)

    def _follow(self, wire: Wire, own: Inventory, description: Message) -> None:
        budget = self.runner.budget
        greeting = wire.receive(budget.deadline + peer.SLACK_S)
        far = self._meet(greeting)
        with peer.reading_message():
            # The dialler can only narrow what this end does by itself.
            self.runner.parts = [part for part in self.runner.parts if part in greeting["parts"]]
            budget.deadline = min(budget.deadline, time.monotonic() + float(greeting["left_s"]))
        wire.send(host=description)
        say(f"serving the steps that {far.host} leads")
        with self._server(own, wire.local_host()) as server:
            shared = peer.serve(wire, server, budget.deadline)
        for result in shared:
            budget.spend(result.step.partition("/")[0], result.seconds)
        self.runner.report.add_peers(shared)

    def _await_results(self, wire: Wire) -> None:
        say("waiting for the other host to end its own steps")
        message = wire.receive(self.runner.budget.deadline + 2 * peer.SLACK_S)
        self.runner.report.add_peers(peer.results_in(message))

    def _outlive_peer(self, exchange: Callable[[], None]) -> bool:
        """Tells whether the peer is still there."""
        try:
            exchange()
        except PeerLost as error:
            self.runner.report.add(Result("peer", Outcome.UNFINISHED, str(error)))
            return False
        return True

    def _examine(self, address: str) -> tuple[Inventory, Message]:
        programs, report = self.runner.dialler.programs, self.runner.report
        own = survey(programs, report.host, address, self.port, report.add)
        for device in own.devices:
            say(f"{'found':<10} {device.label()}{f': {device.problem}' if device.problem else ''}")
        description = {**asdict(own), "build": programs.build, "facts": host_facts(programs)}
        report.add_host(description)
        return own, description

    def _meet(self, message: Message) -> Inventory:
        with peer.reading_message():
            far = inventory_from(message["host"])
            revision = message["host"]["build"]["revision"]
        self.runner.report.add_host(message["host"])
        if revision != self.runner.dialler.programs.build["revision"]:
            say(f"{far.host} has another revision, {revision}")
        return far

    def _server(self, own: Inventory, address: str) -> LocalServer:
        dialler = self.runner.dialler
        return LocalServer(dialler.programs, plan.services_of(own), address, dialler.key_file)

    def _run_own_steps(self, own: Inventory) -> list[Result]:
        earlier = len(self.runner.report.results)
        with self._server(own, LOOPBACK) as server:
            self.runner.run([DOCTOR, *plan.within(own)], server)
        return self.runner.report.results[earlier:]
