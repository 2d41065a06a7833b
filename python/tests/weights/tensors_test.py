"""The kinds of value that a state_dict may hold, and the example."""
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from support import LIMIT_S, WeightsCase

torch.set_num_threads(1)


def assorted(seed, device="cpu"):
    torch.manual_seed(seed)

    def random(*shape):
        return torch.randn(shape, device=device)

    return {"odd": random(3) > 0, "scalar": random().double(), "empty": random(0, 4),
            "bf16": random(700, 1001).bfloat16(), "fp8": random(5).to(torch.float8_e4m3fn),
            "channels_last": random(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
            "transposed": random(600, 700).T, "one of a column": random(4, 4)[:1, 2],
            "conjugated": torch.view_as_complex(random(3, 2)).conj(),
            "parameter": torch.nn.Parameter(random(9))}


def tied(tensor):
    return {"embedding": tensor, "head": tensor.detach()}


class Tensors(WeightsCase):
    def setUp(self):
        super().setUp()
        self.source = self.publisher()
        self.receiver = self.subscriber(self.source.address)

    def move(self, published, state):
        version = self.source.publish(published)
        self.assertEqual(self.receiver.fetch(state, timeout=LIMIT_S), version)
        self.assertEqual({name: value.tolist() for name, value in state.items()},
                         {name: value.tolist() for name, value in published.items()})

    def test_every_kind_arrives_in_place(self):
        state = assorted(2)
        places = [(value.data_ptr(), value.stride()) for value in state.values()]
        self.move(assorted(1), dict(reversed(state.items())))
        self.assertEqual([(value.data_ptr(), value.stride()) for value in state.values()], places)

    def test_cuda_tensors(self):
        if not torch.cuda.is_available():
            self.skipTest("PyTorch has no GPU here")
        self.move(assorted(1, "cuda"), assorted(2, "cuda"))

    def test_tensors_that_were_made_in_inference_mode(self):
        with torch.inference_mode():
            published, state = assorted(1), assorted(2)
        self.move(published, state)

    def test_arrays_and_tensors_fill_each_other(self):
        arrays = {"a": np.arange(12.).reshape(3, 4).T, "b": np.array(5), "c": np.arange(4)[::-1]}
        tensors = {name: torch.tensor(array.copy()) + 1 for name, array in arrays.items()}
        self.move(tensors, arrays)
        self.move(arrays, {name: tensor * 0 for name, tensor in tensors.items()})

    def test_tied_tensors_are_sent_once(self):
        zeros = torch.zeros(1 << 16)
        for state in (tied(zeros), {"embedding": zeros.clone(), "head": zeros.clone()}):
            self.move(tied(torch.randn(1 << 16)), state)
        self.assertLess(self.source.stats().bytes_sent, 2.1 * zeros.nbytes)

    def test_tensors_that_share_memory_only_here_take_only_values_that_agree(self):
        self.move({"embedding": torch.ones(8), "head": torch.ones(8)}, tied(torch.zeros(8)))
        fused = torch.zeros(4, 4)
        self.move({"q": torch.randn(4, 2), "k": torch.randn(4, 2)}, {"q": fused[:, :2], "k": fused[:, 2:]})
        flat = torch.zeros(12)
        for state in (tied(torch.zeros(8)), {"embedding": flat[:8], "head": flat[4:]}):
            with self.assertRaisesRegex(ValueError, r"'embedding'\] shares memory with state_dict\['head'"):
                self.move({"embedding": torch.ones(8), "head": torch.randn(8)}, state)
            self.assertIsNone(self.receiver.version)

    def test_a_difference_is_named_before_any_byte_moves(self):
        published = {"a": torch.ones(4), "b": torch.ones(2, 3)}
        self.move(published, {"a": torch.zeros(4), "b": torch.zeros(2, 3)})
        for rest, text in [({}, "'b' is missing"),
                           ({"b": torch.zeros(2, 3), "c": torch.zeros(1)}, "'c' is not published"),
                           ({"b": torch.zeros(3, 2)}, "[3, 2] here, and is published as float32 [2, 3]"),
                           ({"b": torch.zeros(2, 3).int()}, "'b' is int32 [2, 3] here")]:
            state = {"a": torch.zeros(4), **rest}
            with self.subTest(text), self.assertRaisesRegex(ValueError, re.escape(text)):
                self.receiver.fetch(state, timeout=LIMIT_S)
            self.assertFalse(state["a"].any())
            self.assertEqual(self.receiver.version, 1)

    def test_a_value_that_cannot_be_filled_is_named(self):
        for value in (7, torch.zeros(2).to_sparse(), torch.zeros(2, device="meta"), torch.zeros(1).expand(3),
                      torch.nn.UninitializedParameter(), np.frombuffer(b"1234", np.uint8), np.array([None])):
            with self.subTest(type(value)), self.assertRaisesRegex((TypeError, ValueError), r"\['bad'\]"):
                self.receiver.fetch({"bad": value}, timeout=LIMIT_S)


class Example(WeightsCase):
    def test_four_receivers_get_every_byte_of_each_version(self):
        script = Path(__file__).resolve().parents[3] / "examples/weights/refresh.py"
        lines = subprocess.check_output([sys.executable, "-B", script, "--width=1024", "--steps=3"],
                                        text=True, timeout=3 * LIMIT_S).splitlines()
        self.assertEqual(lines[:-1], [f"version {n}: 4 receivers have every byte" for n in (1, 2, 3)])
        self.assertLess(float(re.match(r"the trainer sent (\S+) copies", lines[-1])[1]), 1.1)
