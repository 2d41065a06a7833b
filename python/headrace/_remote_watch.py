"""Tells the user of remote workers that are of no use. The feed itself just goes on without them."""
from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Sequence
from typing import Any

from headrace_feed import DatasetMismatchError, Error

from ._identity import explain_refusals

_log = logging.getLogger("headrace")

# A worker that has neither answered nor failed after this long is reported.
_ANSWER_S = 5
# The feed's reasons start so.
_NO_ANSWER_YET = ("it has yet to answer", "its name has yet to be looked up")
_DUPLICATE = "it is the worker at"
_ALL_REFUSED = ("no worker has this loader's key", "no worker serves the right dataset")

#: This is one worker's entry in the native loader's stats.
WorkerStats = dict[str, Any]


class RemoteWatch:
    """Logs each remote worker once for each time that it is refused or unreachable."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._local: set[str | None] = set()
        #: This has the state that each faulty worker was last logged in.
        self._logged: dict[str, str] = {}

    def report(self, workers: Sequence[WorkerStats], local_addresses: Iterable[str | None]) -> None:
        self._local.update(local_addresses)
        faulty = [worker for worker in workers if self._is_faulty(worker, workers)]
        for worker in faulty:
            if self._logged.get(worker["address"]) != worker["state"]:
                _log.warning("%s", _describe(worker))
        self._logged = {worker["address"]: worker["state"] for worker in faulty}

    @staticmethod
    def raise_any_refusal(workers: Iterable[WorkerStats]) -> None:
        """This is for a stream, since no other worker can read the shard of one that is refused."""
        for worker in filter(_is_refused, workers):
            of_dataset = explain_refusals(worker["reason"]) != worker["reason"]
            raise (DatasetMismatchError if of_dataset else Error)(_describe(worker))

    def _is_faulty(self, worker: WorkerStats, workers: Sequence[WorkerStats]) -> bool:
        if worker["address"] in self._local or worker["state"] == "ready":
            return False
        if worker["state"] == "refused":
            return _is_refused(worker)
        if worker["reason"].startswith(_NO_ANSWER_YET) and time.monotonic() - self._started < _ANSWER_S:
            return False
        return not _is_spare_address(worker["address"], workers)


def says_all_are_refused(error: RuntimeError) -> bool:
    return any(words in str(error) for words in _ALL_REFUSED)


def _is_refused(worker: WorkerStats) -> bool:
    return bool(worker["state"] == "refused" and not worker["reason"].startswith(_DUPLICATE))


def _describe(worker: WorkerStats) -> str:
    fault = "refused" if worker["state"] == "refused" else "unreachable"
    reason = worker["reason"].removeprefix(f"{worker['address']}: ").replace("Options::key", "key_file")
    return f"DataLoader worker at {worker['address']} is {fault}: {explain_refusals(reason)}"


def _is_spare_address(address: str, workers: Sequence[WorkerStats]) -> bool:
    """A host's name may lead to an IPv6 address too, where a worker that has an IPv4 one does not listen."""
    port = address.rpartition(":")[2]
    return address.startswith("[") and any(
        not other["address"].startswith("[") and other["address"].endswith(f":{port}") for other in workers)
