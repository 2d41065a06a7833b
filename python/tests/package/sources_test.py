"""Builds of the package from its sources, in each way that a user may make one."""
import json
import shutil
import sys

from support import CHECKOUT, PackageCase

USE = """
import headrace, headrace_feed, os
assert os.path.exists(os.path.join(headrace.get_include(), "headrace/feed.hpp"))
with headrace_feed.Worker(batches=3).start(print) as worker, headrace_feed.Loader([worker.address]) as loader:
    print(len(loader), headrace.__file__)
"""


class Installation(PackageCase):
    def copy_checkout(self):
        """A copy has the changes that are not committed, and none of the checkout's build products."""
        if not (CHECKOUT / ".git").exists():
            self.skipTest("the sources are not a git checkout")
        copy = self.directory / "copy"
        names = self.run_command("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard",
                                 cwd=CHECKOUT)
        for name in names.split("\0"):
            if (CHECKOUT / name).is_file():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(CHECKOUT / name, copy / name)
        return copy

    def check_use(self, site):
        self.assertEqual(self.run_command(sys.executable, "-c", USE, PYTHONPATH=str(site)),
                         f"3 {site}/headrace/__init__.py\n")

    def install(self, source):
        site = self.directory / "site"
        # ccache has the objects only for a build folder that is directly below the sources.
        self.run_command(sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-cache-dir",
                         "--no-deps", "--target", site, source, SKBUILD_BUILD_DIR="build-wheel")
        shutil.rmtree(self.directory / "copy")
        self.check_use(site)

    def test_from_a_checkout(self):
        self.install(self.copy_checkout())

    def test_from_a_git_url(self):
        copy = self.copy_checkout()
        for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
            self.run_command("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *command,
                             cwd=copy, GIT_CONFIG_GLOBAL="/dev/null")
        self.install(f"git+{copy.as_uri()}")

    def test_from_an_sdist(self):
        script = f"from scikit_build_core.build import build_sdist; build_sdist({str(self.directory)!r})"
        self.run_command(sys.executable, "-c", script, cwd=self.copy_checkout())
        self.install(*self.directory.glob("headrace-*.tar.gz"))

    def test_without_pip(self):
        copy = self.copy_checkout()
        self.run_command(copy / "examples/pytorch/run", "--build", HEADRACE_PYTHON=sys.executable)
        self.check_use(copy / "build-pytorch")


class Configuration(PackageCase):
    def configure(self, *options, status=0):
        """Configures as scikit-build-core does for a user."""
        return self.run_command("cmake", "-S", CHECKOUT / "python", "-B", ".", "-G", "Ninja", "-DSKBUILD=2",
                                "-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}",
                                *options, status=status)

    def test_a_user_s_build_is_optimised_and_needs_neither_rdma_nor_cuda(self):
        self.configure("-DHEADRACE_RDMA_INCLUDE_DIR=", "-DHEADRACE_CUDA_INCLUDE_DIR=")
        entries = json.loads((self.directory / "compile_commands.json").read_text())
        self.assertTrue(entries)
        for entry in entries:
            self.assertIn(" -O2 ", entry["command"])
            self.assertNotRegex(entry["command"], "-Werror|HEADRACE_WITH_RDMA|HEADRACE_WITH_CUDA")

    def test_all_missing_packages_are_named_at_once(self):
        out = self.configure("-DCMAKE_DISABLE_FIND_PACKAGE_Boost=ON", "-DHEADRACE_TCP_INCLUDE_DIR=",
                             "-DHEADRACE_AUTH_INCLUDE_DIR=", "-DHEADRACE_DLPACK_INCLUDE_DIR=", status=1)
        self.assertIn("apt-get install libboost-dev liburing-dev libssl-dev libdlpack-dev", out)
