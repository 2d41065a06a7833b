"""The report file, which is written again at every step, and the lines on the terminal."""
import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path

from harness import size_text

from .devices import Nature
from .outcomes import FINDINGS, Outcome, Result

FORMAT = 1
CONTAINS = [
    "This is the report of headrace's qualify. Read it before you send it.",
    "It has the names, addresses, paths, devices, drivers and limits of the hosts, a few named environment",
    "variables, and each step's commands, outcome and figures, with the last output of any that failed.",
    "It has no key, and none of your data.",
    "Each step names the devices that it ran on, and figures_are says what its figures mean.",
    "Those of a software device or a stand-in are never speeds of hardware.",
]


def say(text: str) -> None:
    # The terminal may have gone, and some of the text is the peer's.
    with suppress(OSError):
        print("".join(each if each.isprintable() or each == "\n" else "?" for each in text), flush=True)


def headline(result: Result) -> str:
    """Gives the figure that says most."""
    if result.outcome != Outcome.PASSED or not result.figures:
        return ""
    first, last = result.figures[0], result.figures[-1]
    if "cases" in first:
        return f"{first['cases']} cases"
    if result.step.startswith("failover/"):
        figure = f"stalled for {last['max_stall_ms']:.0f} ms"
    elif last["verified"]:
        return f"{sum(row['messages'] for row in result.figures)} messages checked"
    elif "p50_us" in first:
        figure = f"{size_text(first['size'])} in {first['p50_us']:.2f} us"
    else:
        figure = f"{size_text(last['size'])} at {last['gbit_per_s']:.1f} Gbit/s"
    return figure if result.figures_are.startswith(("speeds", "slowed")) else f"{figure} (not hardware's)"


class Report:
    def __init__(self, file: Path, host: str) -> None:
        self.file = file
        self.results: list[Result] = []
        self.hosts: list[object] = []
        self.host = host
        self._began = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self._state = "still running, or killed"
        self._write()

    def add_host(self, description: object) -> None:
        self.hosts.append(description)
        self._write()

    def add(self, result: Result) -> None:
        with self.running(result):
            pass

    def add_peers(self, results: Iterable[Result]) -> None:
        self.results += results
        self._write()

    @contextmanager
    def running(self, result: Result) -> Iterator[None]:
        """The file names the step meanwhile, in case a driver takes the host down."""
        result.host = self.host
        self.results.append(result)
        self._write()
        try:
            yield
        except BaseException as error:
            result.outcome, result.reason = Outcome.UNFINISHED, str(error) or "the run was interrupted"
            raise
        finally:
            self._write()
            remarks = "; ".join(filter(None, [headline(result), result.reason]))
            say(f"{result.outcome.value:<10} {result.step:<50} {remarks}".rstrip())

    def finish(self, state: str) -> None:
        self._state = state
        self._write()
        say(f"\nThe run is {state}. Steps: {', '.join(f'{n} {name}' for name, n in self._counts().items())}")
        labels = dict.fromkeys(label for result in self.results for label in result.ran_on)
        if stand_ins := [label for label in labels if label.endswith(f"({Nature.STAND_IN.value})")]:
            say(f"These are not hardware: {', '.join(stand_ins)}")
        for result in self.results:
            if result.outcome in FINDINGS:
                say(f"  {result.outcome.value} on {result.host}: {result.step}: {result.reason}")
        say(f"The report is {self.file}")

    def _counts(self) -> Counter[str]:
        return Counter(result.outcome.value for result in self.results)

    def _write(self) -> None:
        content = {"format": FORMAT, "contains": CONTAINS, "began": self._began, "arguments": sys.argv[1:],
                   "state": self._state, "outcomes": self._counts(), "hosts": self.hosts,
                   "steps": [asdict(result) for result in self.results]}
        draft = self.file.with_name(f".{self.file.name}.{os.getpid()}")
        with draft.open("w") as file:
            file.write(json.dumps(content, indent=1) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.file)
