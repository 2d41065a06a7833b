"""The module on Soft-RoCE in the emulated guest, which loads the RDMA libraries at run time."""
import os
import subprocess
import sys

from support import CHECKOUT, SITE, PackageCase

from headrace import _native

GUEST = CHECKOUT / "tests/guest/run"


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

    def test_the_doctor_sends_a_message_over_rdma(self):
        self.assertRegex(self.in_guest("-m", "headrace", "doctor"), r"(?m)^rdma +yes +rxe0")
