"""Runs the examples as an ordinary user would. PROGRAM_DIR names where they are."""
import ctypes
import os
import random
import re
import subprocess
import tempfile
import unittest
from pathlib import Path
from unittest import mock

PROGRAMS = Path(os.environ["PROGRAM_DIR"])
LIMIT_S = 60
MIB = 1 << 20
PIECE = 256 << 10


def run(program: str, *arguments: str | Path, memlock: int = 8 * MIB) -> subprocess.CompletedProcess[str]:
    # Without its capabilities, root is held to file modes and to the memlock limit like anyone else.
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    return subprocess.run(["prlimit", f"--memlock={memlock}", *powerless, PROGRAMS / program, *arguments],
                          capture_output=True, text=True, errors="replace", timeout=LIMIT_S)


class Hello(unittest.TestCase):
    def test_a_message_arrives(self) -> None:
        with subprocess.Popen([PROGRAMS / "hello", "receive", "127.0.0.1:0"],
                              stdout=subprocess.PIPE, text=True) as receiver:
            try:
                assert receiver.stdout
                address = receiver.stdout.readline().split()[-1]
                sender = run("hello", "send", address, "water to the wheel\x1b")
                self.assertEqual((sender.returncode, sender.stderr), (0, ""))
                out, _ = receiver.communicate(timeout=LIMIT_S)
                self.assertEqual((receiver.returncode, out), (0, "received over tcp: water to the wheel?\n"))
            finally:
                receiver.kill()

    def test_bad_arguments_are_named(self) -> None:
        for arguments, cause in ((["wave"], "the arguments are"), (["send", "nowhere", "hi"], "nowhere")):
            done = run("hello", *arguments)
            self.assertEqual(done.returncode, 1)
            self.assertIn(cause, done.stderr)


class Coroutines(unittest.TestCase):
    def test_every_echo_is_checked(self) -> None:
        done = run("coroutines")
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        self.assertIn(f"had {8 * sum(4 ** power for power in range(10))} bytes echoed", done.stdout)


class KvCache(unittest.TestCase):
    def test_every_prompt_is_checked_on_each_transport(self) -> None:
        done = run("kv_cache")
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        self.assertEqual(re.findall(r"^(\w+): prompt \d came in (\d+) blocks", done.stdout, re.MULTILINE),
                         [(name, blocks) for name in ("tcp", "shm") for blocks in ("6", "222", "720")])


class DirectoryTest(unittest.TestCase):
    """For an example that takes a directory."""
    program: str

    def setUp(self) -> None:
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.root = Path(directory.name)

    def write(self, name: str, size: int) -> Path:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(random.Random(size).randbytes(size))
        return path

    def refuses(self, directory: Path, cause: str, memlock: int = 8 * MIB) -> None:
        done = run(self.program, directory, memlock=memlock)
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertRegex(done.stderr, cause)


class StreamFiles(DirectoryTest):
    program = "stream_files"

    def delivers(self, files: int, size: int) -> subprocess.CompletedProcess[str]:
        done = run("stream_files", self.root)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertEqual(re.findall(r"^(\w+): (\d+) files, ([\d.]+) MB,", done.stdout, re.MULTILINE),
                         [(transport, str(files), f"{size / 1e6:.1f}") for transport in ("tcp", "shm")])
        return done

    def test_sizes_from_empty_to_larger_than_the_pool(self) -> None:
        sizes = [0, 1, 4, PIECE - 1, PIECE, PIECE + 1, 2 * PIECE, 20 * MIB + 3, *range(5, 300_000, 2_999)]
        for size in sizes:
            self.write(f"{size % 7}/{size}", size)
        self.assertEqual(self.delivers(len(sizes), sum(sizes)).stderr, "")

    def test_odd_names_links_and_special_files(self) -> None:
        names = ["with space", "new\nline", "-dash", "ünï", os.fsdecode(b"\xff\xfe"), "deep/" * 40 + "file"]
        for name in names:
            self.write(name, 100_000)
        (self.root / "link").symlink_to("-dash")
        (self.root / "broken").symlink_to("absent")
        (self.root / "cycle").symlink_to("cycle")
        (self.root / "up").symlink_to(".")
        os.mkfifo(self.root / "pipe")
        self.assertIn("Skipping 4 ", self.delivers(7, 700_000).stdout)

    def test_what_cannot_be_read_is_reported_and_the_rest_arrives(self) -> None:
        self.write("a", 300_000)
        self.write("b secret", 10).chmod(0)
        self.write("c", 400_000)
        self.write("locked/file", 10).parent.chmod(0)
        errors = self.delivers(2, 700_000).stderr
        self.assertRegex(errors, "b secret': Permission denied")
        self.assertRegex(errors, "locked': Permission denied")

    def test_a_file_that_differs_at_the_trainer_fails_the_run(self) -> None:
        (self.root / "changing").symlink_to("/proc/self/stat")  # Each process reads its own.
        self.refuses(self.root, "changing' differs")

    def test_nothing_to_send(self) -> None:
        self.refuses(self.root, "there are no files")
        self.refuses(self.root / "absent", "absent.*No such file")
        file = self.write("file", 1)
        self.refuses(file, "Not a directory")
        file.chmod(0)
        self.refuses(self.root, "no file .* could be read")


def has_gpu() -> bool:
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


class CudaKernel(unittest.TestCase):
    def test_the_kernel_sees_every_batch(self) -> None:
        if not has_gpu():
            print("SKIPPED: cuda_kernel: it runs only on a real GPU")  # CTest looks for this.
            self.skipTest("no GPU")
        done = run("cuda_kernel")
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        self.assertIn("every sum is right", done.stdout)


class CudaKernelWithoutDriver(unittest.TestCase):
    def test_one_line_says_so(self) -> None:
        # A file that cannot be loaded ends the search, so this holds on a machine with a real driver too.
        with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, LD_LIBRARY_PATH=empty):
            Path(empty, "libcuda.so.1").touch()
            done = run("cuda_kernel")
        self.assertEqual((done.returncode, done.stdout), (1, ""))
        self.assertRegex(done.stderr, r"\Acuda_kernel: .*there is no CUDA driver.*\n\Z")


if __name__ == "__main__":
    unittest.main()
