"""No wrong argument gives pybind11's list of signatures."""
import datetime
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
from support import FeedCase, numbered

from headrace_feed import BatchId, BatchWriter, Error, Loader, Permutation, Worker, rank_from_environment

ODD: list[Any] = [None, -1, 1 << 64, 1.5, float("nan"), "text", "\ud800", b"\xff", [None], [0, 1 << 63],
                  numpy.zeros(2), Path("/no/such"), datetime.timedelta(1), object()]


class Arguments(FeedCase):
    def try_each(self, call: Callable[..., Any], **right: Any) -> None:
        for name in inspect.signature(call).parameters:
            for value in ODD:
                try:
                    call(**right | {name: value})
                except (TypeError, ValueError, Error) as error:
                    self.assertNotRegex(str(error), "incompatible|_native", f"{name}={value!r}")

    def test_constructors(self) -> None:
        self.try_each(Loader, workers=[], convert=numpy.from_dlpack)
        self.try_each(Worker, batches=1)
        self.try_each(Permutation, size=1, seed=1)

    def test_a_loader_and_a_worker(self) -> None:
        loader = self.loader()
        for name in ("epoch", "restart_epoch", "restore", "restore_all", "add_worker", "remove_worker"):
            self.try_each(getattr(loader, name))
        worker = self.worker()
        self.try_each(worker.run)
        self.try_each(worker.start, make=numbered)

    def test_a_writer(self) -> None:
        def make(id: BatchId, writer: BatchWriter) -> None:
            self.try_each(writer.add, name="", array=1)
            self.try_each(writer.empty, name="", shape=1, dtype="int8")
            self.try_each(writer.add_jagged, name="", values=[1], offsets=[0, 1])
            raise ValueError("all were tried")

        with self.assertRaisesRegex(Error, "all were tried"):
            self.one_batch(make)

    def test_the_error_names_the_argument_and_the_value(self) -> None:
        cases: dict[str, dict[str, Any]] = {
            "rank must be an integer, not the str '0'": {"rank": "0"},
            "seed must be from 0 to 2": {"seed": -1},
            "pool_bytes must be an integer, not the float": {"pool_bytes": 1e9},
            "pad must be True or False": {"pad": "false"},
            "batch_timeout must be a number of seconds": {"batch_timeout": "5"},
            "each of workers must be a string": {"workers": [("127.0.0.1", 1)]},
        }
        for words, options in cases.items():
            with self.assertRaisesRegex((TypeError, ValueError), words):
                Loader(options.pop("workers", []), **options)
        call: Callable[..., object] = rank_from_environment
        with self.assertRaisesRegex(TypeError, "takes 0 positional"):
            call(1)
        producer: Any = self.one_batch(numbered, convert=lambda given: given)["index"]
        with self.assertRaisesRegex(TypeError, "takes only the keywords"):
            producer.__dlpack__(max_version=1)

    def test_what_the_library_refuses_is_both_a_value_error_and_an_error(self) -> None:
        cases: dict[str, Callable[[], object]] = {
            "^rank must be below world_size": lambda: Loader([], rank=2, world_size=2),
            "^prefetch must be at most": lambda: Loader([], prefetch=5000),
            "^pad and uneven cannot": lambda: Loader([], pad=True, uneven=True),
            "^batches must be at least 1": lambda: Worker(batches=0),
            "no port": lambda: Loader(["no port"]),
            "or pad or uneven": lambda: len(self.loader(self.worker(batches=1), world_size=2)),
        }
        for words, call in cases.items():
            with self.subTest(words):
                with self.assertRaisesRegex(ValueError, words) as caught:
                    call()
                self.assertIsInstance(caught.exception, Error)

    def test_a_batch_timeout_may_be_none(self) -> None:
        self.assertEqual(self.one_batch(numbered, batch_timeout=None).id.index, 0)

    def test_numpy_scalars_and_bytes_are_taken(self) -> None:
        worker = self.worker(dataset=b"name")
        loader = self.loader(worker, seed=numpy.int64(3), pad=numpy.bool_(1), hold_timeout=numpy.float32(1))
        self.assertEqual(next(loader.epoch(numpy.uint8(2))).id, BatchId(3, 2, 0))
