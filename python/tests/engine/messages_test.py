"""Channels, messages, the kinds of memory, options and errors."""
import array
import contextlib
import mmap
import os
import pickle
import socket
import tempfile
import threading

import numpy as np

import headrace
from support import LIMIT_S, EngineCase, random_bytes


def cpus_of_each_thread():
    for task in os.listdir("/proc/self/task"):
        # A thread of an earlier test may be ending.
        with contextlib.suppress(ProcessLookupError):
            yield os.sched_getaffinity(int(task))


class OnlyDlpack:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **arguments):
        return self.values.__dlpack__(**arguments)


class OldDlpack(OnlyDlpack):
    def __dlpack__(self):
        return self.values.__dlpack__()


class MessagesTest(EngineCase):
    def test_messages_of_any_size_arrive_on_each_transport(self):
        for transport, threads in (("shm", 1), ("tcp", 1), ("tcp", 2)):
            a, b = self.pair(transports=[transport], threads=threads)
            for size in (0, 1, 5000, 9 << 20):
                with self.subTest(transport=transport, threads=threads, size=size):
                    data, into = random_bytes(size), np.zeros(size + 1, np.uint8)
                    sends = [a.send(7, data), a.send(2**64 - 1, data)]
                    self.assertEqual(b.recv(7, into).wait(LIMIT_S), (size, 7, None))
                    self.assert_same(into[:size], data)
                    self.assertTrue(b.recv().wait(LIMIT_S) == (size, 2**64 - 1, data.tobytes()))
                    self.assertEqual([send.wait(LIMIT_S).size for send in sends], [size, size])
            self.assertEqual({rail.transport for rail in a.stats().rails}, {transport})
            self.assertEqual((a.stats().state, b.stats().messages_received), ("open", 8))

    def test_results_that_are_not_yet_taken_never_exhaust_the_engine(self):
        a, b = self.pair()
        receives = [b.recv(1) for _ in range(12)]
        for index in range(12):
            a.send(1, bytes([index]) * (1 << 20)).wait(LIMIT_S)
        for index, receive in enumerate(receives):
            self.assertTrue(receive.wait(LIMIT_S).data == bytes([index]) * (1 << 20))

    def test_every_kind_of_memory_is_used_in_place(self):
        a, b = self.pair()
        data = bytes(range(64))
        for source in (data, memoryview(data), np.frombuffer(data, "M8[s]"), [data[:5], b"", data[5:]],
                       np.frombuffer(data, np.float32).reshape(4, 4)):
            a.send(1, source)
            self.assertEqual(b.recv(1).wait(LIMIT_S).data, data)
        for into in (bytearray(64), memoryview(bytearray(64)), mmap.mmap(-1, 64), array.array("d", [0] * 8),
                     np.zeros((2, 4), np.int64), self.far.allocate(64)):
            a.send(1, data)
            b.recv(1, into).wait(LIMIT_S)
            self.assertEqual(bytes(memoryview(into)), data)
        for kind in (OnlyDlpack, OldDlpack):
            into = np.zeros(64, np.uint8)
            a.send(1, kind(random_bytes(64)))
            b.recv(1, [kind(into[:10]), into[10:]]).wait(LIMIT_S)
            self.assert_same(into, random_bytes(64))

    def test_memory_that_cannot_be_used_is_named(self):
        a, _ = self.pair()
        square, frozen = np.zeros((4, 4)), np.frombuffer(bytes(8))
        for call, kind, text in (
                (lambda: a.send(1, square.T), ValueError, "data cannot be used.*contiguous"),
                (lambda: a.recv(1, [square, square[:, 1]]), ValueError, r"into\[1\] .*contiguous"),
                (lambda: a.recv(1, OnlyDlpack(square[::2])), ValueError, "into .*strided"),
                (lambda: a.recv(1, [square, square, b"x"]), ValueError, r"into\[2\] is a read-only bytes"),
                (lambda: a.recv(1, OnlyDlpack(frozen)), ValueError, "into .*read-?only"),
                (lambda: a.expose(frozen), ValueError, 'memory is a read-only .*access="read"'),
                (lambda: a.send(1, "text"), TypeError, "data must be an array.*str"),
                (lambda: a.send(1, [1, 2]), TypeError, r"data\[0\] must be"),
                (lambda: a.recv(1, np.array([None])), TypeError, "Python objects"),
                (lambda: a.send(-1, b""), ValueError, "tag must be"),
                (lambda: a.ready().wait(-1), ValueError, "timeout must be")):
            with self.subTest(text), self.assertRaisesRegex(kind, text):
                call()

    def test_arrays_on_allocated_memory_are_not_staged(self):
        a, b = self.pair(transports=["shm"])
        size = 1 << 20
        source, into = np.frombuffer(self.near.allocate(2 * size), np.uint8)[100:100 + size], bytearray(size)
        source[:] = random_bytes(size)
        for data, staged in ((source, 0), (OnlyDlpack(source), 0), (source.copy(), size)):
            send = a.send(1, data)
            b.recv(1, into).wait(LIMIT_S)
            send.wait(LIMIT_S)
            self.assertTrue(into == source.tobytes())
            self.assertEqual(a.stats().bytes_staged, staged)

    def test_a_message_that_does_not_fit_stays_queued(self):
        a, b = self.pair()
        a.send(1, b"0123456789")
        error = self.failure(b.recv(1, bytearray(4)), "short_buffer")
        self.assertEqual((error.size, error.piece), (10, None))
        self.assertEqual(b.recv(1).wait(LIMIT_S).data, b"0123456789")
        copy = pickle.loads(pickle.dumps(error))
        self.assertEqual((str(copy), copy.code, copy.size), (str(error), "short_buffer", 10))

    def test_any_thread_posts(self):
        a, b = self.pair()
        got = {}

        def talk(tag):
            got[tag] = []
            for index in range(200):
                a.send(tag, bytes([tag, index]))
                got[tag].append(b.recv(tag).wait(LIMIT_S).data)

        threads = [threading.Thread(target=talk, args=(tag,)) for tag in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        self.assertEqual(got, {tag: [bytes([tag, index]) for index in range(200)] for tag in range(4)})

    def test_an_error_has_the_reason_of_the_channel(self):
        with socket.socket() as unlistening:
            unlistening.bind(("127.0.0.1", 0))
            address = "127.0.0.1:%d" % unlistening.getsockname()[1]
            error = self.failure(self.engine().connect(address).send(1, b"x"), "ECONNREFUSED")
        self.assertIn(address, str(error))
        self.assertIsInstance(error, headrace.Error)

    def test_a_key_admits_only_its_holders(self):
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "key")
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write(os.urandom(32).hex())
            self.pair(key_file=path)
        self.failure(self.engine().connect(self.listener.address).ready(), "wrong_key")
        self.eventually(lambda: self.listener.stats().refused >= 1)

    def test_options_reach_the_library(self):
        cpu = min(os.sched_getaffinity(0))
        a, _ = self.pair(transports=["tcp"], cpus=[cpu], reconnect=True, connections=2)
        self.assertEqual([(each.transport, each.usable) for each in self.near.report()], [("tcp", True)])
        self.assertIn({cpu}, cpus_of_each_thread())
        for options, text in (({"threads": 0}, "^threads"), ({"transports": ["udp"]}, "transports"),
                              ({"transports": []}, "transports"), ({"host_timeout": 1}, "^host_timeout"),
                              ({"connections": 65}, "^connections"),
                              ({"near": "no-such-nic"}, "no-such-nic")):
            with self.subTest(options), self.assertRaisesRegex(ValueError, text):
                headrace.Engine(**options)
        with self.assertRaises(ValueError):
            self.near.connect("no port")
