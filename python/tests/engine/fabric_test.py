"""Engines on libfabric."""
import unittest

import numpy as np

from headrace import _native
from support import LIMIT_S, EngineCase, random_bytes


@unittest.skipUnless(_native.has_fabric, "libfabric's headers were missing at the build")
class FabricTest(EngineCase):
    def test_messages_arrive_on_each_provider(self):
        for provider in ("tcp", "shm"):
            a, b = self.pair(transports=["fabric"], fabric_provider=provider)
            for size in (8, 3 << 20):
                with self.subTest(provider=provider, size=size):
                    data, into = random_bytes(size), np.zeros(size, np.uint8)
                    send = a.send(7, data)
                    b.recv(7, into).wait(LIMIT_S)
                    send.wait(LIMIT_S)
                    self.assert_same(into, data)
            rail, = a.stats().rails
            self.assertEqual(rail.transport, "fabric")
            self.assertRegex(rail.detail, f"^{provider}")

    def test_a_missing_provider_leaves_the_other_transports(self):
        a, _ = self.pair(transports=["fabric", "tcp"], fabric_provider="nonesuch")
        self.assertEqual([rail.transport for rail in a.stats().rails], ["tcp"])
        self.assertIn("nonesuch", str(a.stats().fallbacks))
