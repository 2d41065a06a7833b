"""What the tests of weights share. It does not import torch."""
import contextlib
import functools
import subprocess
import sys
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import headrace
import numpy as np
from headrace._weights_destination import Destination

# No wait should come near this, so a peer_timeout of this length never decides a test.
LIMIT_S = 90
# Tests dial ports there that they have freed, and no other test can have taken those.
OWN_ADDRESS = "127.0.0.87:0"
SIZES = {"a": 5 << 20, "b": 3, "c": (7 << 20) + 1}
NBYTES = sum(SIZES.values())


@functools.cache
def _originals(version):
    random = np.random.default_rng(version)
    return {name: np.frombuffer(random.bytes(size), np.uint8) for name, size in SIZES.items()}


def weights(version):
    """The bytes of each version and place differ. Version 0 stands for a model that has yet to fetch."""
    return {name: array.copy() for name, array in _originals(version).items()}


def is_version(state, version):
    return all(np.array_equal(state[name], array) for name, array in _originals(version).items())


def eventually(holds):
    deadline = time.monotonic() + LIMIT_S
    while not holds():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.005)


def parent_of(subscriber):
    """The address that its fetch was last told to read from, "" for the publisher, or None."""
    session = subscriber._client._session
    order = session and session.order
    return order and order.address


def has_status(subscriber):
    """Whether it is connected to a publisher that has answered."""
    session = subscriber._client._session
    return session is not None and session.failure is None and session.status is not None


def before_checking(chunk, action):
    """Gives a patch that calls `action` once, on the subscriber's thread, when that chunk first arrives."""
    original = Destination.matches_digest
    actions = [action]

    def matches_digest(destination, number):
        if number == chunk and actions:
            actions.pop()()
        return original(destination, number)

    return mock.patch.object(Destination, "matches_digest", matches_digest)


class WeightsCase(unittest.TestCase):
    def setUp(self):
        self.stack = contextlib.ExitStack()
        self.addCleanup(self.stack.close)
        # It is the last to close, when every fetch has been ended.
        self.pool = self.stack.enter_context(ThreadPoolExecutor(8))

    def engine(self, **options):
        engine = headrace.Engine(**{"transports": ["tcp"], "handshake_timeout": LIMIT_S, **options})
        self.stack.callback(engine.close, 0)
        return engine

    def publisher(self, address="127.0.0.1:0", peer_timeout=LIMIT_S, **options):
        publisher = headrace.WeightPublisher(self.engine(**options), address, peer_timeout=peer_timeout)
        return self.stack.enter_context(publisher)

    def subscriber(self, address, peer_timeout=LIMIT_S, **options):
        subscriber = headrace.WeightSubscriber(self.engine(**options), address, peer_timeout=peer_timeout)
        return self.stack.enter_context(subscriber)

    def start_fetch(self, subscriber, newer_than=None):
        """Gives a function that waits for the fetch, checks every byte, and gives the version."""
        state = weights(0)
        future = self.pool.submit(subscriber.fetch, state, newer_than, LIMIT_S)

        def finish():
            version = future.result()
            self.assertTrue(is_version(state, version))
            self.assertEqual(subscriber.version, version)
            return version

        return finish

    def fetch(self, subscriber, newer_than=None):
        return self.start_fetch(subscriber, newer_than)()

    def hold_at(self, chunk):
        """The first fetch to get this chunk sets the first event, and waits for the second."""
        reached, released = threading.Event(), threading.Event()
        self.stack.enter_context(before_checking(chunk, lambda: (reached.set(), released.wait(LIMIT_S))))
        self.stack.callback(released.set)
        return reached, released

    def process(self, *arguments):
        """Runs peer.py."""
        command = [sys.executable, "-B", Path(__file__).with_name("peer.py"), *arguments]
        process = self.stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        self.stack.callback(process.kill)
        return process

    def assert_copies_sent(self, publisher, copies):
        # The sender may count a chunk a little after it has arrived.
        eventually(lambda: publisher.stats().bytes_sent >= copies * NBYTES)
        self.assertLess(publisher.stats().bytes_sent / NBYTES, copies + 0.01)
