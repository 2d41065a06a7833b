"""What may and may not come from a host that is not trusted."""
import collections
import pickle
import struct
import sys
import types
import unittest
from unittest import mock

import numpy as np
import torch

import values
from headrace import _codec_reducers as reducers
from headrace._codec import dumps, loads
from headrace_feed import Error

ADVICE = "trust_workers=True.*add_safe_globals"
calls = []


def record_call(*arguments):
    calls.append(arguments)


class Checked(values.Point):
    def __new__(cls, x, y):
        record_call(x, y)
        return super().__new__(cls, x, y)


class Reduces:
    """Pickles as whatever call it is given."""

    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


def with_pickle(pickled):
    return struct.pack("<4sIQQ", b"HRPY", 1, 0, len(pickled)) + pickled


def named(module, name):
    return b"".join(b"\x8c" + bytes([len(word)]) + word.encode() for word in (module, name)) + b"\x93"


class UntrustedTest(values.Comparing):
    def test_harmless_values_pass(self):
        for name, value in values.harmless().items():
            with self.subTest(name):
                self.assert_same(values.quietly(lambda: loads(dumps(value), False)), value)

    def test_the_slower_unpickler_passes_them_too(self):
        value = types.SimpleNamespace(**values.harmless())
        self.assert_same(values.quietly(lambda: vars(loads(dumps(value), False))), vars(value))

    def test_other_values_are_refused_with_advice(self):
        for name, value in values.needing_trust().items():
            with self.subTest(name), self.assertRaisesRegex(pickle.UnpicklingError, ADVICE):
                loads(values.quietly(lambda: dumps(value)), False)

    def test_a_class_is_named_and_can_be_allowed(self):
        for kind, name in ((values.Sample, "dataclass"), (values.Tagged, "subclass")):
            value = values.needing_trust()[name]
            with self.assertRaisesRegex(pickle.UnpicklingError, f"values.{kind.__name__}"):
                loads(dumps(value), False)
            with torch.serialization.safe_globals([kind]):
                self.assert_same(loads(dumps(value), False), value)

    def test_the_programs_code_is_not_run(self):
        for value in (Reduces(record_call, (1,)), Checked(1, 2), collections.defaultdict(record_call)):
            data = dumps(value)
            calls.clear()
            with self.assertRaisesRegex(pickle.UnpicklingError, ADVICE):
                loads(data, False)
            self.assertEqual(calls, [])

    def test_helpers_that_reach_further_are_refused(self):
        for helper in (getattr, torch.storage._load_from_bytes, pickle.loads, np.ndarray, str, type):
            with self.subTest(helper), self.assertRaisesRegex(pickle.UnpicklingError, ADVICE):
                loads(dumps(helper), False)

    def test_no_module_is_imported(self):
        lazy = types.ModuleType("lazy")
        lazy.__getattr__ = record_call
        calls.clear()
        with mock.patch.dict(sys.modules, lazy=lazy):
            sys.modules.pop("colorsys", None)
            for module in ("colorsys", "lazy"):
                with self.assertRaisesRegex(pickle.UnpicklingError, f"{module}.Thing"):
                    loads(with_pickle(named(module, "Thing") + b"."), False)
            self.assertNotIn("colorsys", sys.modules)
        self.assertEqual(calls, [])

    def test_bytes_and_objects_do_not_become_each_other(self):
        scalar = np.float64().__reduce__()[0]
        for call in (Reduces(scalar, (np.dtype("O"), bytes(8))),
                     Reduces(scalar, (np.dtype("i8,O"), bytes(16))),
                     Reduces(reducers.rebuild_array, (np.zeros(8, "u1"), np.dtype("O"), (1,), "C")),
                     Reduces(reducers.rebuild_array, (np.array([None]), np.dtype("u8"), (1,), "C"))):
            with self.assertRaises(pickle.UnpicklingError):
                loads(dumps(call), False)

    def test_a_tensor_of_uninitialised_memory_cannot_be_made(self):
        with self.assertRaises(TypeError):
            loads(dumps(Reduces(torch.Tensor, (16,))), False)

    def test_state_is_set_only_on_allowed_instances(self):
        set_marker = b"N}\x8c\x06markerK\x01s\x86b."
        for module, name in (("values", "Point"), ("values", "Sample"), ("collections", "UserDict"),
                             (reducers.__name__, "rebuild_array")):
            with self.subTest(name), torch.serialization.safe_globals([values.Sample]):
                with self.assertRaisesRegex(pickle.UnpicklingError, "the state of"):
                    loads(with_pickle(named(module, name) + set_marker), False)
                self.assertFalse(hasattr(getattr(sys.modules[module], name), "marker"))
        for call in (Reduces(np.dtype, ("V8",), (3, "|", None, None, None, 8, 1, 63)),
                     Reduces(reducers.rebuild_object_array, ((1,), "C"),
                             (1, (1,), np.dtype("i8"), False, bytes(8)))):
            with self.assertRaisesRegex(pickle.UnpicklingError, "the state of numpy"):
                loads(dumps(call), False)

    def test_special_attributes_are_refused(self):
        for holder in (torch.ones(1), types.SimpleNamespace(), collections.OrderedDict()):
            holder.__array_interface__ = {}
            with self.assertRaisesRegex(pickle.UnpicklingError, "__array_interface__"):
                loads(dumps(holder), False)
        with self.assertRaises(TypeError):
            loads(dumps(Reduces(types.SimpleNamespace, ({"__array_interface__": {}},))), False)

    def test_sparse_indices_cannot_change_once_checked(self):
        indices = torch.tensor([[1]])
        arguments = (torch.sparse_coo, [indices, torch.ones(1)], (4,), False, False)
        sparse, sent = loads(dumps([Reduces(reducers.rebuild_sparse, arguments), indices]), False)
        sent[0, 0] = 9
        self.assertEqual(sparse._indices().item(), 1)

    def test_sparse_indices_are_checked(self):
        stray = torch.sparse_coo_tensor([[9]], [1.0], (4,), check_invariants=False)
        with self.assertRaisesRegex(RuntimeError, "inconsistent with indices"):
            loads(dumps(stray), False)


class OpcodeTest(unittest.TestCase):
    def test_faulty_pickles_are_refused_before_they_are_read(self):
        def frame(size):
            return b"\x95" + struct.pack("<Q", size)

        for words, pickled in (("opcode 99", b"cbuiltins\nlist\n."), ("opcode 130", b"\x82\x01."),
                               ("opcode 114", b"Nr\x00\x00\x00\x01."), ("cut short", b"\x8e" + b"\xff" * 8),
                               ("bad frame", frame(3) + b"C\x02ab."), ("bad frame", frame(99) + b"N."),
                               ("bad frame", frame(11) + frame(2) + b"N.")):
            with self.subTest(pickled), self.assertRaisesRegex(Error, words):
                loads(with_pickle(pickled), False)
