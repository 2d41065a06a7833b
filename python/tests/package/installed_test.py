"""The installed package, mostly on a Python that has neither torch nor numpy."""
import importlib.metadata
import re
import unittest

from support import CHECKOUT, SITE, PackageCase

import headrace
from headrace import _native

PROGRAM = """
#include <headrace/feed/permutation.hpp>
#include <iostream>

int main() { std::cout << headrace::feed::Permutation{1000, 7, 2}[5] << '\\n'; }
"""


class Contents(PackageCase):
    def test_it_is_outside_the_checkout(self):
        self.assertNotIn(CHECKOUT, SITE.resolve().parents)

    def test_the_version_is_the_library_s(self):
        version = re.search(r"project\(headrace VERSION (\S+)", (CHECKOUT / "CMakeLists.txt").read_text())[1]
        self.assertEqual(headrace.__version__, version)
        self.assertEqual(importlib.metadata.version("headrace"), version)
        self.assertEqual(self.run_command("headrace", "--version"), f"headrace {version}\n")

    def test_it_is_typed(self):
        for name in ("headrace/py.typed", "headrace/_native.pyi", "headrace_feed/py.typed"):
            self.assertTrue((SITE / name).exists(), name)

    def test_the_module_needs_no_optional_library(self):
        needed = re.findall(r"NEEDED.*\[(.*)\]", self.run_command("readelf", "-d", _native.__file__))
        self.assertIn("libc.so.6", needed)
        self.assertEqual([name for name in needed if re.search("torch|c10|cuda|verbs|rdma|fabric", name)], [])

    def test_the_module_exports_no_verbs_and_no_liburing(self):
        symbols = self.run_command("nm", "-D", "--defined-only", _native.__file__)
        self.assertIn("PyInit__native", symbols)
        self.assertNotRegex(symbols, r" (ibv|rdma|io_uring)_")

    def test_it_imports_with_the_standard_library_alone(self):
        self.assertEqual(self.bare_python("-c", "import headrace"), "")

    def test_the_loader_says_that_it_needs_torch(self):
        self.assertIn("ModuleNotFoundError: headrace.DataLoader needs PyTorch",
                      self.bare_python("-c", "from headrace import DataLoader", status=1))

    def test_an_unknown_name_is_an_attribute_error(self):
        self.assertFalse(hasattr(headrace, "Dataloader"))

    def test_every_header_is_there(self):
        def files(folder):
            return {path.relative_to(folder) for path in folder.rglob("*.?pp")}

        self.assertEqual(files(SITE / headrace.get_include()), files(CHECKOUT / "include"))

    def test_a_program_compiles_against_the_headers(self):
        (self.directory / "user.cpp").write_text(PROGRAM)
        self.run_command("g++", "-std=c++20", "-I", headrace.get_include(), "user.cpp", "-o", "user")
        self.assertEqual(int(self.run_command("./user")), _native.Permutation(1000, 7, 2).at(5))


class Command(PackageCase):
    def test_the_doctor_has_a_verdict_on_every_subject(self):
        out = self.run_command("headrace", "doctor")
        self.assertRegex(out, r"(?m)^torch +yes +2\.\d+")
        for subject in ("headrace", "shm", "tcp"):
            self.assertRegex(out, rf"(?m)^{subject} +yes +\w")
        for subject in ("rdma build", "fabric build", "cuda build", "rdma", "fabric", "pinned",
                        "gpu( on shm)?", "cores"):
            self.assertRegex(out, rf"(?m)^{subject} +(yes|no|few) +\S")

    def test_the_doctor_works_without_torch(self):
        self.assertRegex(self.bare_python("-m", "headrace", "doctor"), r"(?m)^torch +no +.*No module named")

    @unittest.skipUnless(_native.has_rdma, "the RDMA headers were missing at the build")
    def test_a_host_without_verbs_has_tcp_and_a_reason(self):
        out = self.bare_python("-m", "headrace", "doctor", **self.hide_verbs())
        self.assertRegex(out, r"(?m)^tcp +yes ")
        self.assertRegex(out, r"(?m)^rdma +no +.*libibverbs.so.1.*install librdmacm1")

    def test_help_needs_no_torch(self):
        self.assertIn("--listen", self.bare_python("-m", "headrace", "worker", "--help"))

    def test_a_command_is_required(self):
        self.assertIn("{doctor,worker}", self.run_command("headrace", status=2))
