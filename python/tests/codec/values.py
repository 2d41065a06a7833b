"""Values of every kind that a batch may hold, and a strict comparison of them."""
import collections
import dataclasses
import datetime
import decimal
import os
import pathlib
import types
import typing
import unittest
import warnings
from operator import attrgetter

import numpy as np
import torch

Point = collections.namedtuple("Point", "x y")


class Typed(typing.NamedTuple):
    image: object
    label: object


@dataclasses.dataclass
class Sample:
    image: object
    note: object = None


class Tagged(torch.Tensor):
    pass


def quietly(make):
    """Torch warns that several kinds of tensor are prototypes."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return make()


def child_environment():
    """Lets a new interpreter import these tests. Its hashes of strings differ from this one's."""
    here = os.path.dirname(os.path.abspath(__file__))
    path = os.pathsep.join(filter(None, [here, os.getenv("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, "PYTHONHASHSEED": "random"}


def with_attribute(tensor):
    tensor.origin = {"file": "a.jpg", "box": torch.arange(4)}
    return tensor


def tensors():
    """Each of these keeps its strides. A peer need not be trusted to send them."""
    cube = torch.arange(2 * 3 * 4 * 5, dtype=torch.float32).reshape(2, 3, 4, 5)
    large = torch.arange(4 * 3 * 64 * 64, dtype=torch.float32).reshape(4, 3, 64, 64)
    raw = torch.arange(48, dtype=torch.uint8)
    every_type = {kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}
    return quietly(lambda: {
        **{str(kind): raw.view(kind) for kind in every_type if "q" not in str(kind) and kind != torch.bool},
        "bool": raw % 3 == 0,
        "no dimensions": torch.tensor(2.5),
        "no dimensions, float8": torch.tensor(2.5).to(torch.float8_e5m2),
        "empty": torch.empty(3, 0, 2),
        "dimensions of one": torch.ones(2, 1, 3, 1),
        "permuted": cube.permute(2, 0, 3, 1),
        "channels last": cube.contiguous(memory_format=torch.channels_last),
        "offset": cube[1],
        "expanded": torch.arange(3).expand(4, 3),
        "overlapping": torch.arange(10).unfold(0, 4, 2),
        "large": large,
        "large, channels last": large.contiguous(memory_format=torch.channels_last),
        "large, float8": large.to(torch.float8_e4m3fn).repeat(2, 1, 1, 1),
        "conjugate": torch.tensor([1 + 2j, 3 - 4j]).conj(),
        "negative": torch.tensor([1.0, 2.0])._neg_view(),
        "zero": torch._efficientzerotensor(3),
        "requires grad": torch.ones(3, requires_grad=True),
        "parameter": torch.nn.Parameter(torch.ones(3)),
        "frozen parameter": torch.nn.Parameter(torch.ones(3), requires_grad=False),
        "attribute": with_attribute(torch.ones(3)),
        "parameter with an attribute": with_attribute(torch.nn.Parameter(torch.ones(3))),
        "named": torch.ones(2, 3, names=("rows", None)),
        "coo": torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], (4,)),
        "coalesced coo": torch.eye(3).to_sparse().requires_grad_(),
        "csr": torch.eye(4).to_sparse_csr(),
        "csc": torch.eye(4).to_sparse_csc(),
        "bsr": torch.eye(4).to_sparse_bsr((2, 2)),
        "bsc": torch.eye(4).to_sparse_bsc((2, 2)),
    })


def arrays():
    grid = np.arange(24).reshape(2, 3, 4)
    record = np.dtype([("id", "u1"), (("Title", "box"), "f4", (2,)), ("inner", [("name", "U3")])], align=True)
    objects = np.empty((2, 2), object, "F")
    objects[0, 0], objects[0, 1], objects[1, 0] = "text", [1, 2], np.arange(3)
    return {
        **{f"array of {code}": grid.astype(code)
           for code in (*"?bBhHiIlLqQefdgFDG", ">i4", "S3", "U3", "m8[s]")},
        "dates": np.array(["2020-02-29", "NaT"], "M8[D]"),
        "array of no dimensions": np.array(7),
        "string array of no dimensions": np.array("seven"),
        "empty array": np.empty((0, 3)),
        "empty string array": np.empty((0, 3), "U2"),
        "column-major": np.asfortranarray(grid),
        "column-major strings": np.asfortranarray(grid.astype("U2")),
        "reversed": grid[::-1, :, ::-2],
        "broadcast": np.broadcast_to(np.arange(3), (2, 3)),
        "read-only": np.frombuffer(b"abcd", np.uint8),
        "field of records": np.array([(1, 2), (3, 4)], "u1,i4")["f1"],
        "records": np.array([(1, (2, 3), ("abc",))] * 2, record),
        "objects": objects,
        "large array": np.arange(20_000.0),
        "large column-major": np.arange(20_000).reshape(100, 200).T,
        "large string array": np.arange(20_000).astype("U5"),
        "scalars": [np.float32(1.5), np.int64(3), np.bool_(True), np.str_(""), np.datetime64("2020-01-01")],
        "dtypes": [np.dtype("f2"), record],
    }


def containers():
    ordered = collections.OrderedDict(b=torch.ones(2), a=1)
    ordered._metadata = {"version": 2}
    return {
        "python scalars": [None, True, 1 << 80, -5, 300, 70_000, 1.5, 2j,
                           "é\U0001f600", b"\0", bytearray(b"x"), ...],
        "long": ["x" * 70_000, b"y" * 70_000, [str(number) for number in range(30_000)], 1 << 4000],
        "nested": {"a": [(torch.ones(2), {3: np.ones(2)})], (1, 2): {4}, "f": frozenset("ab"),
                   "e": ((), [], {})},
        "ordered": ordered,
        "collections": [collections.defaultdict(list, a=[1]), collections.deque([1], 3),
                        collections.Counter("aab"), collections.UserDict(a=torch.ones(2)),
                        types.SimpleNamespace(a=1)],
        "named tuples": [Point(torch.ones(2), 1), Typed(np.ones(2), "cat")],
        "standard": [range(3), slice(1, None), datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
                     decimal.Decimal("1.5"), pathlib.Path("/a/b")],
        "torch's": [torch.Size([1, 2]), torch.float16, torch.device("cpu"), torch.sparse_coo],
    }


def harmless():
    return {**tensors(), **arrays(), **containers()}


def needing_trust():
    return quietly(lambda: {
        "dataclass": Sample(torch.ones(200, 200), Sample(np.ones(2))),
        "subclass": with_attribute(torch.ones(2, 3).as_subclass(Tagged)),
        "quantized": torch.quantize_per_tensor(torch.arange(6.0), 0.5, 1, torch.qint8),
        "quantized view": torch.quantize_per_tensor(torch.arange(6.0), 0.5, 1, torch.qint8)[2:4],
        "nested tensor": torch.nested.nested_tensor([torch.ones(2), torch.zeros(3)]),
        "meta": torch.empty(2, 3, device="meta"),
        "many dimensions": torch.ones((1,) * 40),
        "masked array": np.ma.array([1, 2], mask=[True, False], fill_value=9),
        "records with objects": np.array([(1, "a")], "i4,O"),
        "dtype with metadata": np.ones(2, np.dtype("f4", metadata={"unit": "m"})),
    })


class Comparing(unittest.TestCase):
    def assert_same(self, got, expected):
        self.assertIs(type(got), type(expected))
        if isinstance(expected, torch.Tensor):
            self._assert_same_tensor(got, expected)
        elif isinstance(expected, np.ndarray):
            self._assert_same_array(got, expected)
        elif isinstance(expected, collections.abc.Mapping):
            self.assert_same(list(got.items()), list(expected.items()))
        elif isinstance(expected, (list, tuple, collections.UserList)):
            self.assertEqual(len(got), len(expected))
            for pair in zip(got, expected):
                self.assert_same(*pair)
        elif not isinstance(expected, Sample):
            self.assertEqual(got, expected)
        if hasattr(expected, "__dict__"):
            self.assert_same(vars(got), vars(expected))

    def _assert_same_tensor(self, got, expected):
        for fact in ("dtype", "layout", "device", "requires_grad", "is_nested"):
            self.assertEqual(getattr(got, fact), getattr(expected, fact), fact)
        if expected.is_nested:
            return self.assert_same(got.unbind(), expected.unbind())
        self.assertEqual((got.shape, got.names), (expected.shape, expected.names))
        if expected.is_sparse:
            self.assertEqual(got.is_coalesced(), expected.is_coalesced())
        if expected.layout is torch.strided:
            self.assertEqual(got.stride(), expected.stride())
        if not expected.is_meta:
            self.assertEqual(_bytes_of(got), _bytes_of(expected))

    def _assert_same_array(self, got, expected):
        for fact in ("dtype", "dtype.type", "dtype.metadata", "dtype.isalignedstruct", "shape", "flags.fnc"):
            self.assertEqual(attrgetter(fact)(got), attrgetter(fact)(expected), fact)
        self.assertTrue(got.flags.writeable and got.flags.aligned)
        if expected.dtype.hasobject:
            self.assert_same(got.tolist(), expected.tolist())
        else:
            np.testing.assert_array_equal(got, expected)


def _bytes_of(tensor):
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor._is_zerotensor():
        tensor = tensor.clone()
    flat = tensor.rename(None).resolve_conj().resolve_neg().reshape(-1)
    return b"" if flat.numel() == 0 else flat.contiguous().view(torch.uint8).numpy().tobytes()
