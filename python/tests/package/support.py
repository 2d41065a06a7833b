"""Runs commands and fresh Pythons for the tests of the installed package."""
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import headrace

CHECKOUT = Path(__file__).resolve().parents[3]
SITE = Path(headrace.__file__).parent.parent
LIMIT_S = 550


class PackageCase(unittest.TestCase):
    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.directory = Path(directory.name)

    def run_command(self, *command, status=0, cwd=None, **environment):
        """Gives all that the command prints."""
        done = subprocess.run(command, cwd=cwd or self.directory, env={**os.environ, **environment},
                              text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=LIMIT_S)
        self.assertEqual(done.returncode, status, done.stdout)
        return done.stdout

    def bare_python(self, *arguments, **options):
        """Runs a Python that has only the standard library and the package."""
        return self.run_command(sys.executable, "-BS", *arguments, PYTHONPATH=str(SITE), **options)

    def hide_verbs(self):
        """Gives an environment in which an empty file comes before the host's libibverbs."""
        (self.directory / "libibverbs.so.1").touch()
        return {"LD_LIBRARY_PATH": str(self.directory)}
