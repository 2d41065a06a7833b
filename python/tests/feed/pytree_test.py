"""A batch goes wherever a dict of tensors does."""
import copy
import pickle
from typing import Any

import torch
from support import FeedCase
from torch.utils import _pytree as pytree

from headrace_feed import Batch, BatchId, BatchWriter


def make(id: BatchId, writer: BatchWriter) -> None:
    writer.add("x", torch.full((2,), float(id.index)))
    writer.add_jagged("rows", [1, 2, 3], [0, 1, 3])


class Trees(FeedCase):
    def setUp(self) -> None:
        super().setUp()
        self.batches = list(self.loader(self.worker(make, 3)).epoch(0))

    def test_tree_map_reaches_each_tensor_and_keeps_the_id(self) -> None:
        cast = pytree.tree_map_only(torch.Tensor, torch.Tensor.half, [self.batches[1]])[0]
        self.assertEqual((type(cast), cast.id.index, list(cast)), (Batch, 1, list(self.batches[1])))
        self.assertEqual({tensor.dtype for tensor in cast.values()}, {torch.half})
        rows = pytree.tree_map(torch.neg, self.batches[1].jagged("rows"))
        self.assertEqual((rows.values.tolist(), rows.inverse), ([-1, -2, -3], None))

    def test_batches_have_one_structure(self) -> None:
        self.assertEqual(pytree.tree_map(torch.add, *self.batches[1:])["x"].tolist(), [3, 3])
        paths, structure = pytree.tree_flatten_with_path(self.batches[0])
        self.assertEqual(pytree.keystr(paths[0][0]), "['x']")
        other = pytree.tree_structure(self.batches[1])
        self.assertEqual(pytree.treespec_loads(pytree.treespec_dumps(structure)), other)

    def test_a_compiled_step_is_compiled_once(self) -> None:
        graphs = []

        def backend(graph: Any, _: Any) -> Any:
            graphs.append(graph)
            return graph

        def step(batch: Batch) -> Any:
            return pytree.tree_map(torch.neg, batch)["x"].sum()

        compiled = torch.compile(step, backend=backend, fullgraph=True)
        self.assertEqual(([int(compiled(batch)) for batch in self.batches], len(graphs)), ([0, -2, -4], 1))

    def test_a_batch_is_copied_and_pickled(self) -> None:
        batch = self.batches[2]
        for copied in (copy.copy(batch), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
            self.assertEqual((copied.id, copied["x"].tolist()), (batch.id, [2, 2]))
