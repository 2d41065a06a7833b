"""The module loads the RDMA libraries at run time: on Soft-RoCE in the emulated guest, and without them."""
import os
import subprocess
import sys
from pathlib import Path

from support import CHECKOUT, SITE, PackageCase

from headrace import _native

GUEST = CHECKOUT / "tests/guest/run"
TWO_HOSTS = Path(__file__).with_name("two_hosts.py")
# tests/guest/wire gives it to one of the guest's devices.
GUEST_ADDRESS = "192.0.2.2:0"


class SoftRoce(PackageCase):
    def in_guest(self, *arguments):
        """Runs a Python that has only the standard library and the package, since the emulator is slow."""
        prepared = subprocess.run([GUEST, "--prepare"], capture_output=True, text=True)
        if prepared.returncode != 0 or not _native.has_rdma:
            reason = prepared.stderr.strip() or "the RDMA headers were missing at the build"
            # As for the other RDMA tests, CI takes a skip for a failure.
            if os.environ.get("CI") == "true":
                self.fail(reason)
            self.skipTest(reason)
        return self.run_command(GUEST, "env", f"PYTHONPATH={SITE}", sys.executable, "-BS", *arguments)

    def test_batches_from_another_host_come_by_rdma(self):
        self.assertRegex(self.in_guest(TWO_HOSTS, GUEST_ADDRESS), r"transport: rdma")


class NoVerbs(PackageCase):
    def test_batches_from_another_host_come_by_tcp(self):
        self.assertEqual(self.bare_python(TWO_HOSTS, "127.0.0.1:0", **self.hide_verbs()), "transport: tcp\n")
