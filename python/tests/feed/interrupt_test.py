"""A batch that an exception keeps from the trainer is not consumed."""
import _thread
import contextlib
import random
import signal
from collections.abc import Callable
from typing import Any

import numpy
from support import FeedCase, numbered

from headrace_feed import Batch, BatchId, BatchWriter, Loader


class Preempted(Exception):
    pass


def preempt(*_: object) -> None:
    raise Preempted


class Interrupts(FeedCase):
    def handle(self, number: signal.Signals, handler: Callable[..., None]) -> None:
        self.addCleanup(signal.signal, number, signal.signal(number, handler))

    def assert_goes_on_from(self, loader: Loader, index: int) -> None:
        resumed = self.loader(self.worker())
        resumed.restore(loader.state())
        for each in (resumed, loader):
            self.assertEqual([int(batch["index"][0]) for batch in each.epoch(0)], list(range(index, 8)))

    def test_a_convert_that_raises_loses_nothing_and_leaves_no_mark(self) -> None:
        faults = [KeyboardInterrupt, StopIteration, ValueError]

        def convert(producer: Any) -> Any:
            array = numpy.from_dlpack(producer)
            if array[0] == 7 and faults:
                array[:] = -1
                raise faults.pop()
            return array

        loader = self.loader(self.worker(), convert=convert)
        epoch = loader.epoch(0)
        for expected in (ValueError, RuntimeError, KeyboardInterrupt):
            with self.assertRaises(expected):
                for _ in epoch:
                    pass
        self.assert_goes_on_from(loader, 7)

    def test_a_signal_that_comes_with_the_batch_loses_nothing(self) -> None:
        self.handle(signal.SIGINT, preempt)
        signals = [signal.SIGINT]

        def make(id: BatchId, writer: BatchWriter) -> None:
            if signals:
                self.eventually(lambda: loader.stats().stall_seconds > 0)
                signals.pop()
                _thread.interrupt_main()
            numbered(id, writer)

        loader = self.loader(self.worker(make), convert=numpy.from_dlpack)
        with self.assertRaises(Preempted):
            next(loader.epoch(0))
        self.assert_goes_on_from(loader, 0)

    def test_a_signal_between_the_return_and_the_assignment_loses_nothing(self) -> None:
        self.handle(signal.SIGINT, preempt)
        loader = self.loader(self.worker())
        epoch = loader.epoch(0)
        next(epoch)
        with self.assertRaises(Preempted):
            # zip runs no Python code, so the handler waits until next() has returned.
            next(zip(epoch, iter(_thread.interrupt_main, 0)))
        self.assert_goes_on_from(loader, 1)

    def test_a_batch_that_the_trainer_drops_is_consumed(self) -> None:
        loader = self.loader(self.worker())
        epoch = loader.epoch(0)
        next(epoch)
        with self.assertRaises(KeyError):
            next(epoch)["missing"]
        self.assert_goes_on_from(loader, 2)

    def test_a_batch_that_only_enumerate_still_holds_is_consumed(self) -> None:
        loader = self.loader(self.worker())
        epoch = loader.epoch(0)
        with self.assertRaises(Preempted):
            for _, batch in enumerate(epoch):
                del batch
                # It stands for a signal that comes just as the next batch is asked for.
                setattr(epoch, "_poll_seconds", preempt)
        self.assert_goes_on_from(loader, 1)

    def test_a_zip_of_two_loaders_that_is_interrupted_loses_and_repeats_nothing(self) -> None:
        def convert(producer: Any) -> Any:
            array = numpy.from_dlpack(producer)
            if array[0] == 2 and faults:
                raise faults.pop()
            return array

        for order in (1, -1):
            faults = [Preempted]
            loaders = [self.loader(self.worker(), convert=each) for each in (convert, numpy.from_dlpack)]
            with self.assertRaises(Preempted):
                for first, second in zip(*[loader.epoch(0) for loader in loaders[::order]]):
                    del first, second
            for loader in loaders:
                self.assert_goes_on_from(loader, 2)

    def test_a_handler_that_saves_does_not_count_the_batch_being_converted(self) -> None:
        saved = []

        def convert(producer: Any) -> Any:
            saved.append(loader.state())
            return numpy.from_dlpack(producer)

        loader = self.loader(self.worker(), convert=convert)
        next(loader.epoch(0))
        self.assertIn(" next=0 ", saved[0])
        self.assert_goes_on_from(loader, 1)

    def test_signals_at_any_moment_lose_and_repeat_nothing(self) -> None:
        self.handle(signal.SIGALRM, preempt)
        self.addCleanup(signal.setitimer, signal.ITIMER_REAL, 0)
        epoch = self.loader(self.worker(batches=500), convert=numpy.from_dlpack).epoch(0)
        delays = random.Random(1)
        seen: list[int] = []
        while len(seen) < 500:
            batch: Batch | None = None
            with contextlib.suppress(Preempted):
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-6, delays.choice((1e-4, 5e-3))))
                batch = next(epoch)
                signal.setitimer(signal.ITIMER_REAL, 0)
            if batch is not None:
                seen.append(batch.id.index)
                self.assertEqual(seen[-1], len(seen) - 1)
