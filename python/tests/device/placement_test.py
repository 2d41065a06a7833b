"""`pin_memory` and `device` with no GPU. All that concerns CUDA here runs on mocks of torch."""

import collections
import contextlib
import dataclasses
import itertools
import types
import unittest
import warnings
import weakref
from unittest import mock

import torch

import headrace
from headrace import _device, _native

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    tensor: torch.Tensor
    name: str


class Custom:
    pinned = False
    device = None

    def pin_memory(self):
        self.pinned = True
        return self

    def to(self, device):
        self.device = device
        return self


def patched(test, target, name, value):
    patch = mock.patch.object(target, name, value)
    test.addCleanup(patch.stop)
    return patch.start()


class DeviceTest(unittest.TestCase):
    def test_every_tensor_moves_and_containers_keep_their_types(self):
        one = torch.ones(2)
        batch = {
            "nested": [(one, "text"), Pair(one, 3), collections.deque([one])],
            "ordered": collections.OrderedDict(a=one),
            "default": collections.defaultdict(list, a=one),
            "user": collections.UserDict(a=one),
            "frozen": types.MappingProxyType({"a": one}),
            "record": Record(one, "name"),
            "custom": Custom(),
            "others": (range(3), b"bytes", None, torch.Size([1]), Custom),
        }
        moved = _device.Placement(False, "meta", "").place(batch)
        for key in batch:
            self.assertIs(type(moved[key]), type(batch[key]))
        plain, pair, queue = moved["nested"]
        self.assertEqual([type(each) for each in moved["nested"]], [tuple, Pair, collections.deque])
        tensors = [plain[0], pair.first, queue[0], moved["record"].tensor]
        tensors += [moved[key]["a"] for key in ("ordered", "default", "user", "frozen")]
        self.assertEqual({tensor.device.type for tensor in tensors}, {"meta"})
        self.assertEqual(moved["custom"].device, torch.device("meta"))
        self.assertEqual(moved["others"], batch["others"])
        # Without workers, the containers may be the dataset's own.
        for original in batch["nested"][2][0], batch["user"]["a"], batch["record"].tensor:
            self.assertIs(original, one)

    def test_a_packed_sequence_keeps_its_sizes_on_the_host(self):
        packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])
        moved = _device.Placement(False, torch.device("meta"), "").place([packed])[0]
        self.assertEqual((moved.data.device.type, moved.batch_sizes.device.type), ("meta", "cpu"))

    def test_a_loader_delivers_to_its_device(self):
        for workers in 0, 1:
            loader = headrace.DataLoader(torch.arange(6), batch_size=2, num_workers=workers, device="meta",
                                         multiprocessing_context="fork" if workers else None)
            self.assertEqual([batch.device.type for batch in loader], ["meta"] * 3)

    def test_a_device_that_is_not_there_is_named(self):
        patched(self, torch.cuda, "is_available", lambda: False)
        with self.assertRaisesRegex(RuntimeError, "cuda:1.*no CUDA device"):
            _device.Placement(False, "cuda:1", "")
        with self.assertRaisesRegex(RuntimeError, "gpu"):
            _device.Placement(False, "gpu", "")


class MockedPinningTest(unittest.TestCase):
    def setUp(self):
        _device._can_pin_in_place.cache_clear()
        self.addCleanup(_device._can_pin_in_place.cache_clear)
        patched(self, torch.Tensor, "pin_memory", lambda tensor, device=None: tensor + 1)

    def have_accelerator(self, present, cuda):
        patched(self, torch.accelerator, "is_available", lambda: present)
        patched(self, torch.cuda, "is_available", lambda: cuda)

    def test_without_an_accelerator_it_warns_and_pins_nothing(self):
        self.have_accelerator(False, cuda=False)
        with self.assertWarnsRegex(UserWarning, "'pin_memory' argument is set as true but no accelerator"):
            placement = _device.Placement(True, None, "")
        self.assertFalse(placement.pins_in_place)
        self.assertFalse(placement.place([Custom()])[0].pinned)

    def test_tensors_and_custom_batches_are_pinned(self):
        self.have_accelerator(True, cuda=False)
        pinned = _device.Placement(True, None, "").place({"pair": Pair(torch.zeros(()), Custom())})["pair"]
        self.assertEqual((pinned.first.item(), pinned.second.pinned), (1, True))

    def test_it_pins_in_place_only_for_cuda_and_where_the_driver_can(self):
        for pin, cuda, able in itertools.product((False, True), repeat=3):
            _device._can_pin_in_place.cache_clear()
            self.have_accelerator(True, cuda)
            with mock.patch.object(_native, "can_pin_in_place", return_value=able):
                self.assertEqual(_device.Placement(pin, None, "").pins_in_place, pin and cuda and able)

    @unittest.skipIf(torch.cuda.is_available(), "another test may have made a CUDA context")
    def test_the_module_cannot_pin_in_place_without_a_context(self):
        self.assertFalse(_native.can_pin_in_place())

    def test_pin_memory_device_warns_when_the_installed_torch_does(self):
        self.have_accelerator(False, cuda=False)
        for pin in False, True:
            counts = []
            for kind in torch.utils.data.DataLoader, headrace.DataLoader:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    iter(kind([1], pin_memory=pin, pin_memory_device="cuda"))
                counts.append(len(caught))
            self.assertEqual(counts[0], counts[1])


class MockedUploadTest(unittest.TestCase):
    def setUp(self):
        self.calls = mock.Mock()
        self.side, self.current = self.calls.side, self.calls.current
        self.side.device = torch.device("cuda:0")
        self.copied = self.side.record_event.return_value
        self.copied.query.return_value = False

        @contextlib.contextmanager
        def on_stream(stream):
            self.calls.enter(stream)
            yield
            self.calls.leave()

        patched(self, torch.cuda, "is_available", lambda: True)
        patched(self, torch.cuda, "Stream", lambda device: self.side)
        patched(self, torch.cuda, "current_stream", lambda device: self.current)
        patched(self, torch.cuda, "stream", on_stream)
        patched(self, torch.Tensor, "to", lambda tensor, *args, **options: self.calls.to(*args, **options))
        self.placement = _device.Placement(False, "cuda", "")

    def test_the_copy_runs_on_a_side_stream_that_the_current_one_waits_for(self):
        self.placement.place([torch.ones(2)])
        call = mock.call
        self.assertEqual(self.calls.mock_calls, [
            call.enter(self.side), call.to(torch.device("cuda:0"), non_blocking=True), call.leave(),
            call.to().record_stream(self.current), call.side.record_event(),
            call.current.wait_event(self.copied)])

    def test_the_host_tensor_lives_until_its_copy_has_ended(self):
        for end in "next batch", "close":
            self.copied.query.return_value = False
            source = torch.ones(2)
            alive = weakref.ref(source)
            self.placement.place([source])
            del source
            self.placement.place([])
            self.assertIsNotNone(alive())
            if end == "close":
                self.placement.close()
                self.side.synchronize.assert_called_once()
            else:
                self.copied.query.return_value = True
                self.placement.place([])
            self.assertIsNone(alive())
