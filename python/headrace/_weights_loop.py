"""The thread on which a publisher or a subscriber talks to its peers while the caller computes."""
from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from ._engine import Channel, Listener, TransferError
from ._engine_request import POLL_S

T = TypeVar("T")


class LoopThread:
    """Runs an asyncio loop. `owner` is the name of the class that it works for."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._process = os.getpid()
        self._loop = asyncio.new_event_loop()
        # It keeps calls from being queued after the stop. A finaliser may take it again on the same thread.
        self._lock = threading.RLock()
        self._stopped = False
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"headrace {owner}", daemon=True)
        self._thread.start()

    def run(self, function: Callable[..., Coroutine[Any, Any, T]], *arguments: object) -> T:
        """Gives the coroutine's result. Even after Ctrl-C, the coroutine has ended when this does."""
        if os.getpid() != self._process:
            raise TransferError(f"this {self._owner} was inherited through fork, and works only in the "
                                "process that made it", "forked")
        tasks: list[asyncio.Task[T]] = []
        ended = threading.Event()

        def start() -> None:
            tasks.append(self._loop.create_task(function(*arguments)))
            tasks[0].add_done_callback(lambda _: ended.set())

        def cancel() -> None:
            if tasks:
                tasks[0].cancel()
            else:
                ended.set()

        try:
            if self._call_soon(start):
                # Signal handlers run between the waits.
                while not ended.wait(POLL_S):
                    pass
        except BaseException:
            if self._call_soon(cancel):
                ended.wait()
            else:
                self._ended.wait()
            raise
        if not tasks or tasks[0].cancelled():
            raise TransferError(f"the {self._owner} is closed", "closed")
        # A task that stayed in this frame would form a cycle with its exception, which holds the values.
        return tasks.pop().result()

    def stop(self) -> None:
        """Cancels every task, and waits for them to end."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self._call_soon(self._loop.stop)
            self._stopped = True
        # The collector may call this under a lock that a thread needs to end, so a join could hang.
        if threading.current_thread() is not self._thread:
            self._ended.wait()

    def _call_soon(self, callback: Callable[[], None]) -> bool:
        with self._lock:
            if self._stopped:
                return False
            self._loop.call_soon_threadsafe(callback)
            return True

    def _run(self) -> None:
        try:
            self._loop.run_forever()
            self._loop.run_until_complete(_end_other_tasks())
            self._loop.close()
        finally:
            self._ended.set()


async def _end_other_tasks() -> None:
    # A task that is ending may start another.
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        await _end(list(tasks))


async def _end(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """Gives the outcome of the first to end, once the rest are cancelled. A tie goes to the first listed."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await _end(tasks)
        # They would form a cycle with an exception that passes through this frame.
        tasks.clear()


async def accept_all(listener: Listener, handle: Callable[[Channel], Coroutine[Any, Any, None]]) -> None:
    """Handles each peer in a task of its own, until it is cancelled or the engine closes."""
    # The loop holds tasks only weakly.
    tasks: set[asyncio.Task[None]] = set()

    async def handle_quietly(channel: Channel) -> None:
        with contextlib.suppress(TransferError):
            await handle(channel)

    try:
        with listener, contextlib.suppress(TransferError):
            while True:
                task = asyncio.create_task(handle_quietly(await listener.accept_async()))
                tasks.add(task)
                task.add_done_callback(tasks.discard)
    finally:
        await _end(list(tasks))
