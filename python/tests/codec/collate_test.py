"""Compares the quick collation with torch's own, as each runs in a worker."""
import collections
import os
import random
import tempfile
import types
import warnings
from unittest import mock

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert
from torch.utils.data._utils import collate, worker

import values
from headrace import _native
from headrace._codec import avoid_shared_memory, converting_collate, dumps, loads, stacking_collate


class Doubling(values.Point):
    """Its constructor needs real tensors."""

    def __new__(cls, x, y):
        return super().__new__(cls, x, x * 2)


class Encoding(collections.UserDict):
    def __setitem__(self, key, value):
        self.last_shape = getattr(value, "shape", None)
        super().__setitem__(key, value)


def leaves():
    """Each makes the sample of a number."""
    grid = torch.arange(120.0).reshape(2, 3, 4, 5)
    return [
        lambda n: n, lambda n: n / 2, lambda n: n % 2 == 0, lambda n: f"s{n}", lambda n: b"b" * n,
        lambda n: (1 << 63) - 2 + n, lambda n: None, lambda n: 1j * n,
        lambda n: np.int32(n), lambda n: np.float64(n), lambda n: np.bool_(n), lambda n: np.str_(n),
        lambda n: torch.tensor(n), lambda n: torch.full((3,), n), lambda n: torch.full((3,), n + 0.5),
        lambda n: torch.ones(n), lambda n: torch.empty(0, 2),
        lambda n: torch.full((2, 1), n, dtype=torch.bfloat16),
        lambda n: (grid + n)[0].permute(2, 0, 1), lambda n: (grid + n)[:, :, 1:3, ::2],
        lambda n: (grid + n).contiguous(memory_format=torch.channels_last),
        lambda n: torch.tensor(n).expand(2, 3),
        lambda n: torch.tensor([1j * n]).conj(), lambda n: torch.ones(2, requires_grad=True),
        lambda n: torch.full((2,), n).to(torch.float8_e4m3fn), lambda n: torch.eye(2).to_sparse(),
        lambda n: torch.full((3,), n).as_subclass(values.Tagged),
        lambda n: values.with_attribute(torch.ones(3)),
        lambda n: np.full(3, n), lambda n: np.full((2, 3), n, np.float16).T, lambda n: np.array(n, np.uint16),
        lambda n: np.arange(n, n + 3)[::-1], lambda n: np.full(3, n, ">i4"), lambda n: np.array(["a"]),
        lambda n: np.array([None]), lambda n: np.full(2, n, np.longdouble), lambda n: np.full(2, n, "q"),
        lambda n: range(n, n + 2), lambda n: [0] * n, lambda n: {f"k{n}": 1}, lambda n: {}, lambda n: (),
    ]


def random_maker(choice, leaves, depth):
    if depth == 0 or choice.random() < 0.3:
        return choice.choice(leaves)
    first, second = (random_maker(choice, leaves, depth - 1) for _ in range(2))
    join = choice.choice([
        lambda n, a, b: {"a": a, 2: b}, lambda n, a, b: {"a": a, "b": b} if n else {"b": b, "a": a},
        lambda n, a, b: [a, b], lambda n, a, b: (a, b), lambda n, a, b: [a, b] if n else (a, b),
        lambda n, a, b: values.Point(a, b), lambda n, a, b: values.Typed(a, b), lambda n, a, b: a if n else b,
        lambda n, a, b: collections.OrderedDict(a=a, b=b), lambda n, a, b: Encoding(a=a, b=b),
        lambda n, a, b: collections.UserList([a, b])])
    return lambda n: join(n, first(n), second(n))


class CollateTest(values.Comparing):
    def setUp(self):
        self.enter(mock.patch.object(worker, "_worker_info", types.SimpleNamespace()))
        self.enter(warnings.catch_warnings())
        warnings.simplefilter("ignore")

    def enter(self, context):
        result = context.__enter__()
        self.addCleanup(context.__exit__, None, None, None)
        return result

    def assert_alike(self, quick, stock, given):
        try:
            expected = stock(given)
        except Exception as error:
            with self.assertRaises(type(error)) as caught:
                quick(given)
            self.assertEqual(str(caught.exception), str(error))
        else:
            self.assert_same(loads(dumps(quick(given)), True), loads(dumps(expected), True))

    def assert_collates(self, samples):
        self.assert_alike(stacking_collate, default_collate, samples)

    def test_each_pair_of_leaves(self):
        makers = list(enumerate(leaves()))
        for first_number, first in makers:
            for second_number, second in makers:
                with self.subTest(first=first_number, second=second_number):
                    self.assert_collates([first(1), second(2)])

    def test_random_structures(self):
        choice, makers = random.Random(0), leaves()
        for number in range(1000):
            make = random_maker(choice, makers, 3)
            samples = [make(n) for n in range(choice.randrange(1, 4))]
            with self.subTest(number):
                self.assert_collates(samples)
                self.assert_alike(converting_collate, default_convert, samples[-1])

    def test_odd_batches(self):
        for samples in ([], (), ("a", "b"), torch.ones(2, 3), np.ones((2, 3)), {"a": 1}, None,
                        [Doubling(torch.ones(2), None)] * 2):
            with self.subTest(samples):
                self.assert_collates(samples)

    def test_the_usual_samples_are_left_to_be_stacked_later(self):
        folder = self.enter(tempfile.TemporaryDirectory())
        mapped = np.memmap(os.path.join(folder, "rows"), np.int16, "w+", shape=(2, 3))
        sample = {"pair": (torch.ones(2, 3).T, 1), "point": values.Point(np.ones(2), 0.5), "row": mapped[1]}
        batch = stacking_collate([sample, sample])
        for field in (*batch["pair"], *batch["point"], batch["row"]):
            self.assertIs(type(field), _native.Stack)
        self.assert_collates([sample, sample])

    def test_custom_functions_are_used(self):
        def count(batch, *, collate_fn_map):
            return f"{len(batch)} in a {type(batch).__name__}"

        sample = {"a": (torch.ones(2), np.ones(2), 1, True, None), "b": [0.5, "s"], "c": values.Point(1, 2)}
        for kind in (torch.Tensor, np.ndarray, int, bool, str, type(None), tuple, list, dict, object,
                     (values.Point, type(None)), collections.abc.Mapping):
            custom = {type(None): count, kind: count}
            with self.subTest(kind), mock.patch.dict(collate.default_collate_fn_map, custom):
                self.assert_collates([sample, sample])

    def test_a_sample_that_contains_itself_raises(self):
        sample = []
        sample.append(sample)
        self.assertRaises(RecursionError, stacking_collate, [sample])
        self.assertRaises(RecursionError, converting_collate, sample)

    def test_converting_leaves_the_sample_alone(self):
        sample = {"array": np.ones(2), "list": [np.ones(2)]}
        converting_collate(sample)
        self.assert_same(sample, {"array": np.ones(2), "list": [np.ones(2)]})

    def test_avoiding_shared_memory_changes_nothing_else(self):
        samples = [torch.ones(2), torch.ones(2, dtype=torch.float64)]
        expected = default_collate(samples)
        self.assertTrue(expected.is_shared())
        self.enter(mock.patch.object(torch.UntypedStorage, "_new_shared"))
        avoid_shared_memory()
        got = default_collate(samples)
        self.assertFalse(got.is_shared())
        self.assert_same(got, expected)
        self.assertTrue(got.share_memory_().is_shared())
