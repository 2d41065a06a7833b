"""PyTorch's tensors. The other files leave torch out, since importing it is slow."""
import unittest
from unittest import mock

import torch

from headrace import PieceList, _native
from support import LIMIT_S, EngineCase


class TorchTest(EngineCase):
    def test_tensors_of_any_type_move_in_place(self):
        a, b = self.pair()
        for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64, torch.int64):
            for shape in ((3, 5), (), (0, 2)):
                with self.subTest(dtype=dtype, shape=shape):
                    source, into = (torch.rand(shape) * 9 + 1).to(dtype), torch.zeros(shape, dtype=dtype)
                    a.send(1, source)
                    self.assertEqual(b.recv(1, into).wait(LIMIT_S).size, source.nbytes)
                    self.assertEqual(into.tolist(), source.tolist())

    def test_parameters_are_read_in_place_by_a_list_of_tensor_indices(self):
        a, b = self.pair()
        theirs, ours = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        window = b.expose(list(theirs.parameters()), "read")
        blocks = torch.arange(10, dtype=torch.int32)[::2] // 2
        a.read(window.token, PieceList.blocks(list(ours.parameters()), blocks, blocks, 16)).wait(LIMIT_S)
        self.assertTrue(torch.equal(ours.weight, theirs.weight) and torch.equal(ours.bias, theirs.bias))

    def test_a_tensor_on_allocated_memory_is_not_staged(self):
        a, b = self.pair(transports=["shm"])
        source = torch.frombuffer(self.near.allocate(1 << 20), dtype=torch.bfloat16).normal_()[8:]
        into = torch.zeros_like(source)
        send = a.send(1, source)
        b.recv(1, into).wait(LIMIT_S)
        send.wait(LIMIT_S)
        self.assertTrue(torch.equal(into, source))
        self.assertEqual(a.stats().bytes_staged, 0)

    def test_a_tensor_that_cannot_be_used_is_named(self):
        a, _ = self.pair()
        square = torch.zeros(3, 3)
        for tensor, text in ((square.T, "strided"), (torch.zeros(1).expand(4), "strided"),
                             (square.to_sparse(), "dense"), (square.to("meta"), "on meta"),
                             (square.to(torch.complex64).conj(), "conjugated")):
            with self.subTest(text), self.assertRaisesRegex(ValueError, rf"into\[1\] .*{text}"):
                a.recv(1, [square, tensor])
        with self.assertRaisesRegex(TypeError, "local_blocks .*float32"):
            PieceList.blocks(square, torch.zeros(1), [0], 4)

    def test_a_storage_is_not_resized_until_its_windows_and_lists_are_gone(self):
        a, b = self.pair()
        tensor = torch.zeros(8)
        # Each guards the whole storage, through any view of it.
        users = [b.expose([bytearray(), tensor[:4], tensor[4:]]), PieceList(tensor[1:], [0], [0], 4),
                 PieceList.blocks([tensor.detach()], [0], [0], 4), self.far.expose(tensor)]
        a.write(users[0].token, torch.ones(8)).wait(LIMIT_S)
        while users:
            with self.assertRaisesRegex(RuntimeError, "revoke each Window and drop each PieceList"):
                tensor.untyped_storage().resize_(0)
            self.assertEqual(tensor.tolist(), [1] * 8)
            del users[0]
        window = b.expose(tensor)
        with window, self.assertRaisesRegex(RuntimeError, "headrace"):
            tensor._typed_storage()._resize_(0)
        self.assertEqual(tensor.untyped_storage().resize_(0).nbytes(), 0)

    def test_recv_and_expose_wait_for_the_current_stream_of_their_memory(self):
        a, _ = self.pair()
        memory = torch.zeros(4)
        with mock.patch.object(_native.Memory, "devices", lambda _: {3}), mock.patch("torch.cuda") as cuda:
            for call in (lambda: a.recv(1, memory).cancel(), lambda: a.expose(memory)):
                cuda.reset_mock()
                call()
                self.assertEqual(cuda.current_stream.mock_calls, mock.call(3).synchronize().call_list())

    def test_send_write_and_read_follow_the_current_stream_of_their_memory(self):
        a, b = self.pair()
        memory = torch.zeros(4)
        window, pieces = b.expose(torch.zeros(4)), PieceList(memory, [0], [0], 4)
        with mock.patch.object(_native.Memory, "devices", lambda _: {3}), mock.patch("torch.cuda") as cuda, \
                mock.patch.object(_native.EngineChannel, "follow") as follow:
            for call in (lambda: a.send(1, memory),
                         *(lambda data=data, post=post: post(window.token, data).wait(LIMIT_S)
                           for data in (memory, pieces) for post in (a.write, a.read))):
                cuda.reset_mock()
                follow.reset_mock()
                call()
                self.assertEqual(cuda.current_stream.mock_calls, [mock.call(3)])
                follow.assert_called_once_with(mock.ANY, 3, cuda.current_stream.return_value.cuda_stream)

    @unittest.skipUnless(torch.cuda.is_available(), "there is no GPU")
    def test_a_cuda_tensor_is_sent_after_the_work_of_the_current_stream(self):
        a, b = self.pair()
        with torch.cuda.stream(torch.cuda.Stream()):
            into = torch.zeros(1 << 24, device="cuda")
            source = torch.rand(1 << 24, device="cuda").sort().values
            a.send(1, source)
            b.recv(1, into).wait(LIMIT_S)
            self.assertTrue(torch.equal(into, source))
