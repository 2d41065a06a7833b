"""The one Python thread of an Engine, which serves the requests that are awaited or were dropped."""
from __future__ import annotations

import os
import select
import sys
import threading
from collections.abc import Callable

from . import _native


class Completions:
    """Calls back when requests end. Progress threads cannot, since they never take the GIL."""

    def __init__(self) -> None:
        self._queue = _native.EngineQueue()
        self._watched: dict[int, tuple[_native.EngineRequest, Callable[[], object]]] = {}
        self._stop_reader, self._stop_writer = os.pipe()
        self._thread = threading.Thread(target=self._run, name="headrace completions", daemon=True)
        self._thread.start()

    def watch(self, request: _native.EngineRequest, callback: Callable[[], object]) -> None:
        """Keeps the request until it ends, and then calls back. It replaces any earlier callback."""
        self._watched[request.key()] = request, callback
        self._queue.watch(request)
        # The queue may have reported it before, or the thread may have stopped.
        if request.done():
            self._call_back([request.key()])

    def stop(self) -> None:
        """Call it once, when every request has ended."""
        os.write(self._stop_writer, b"\0")
        os.close(self._stop_writer)

    def join(self) -> None:
        # The finaliser of some memory, or a handler of warnings, may close the engine.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._queue.fd(), select.POLLIN)
        poller.register(self._stop_reader, select.POLLIN)
        while self._stop_reader not in dict(poller.poll()):
            self._call_back(self._queue.pop_all())
        self._call_back(list(self._watched))
        os.close(self._stop_reader)

    def _call_back(self, keys: list[int]) -> None:
        for key in keys:
            watched = self._watched.pop(key, None)
            if watched is None:
                continue
            request, callback = watched
            try:
                # This lets go of its memory.
                request.done()
                callback()
            except Exception:
                # A warning that the program has made an error must not end the thread.
                sys.excepthook(*sys.exc_info())
