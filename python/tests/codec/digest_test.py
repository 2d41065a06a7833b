import collections
import subprocess
import sys
import unittest

import numpy as np
import torch

import values
from headrace._codec import digest, dumps, loads, stacking_collate


def digests():
    every = {**values.harmless(), **values.needing_trust(), "nan": float("nan"), "object": object(),
             "by set order": {word: 1 for word in {"alpha", "beta", "gamma", "delta", "epsilon"}}}
    return {name: digest(every[name]) for name in sorted(every)}


class DigestTest(unittest.TestCase):
    def test_another_process_agrees(self):
        other = subprocess.run([sys.executable, "-c", "import digest_test; print(digest_test.digests())"],
                               env=values.child_environment(), stdout=subprocess.PIPE, text=True, check=True)
        self.assertEqual(other.stdout.strip(), repr(digests()))

    def test_a_round_trip_changes_nothing(self):
        for name, value in {**values.harmless(), **values.needing_trust()}.items():
            with self.subTest(name):
                self.assertEqual(digest(values.quietly(lambda: loads(dumps(value), True))), digest(value))

    def test_neither_strides_nor_stacking_matter(self):
        for shape in ((), (3,), (5, 7), (33, 65)):
            rows = [torch.rand(shape[::-1]).permute(list(range(len(shape)))[::-1]) for _ in range(9)]
            self.assertEqual(digest(stacking_collate(rows)), digest(torch.stack(rows).contiguous()))
        self.assertEqual(digest(stacking_collate([1, 2])), digest(torch.tensor([1, 2])))

    def test_neither_sharing_nor_padding_matters(self):
        word = "word" * 2
        self.assertEqual(digest([word, word]), digest([word, "".join(["word"] * 2)]))
        for dtype in (np.dtype("u1,i4", align=True), np.dtype(np.longdouble)):
            clean, dirty = (np.frombuffer(bytearray([byte]) * 32, dtype) for byte in (0, 1))
            clean[:] = dirty[:] = 1
            self.assertEqual(digest(clean), digest(dirty))

    def test_different_values_differ(self):
        last_differs = torch.zeros(100_000)
        last_differs[-1] = 1
        leaves = [0, 1, 0.5, "a", "b", "", b"c", "x" * 9999, "x" * 9998 + "y", [1, 2], [2, 1], [[1], 2],
                  {1: 2}, {2: 1}, {1}, {2}, torch.zeros(100_000), last_differs, torch.zeros(2, 3),
                  torch.zeros(3, 2), torch.zeros(2, 3, dtype=torch.int32), np.arange(3), np.arange(1, 4),
                  np.int64(5), np.int64(6), np.array(["p"]), np.array(["q"]),
                  torch.ones(2, requires_grad=True), torch.zeros(2, requires_grad=True),
                  torch.ones(3).as_subclass(values.Tagged)]
        for wrap in (lambda leaf: leaf, values.Sample, lambda leaf: values.Point(leaf, 0),
                     lambda leaf: collections.UserDict(a=leaf), lambda leaf: collections.OrderedDict(a=leaf)):
            self.assertEqual(len({digest(wrap(leaf)) for leaf in leaves}), len(leaves))

    def test_a_value_may_contain_itself(self):
        first, second = [1], [2]
        for value in (first, second):
            value += [value, value]
        self.assertNotEqual(digest(first), digest(second))
