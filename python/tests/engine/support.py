"""Two engines in one process, with a channel between them."""
import faulthandler
import os
import subprocess
import sys
import textwrap
import time
import unittest

import numpy as np

import headrace

LIMIT_S = 60


def random_bytes(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


class EngineCase(unittest.TestCase):
    def setUp(self):
        # A hang ends the run with every thread's stack, even if the GIL is held.
        faulthandler.dump_traceback_later(3 * LIMIT_S, exit=True)
        self.addCleanup(faulthandler.cancel_dump_traceback_later)

    def engine(self, **options):
        # No stall of a thread may pass for the failure of a peer.
        patient = {"handshake_timeout": LIMIT_S, "cancel_grace": LIMIT_S}
        engine = headrace.Engine(**{"transports": ["shm", "tcp"], **patient, **options})
        self.addCleanup(engine.close, 0)
        return engine

    def pair(self, **options):
        """Gives the dialling end and the accepting one, whose engines are self.near and self.far."""
        self.near, self.far = self.engine(**options), self.engine(**options)
        self.listener = self.far.listen("127.0.0.1:0")
        return self.connect()

    def connect(self):
        dialled = self.near.connect(self.listener.address)
        accepted = self.listener.accept(LIMIT_S)
        dialled.ready().wait(LIMIT_S)
        return dialled, accepted

    def failure(self, request, code):
        with self.assertRaises(headrace.TransferError) as raised:
            request.wait(LIMIT_S)
        self.assertEqual(raised.exception.code, code, raised.exception)
        return raised.exception

    def assert_same(self, got, expected):
        self.assertTrue(np.array_equal(got, expected))

    def eventually(self, holds):
        deadline = time.monotonic() + LIMIT_S
        while not holds():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.005)

    def run_program(self, text, **environment):
        """Runs it with channels `a` and `b` of engines `near` and `far`. It must succeed, with no warning."""
        prelude = """
            import os, sys, threading, headrace
            near, far = (headrace.Engine(transports=["shm", "tcp"], handshake_timeout=60) for _ in range(2))
            listener = far.listen("127.0.0.1:0")
            a = near.connect(listener.address)
            b = listener.accept()
            a.ready().wait()
        """
        program = textwrap.dedent(prelude) + textwrap.dedent(text)
        ended = subprocess.run([sys.executable, "-W", "ignore::DeprecationWarning", "-c", program], text=True,
                               capture_output=True, timeout=LIMIT_S, env={**os.environ, **environment})
        self.assertEqual((ended.returncode, ended.stderr), (0, ""))
        return ended.stdout
