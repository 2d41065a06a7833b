"""The engine with CUDA tensors, on a real GPU."""
import unittest

import torch

import headrace

LIMIT_S = 60


@unittest.skipUnless(torch.cuda.is_available(), "there is no GPU")
class Streams(unittest.TestCase):
    def setUp(self):
        near, far = headrace.Engine(), headrace.Engine()
        self.addCleanup(near.close)
        self.addCleanup(far.close)
        listener = far.listen("127.0.0.1:0")
        self.sender = near.connect(listener.address)
        self.receiver = listener.accept(LIMIT_S)
        self.source = torch.zeros(1 << 20, device="cuda")
        # The first transfer registers memory, and the first fill loads a kernel. Both may wait for the GPU.
        self.source.fill_(1)
        self.sender.send(1, self.source)
        self.receiver.recv(1).wait(LIMIT_S)

    def test_a_send_returns_while_its_stream_is_busy_and_carries_what_that_writes(self):
        for value, stream in enumerate((torch.cuda.default_stream(), torch.cuda.Stream()), start=2):
            with self.subTest(stream=stream), torch.cuda.stream(stream):
                torch.cuda._sleep(1 << 30)
                self.source.fill_(value)
                sent = self.sender.send(1, self.source)
                self.assertFalse(stream.query())
                into = torch.zeros(1 << 20)
                self.receiver.recv(1, into).wait(LIMIT_S)
                sent.wait(LIMIT_S)
                self.assertTrue(into.eq(value).all())

    def test_a_send_is_refused_during_a_capture_and_leaves_it_whole(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.source.fill_(2)
            with self.assertRaisesRegex(headrace.Error, "captured"):
                self.sender.send(1, self.source)
        graph.replay()
        self.assertTrue(self.source.eq(2).all())
