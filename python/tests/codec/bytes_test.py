"""`dumps` and `loads`, which share all but the placing of large tensors with batches."""
import pickle
import random
import struct
import unittest

import numpy as np
import torch

import values
from headrace._codec import dumps, loads
from headrace_feed import Error

PREAMBLE = struct.Struct("<4sIQQ")


def round_trip(value):
    return loads(dumps(value), True)


class RoundTripTest(values.Comparing):
    def test_every_kind_of_value(self):
        for name, value in {**values.harmless(), **values.needing_trust()}.items():
            with self.subTest(name):
                self.assert_same(values.quietly(lambda: round_trip(value)), value)

    def test_a_jagged_tensor(self):
        rows = [torch.ones(2, 3), torch.zeros(1, 3)]
        got = round_trip(torch.nested.nested_tensor(rows, layout=torch.jagged))
        self.assertIs(got.layout, torch.jagged)
        self.assert_same(list(got.unbind()), rows)

    def test_an_object_that_comes_twice_stays_one(self):
        for value in (torch.ones(2), torch.ones(2, requires_grad=True), np.ones(2), np.array(["a"])):
            first, (second,) = round_trip([value, (value,)])
            self.assertIs(first, second)

    def test_short_lived_tensors_are_not_mistaken_for_each_other(self):
        sparse = [torch.full((2,), number + 1.0).to_sparse() for number in range(50)]
        self.assert_same(round_trip(sparse), sparse)

    def test_an_array_may_hold_itself(self):
        array = np.empty(1, object)
        array[0] = [array]
        got = round_trip(array)
        self.assertIs(got[0][0], got)

    def test_a_view_sends_only_its_own_elements(self):
        huge = torch.arange(1 << 18, dtype=torch.float32).reshape(512, 512)
        quantized = torch.quantize_per_tensor(huge, 1024.0, 0, torch.quint8)
        views = [huge[7], huge[:, 7], huge[::64, ::64].T, huge[:, 7].expand(1000, 512), huge.numpy()[:, 7],
                 huge[:, 7].as_subclass(values.Tagged), huge[7].requires_grad_(), quantized[7],
                 huge.to(torch.float8_e5m2)[:, 7]]
        for number, view in enumerate(views):
            with self.subTest(number):
                data = values.quietly(lambda: dumps(view))
                self.assertLess(len(data), 3000)
                got = values.quietly(lambda: loads(data, True))
                self.assertEqual(*(values.quietly(lambda: repr(each[..., -4:])) for each in (got, view)))

    def test_random_views_keep_their_elements(self):
        choice = random.Random(0)
        for _ in range(500):
            dtype = choice.choice([torch.uint8, torch.int16, torch.int32, torch.cdouble])
            storage = torch.arange(2000).to(dtype)
            rank = choice.randrange(5)
            view = storage.as_strided([choice.randrange(5) for _ in range(rank)],
                                      [choice.choice([0, 1, 2, 3, 4, 12, 50]) for _ in range(rank)], 3)
            for value in (view, view.numpy()):
                got = round_trip(value)
                self.assertEqual((got.shape, got.tolist()), (value.shape, value.tolist()))

    def test_a_view_with_gaps_keeps_the_order_of_its_dimensions(self):
        crop = torch.rand(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)[:, :, 2:6, 2:6]
        self.assert_same(round_trip(crop), crop.clone())

    def test_a_result_of_autograd_arrives_as_a_leaf(self):
        got = round_trip(torch.ones(2, requires_grad=True) * 2)
        self.assertTrue(got.is_leaf and got.requires_grad)

    def test_a_tensor_whose_storage_was_freed_is_refused(self):
        tensor = torch.ones(4)
        tensor.untyped_storage().resize_(0)
        with self.assertRaisesRegex(pickle.PicklingError, "has no memory"):
            dumps(tensor)


def encoded(kind=0, dtype=1, place=0, axes=((4, 1),), data=b"abcd", version=1, parts=1):
    """Spells out version 1 of the format, for a value that is one part."""
    pickled = b"\x80\x05K\x00Q."
    record = bytes([kind, dtype, place, len(axes)]) + b"".join(struct.pack("<qq", *axis) for axis in axes)
    return PREAMBLE.pack(b"HRPY", version, parts, len(pickled)) + pickled + record + data


class FormatTest(unittest.TestCase):
    def test_version_1_is_as_written_here(self):
        self.assertEqual(loads(encoded(), False).tolist(), list(b"abcd"))
        self.assertEqual(dumps(np.frombuffer(b"abcd", np.uint8))[-24:], encoded(kind=1)[-24:])

    def test_another_version_is_refused_by_number(self):
        with self.assertRaisesRegex(Error, "version 2 .* version 1"):
            loads(encoded(version=2), True)

    def test_each_fault_is_named(self):
        faults = [
            ("not written by headrace", b"JUNK" + encoded()[4:]),
            ("cut short", encoded(parts=1 << 60)),
            ("cut short", encoded(axes=[(4, 2)])),
            ("cut short", PREAMBLE.pack(b"HRPY", 1, 0, (1 << 64) - 1)),
            ("follow its end", encoded(data=b"abcde")),
            ("unknown type", encoded(kind=2)),
            ("unknown type", encoded(dtype=17)),
            ("unknown type", encoded(kind=1, dtype=10)),
            ("unknown place", encoded(place=2)),
            ("is missing", encoded(place=1)),
            ("too many dimensions", encoded(axes=[(1, 1)] * 33)),
            ("negative", encoded(axes=[(4, -1)])),
            ("negative", encoded(axes=[(-4, 1)])),
            ("too large", encoded(axes=[(5, 1 << 62), (4, 1)])),
            ("too large", encoded(axes=[(1 << 32, 0), (1 << 32, 0), (4, 1)])),
            ("not dense", encoded(kind=1, axes=[(2, 3)])),
        ]
        for words, data in faults:
            with self.subTest(words), self.assertRaisesRegex(Error, words):
                loads(data, True)

    def test_every_truncation_is_refused(self):
        data = dumps({"a": torch.ones(2, 2), "b": np.ones(3)})
        for size in range(len(data)):
            with self.assertRaisesRegex(Error, "cut short"):
                loads(data[:size], False)
