"""What a worker writes is what the trainer reads, in place."""
import gc
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy
import torch
from support import FeedCase

from headrace_feed import BatchError, BatchId, BatchWriter, Error, NoRoomError

DTYPES = ("bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 "
          "float8_e4m3fn float8_e5m2 complex64 complex128").split()


class Tensors(FeedCase):
    def assert_same(self, got: torch.Tensor, expected: torch.Tensor) -> None:
        self.assertEqual((got.dtype, got.shape, got.tolist()),
                         (expected.dtype, expected.shape, expected.tolist()))

    def test_every_dtype_arrives_in_place(self) -> None:
        sent = {name: torch.arange(6).reshape(2, 3).to(getattr(torch, name)) for name in DTYPES}

        def make(_: BatchId, writer: BatchWriter) -> None:
            for name, tensor in sent.items():
                writer.add(f"{name} torch", tensor)
                writer.empty(f"{name} filled", tensor.shape, tensor.dtype).copy_(tensor)
                if name != "bfloat16" and not name.startswith("float8"):
                    writer.add(f"{name} numpy", tensor.numpy())

        for memory in ("host", "pinned"):
            batch = self.one_batch(make, memory=memory)
            self.assertEqual(len(batch), 3 * len(DTYPES) - 3)
            for name, tensor in batch.items():
                with self.subTest(memory=memory, name=name):
                    self.assert_same(tensor, sent[name.split()[0]])
                    self.assertGreaterEqual(tensor.data_ptr(), batch.address)
                    self.assertLessEqual(tensor.data_ptr() + tensor.nbytes, batch.address + batch.nbytes)

    def test_no_layout_is_scrambled(self) -> None:
        grid = torch.arange(12.0).reshape(3, 4)
        tensors = [grid.T, grid[:, ::2], grid[1:], grid[:1, 1], grid[2, 3], grid[:0], grid[0].expand(2, 4),
                   (grid * 1j).conj(), (grid * 1j).conj().imag, grid.clone().requires_grad_()]
        array = grid.numpy()
        arrays = [array.T, array[::-1, ::2], array[:1, 1], array[2, 3], array[:0], array.astype(">f4")]
        sent = tensors + arrays

        def make(_: BatchId, writer: BatchWriter) -> None:
            for number, value in enumerate(sent):
                writer.add(str(number), value)
            writer.empty("no tensor", (0, 3), torch.int8)
            writer.empty("no array", (0, 3), "int8")

        batch = self.one_batch(make)
        for number, value in enumerate(sent):
            got = batch[str(number)]
            self.assertEqual((got.shape, got.tolist()), (value.shape, value.tolist()), number)
        self.assertEqual((batch["no tensor"].shape, batch["no array"].shape), ((0, 3), (0, 3)))

    def test_what_cannot_be_sent_is_refused(self) -> None:
        cases: list[tuple[Any, str]] = [
            (lambda writer: writer.add("x", numpy.array(["text"])), "elements of type str"),
            (lambda writer: writer.add("x", [None]), "Python objects"),
            (lambda writer: writer.add("x", torch.eye(2).to_sparse()), "must be dense"),
            (lambda writer: writer.add("x", torch.empty(2, device="meta")), "on the CPU"),
            (lambda writer: [writer.add("x", 1), writer.empty("x", 1, "int8")], "one of that name"),
            (lambda writer: writer.empty("x", (-1, -1), "int8"), "negative"),
            (lambda writer: writer.empty("x", 1 << 50, "int8"), "pool_bytes"),
            (lambda writer: writer.add_jagged("x", [1, 2], [0, 3]), "must rise"),
            (lambda writer: writer.add_jagged("x", [1, 2], [0.0, 2.0]), "int32 or int64"),
        ]
        worker = self.worker(lambda id, writer: cases[id.epoch][0](writer), 1)
        loader = self.loader(worker)
        for number, (_, cause) in enumerate(cases):
            with self.subTest(cause), self.assertRaisesRegex(BatchError, f"^[^\n]*{cause}"):
                next(loader.epoch(number))

    def test_a_view_keeps_its_memory_beyond_the_loader_and_the_worker(self) -> None:
        worker = self.worker(batches=100)
        loader = self.loader(worker)
        epoch = loader.epoch(0)
        kept = next(epoch)["index"][10:20]
        kept += 1000
        addresses = [batch.address for batch in epoch]
        self.assertLess(len(set(addresses)), 50, "memory should be reused")
        loader.close()
        worker.stop()
        gc.collect()
        self.assertEqual(kept.tolist(), [1000] * 10)

    def test_holding_the_whole_pool_is_an_error_until_tensors_go(self) -> None:
        epoch = self.loader(self.worker(), pool_bytes=100_000, hold_timeout=0.05).epoch(0)
        held = []
        with self.assertRaises(NoRoomError):
            for batch in epoch:
                held.append(batch["index"])
        count = len(held)
        held.clear()
        self.assertEqual(next(epoch).id.index, count)

    def test_capsules_follow_the_protocol(self) -> None:
        def make(id: BatchId, writer: BatchWriter) -> None:
            if id.epoch != 0:
                raise ValueError("a prefetched batch would take memory too")
            writer.add("index", [0] * 4096)

        loader = self.loader(self.worker(make, 1), convert=lambda producer: producer)
        producer = next(loader.epoch(0))["index"]
        self.assertEqual(producer.__dlpack_device__(), (1, 0))
        for refused in ({"stream": 1}, {"copy": True}, {"dl_device": (2, 0)}):
            with self.assertRaises(BufferError):
                producer.__dlpack__(**refused)
        used, unused = producer.__dlpack__(), producer.__dlpack__(max_version=(0, 8))
        self.assertIn('"dltensor"', repr(unused))
        tensor = torch.from_dlpack(used)
        self.assertIn('"used_dltensor"', repr(used))
        self.assertEqual(numpy.from_dlpack(producer).ctypes.data, tensor.data_ptr())
        del producer, used, tensor
        self.assertGreater(loader.stats().memory_used, 0)
        del unused
        self.eventually(lambda: loader.stats().memory_used == 0)

    def test_a_view_or_a_writer_that_outlives_its_callback_is_harmless(self) -> None:
        views: list[Any] = []
        writers: list[BatchWriter] = []

        def make(id: BatchId, writer: BatchWriter) -> None:
            for view in views:
                view[:] = -1
            views.append(writer.empty("index", 1 << 14, torch.int64 if id.index % 2 else "int64"))
            views[-1][:] = id.index
            writers.append(writer)
            with ThreadPoolExecutor(1) as other, self.assertRaisesRegex(Error, "on that thread"):
                other.submit(writer.add, "x", 1).result()

        worker = self.worker(make)
        got = [batch["index"].unique().tolist() for batch in self.loader(worker).epoch(0)]
        self.assertEqual(got, [[index] for index in range(8)])
        self.doCleanups()
        del worker
        gc.collect()
        self.assertEqual([int(view.max()) for view in views[:-1]], [-1] * (len(views) - 1))
        with self.assertRaisesRegex(Error, "inside its callback"):
            writers[0].add("late", 1)

    def test_jagged_rows_are_deduplicated_and_expand_again(self) -> None:
        rows: list[list[int]] = [[1, 2, 3], [], [4], [1, 2, 3], [4], [], [5, 6]]
        values = torch.tensor(sum(rows, []), dtype=torch.bfloat16)
        offsets = numpy.cumsum([0] + [len(row) for row in rows])

        def make(_: BatchId, writer: BatchWriter) -> None:
            writer.add_jagged("all", values, offsets)
            writer.add_jagged("once", values, offsets.astype("int32"), deduplicate=True)

        batch = self.one_batch(make)
        self.assertEqual(batch["once.values"].tolist(), [1, 2, 3, 4, 5, 6])
        self.assertEqual(batch["once.inverse"].tolist(), [0, 1, 2, 0, 2, 1, 3])
        for name in ("all", "once"):
            whole = batch.jagged(name).expand()
            self.assert_same(whole.values, values)
            self.assertEqual(whole.offsets.tolist(), offsets.tolist())
