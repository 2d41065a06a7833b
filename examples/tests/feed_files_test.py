"""Runs feed_files as an ordinary user would. PROGRAM_DIR names where it is."""
import os
import re
import subprocess
import unittest

from examples_test import MIB, DirectoryTest, run

SAMPLE = 64 << 10


class FeedFiles(DirectoryTest):
    program = "feed_files"

    def feeds(self, sizes: list[int]) -> subprocess.CompletedProcess[str]:
        done = run("feed_files", self.root)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertIn(f"Feeding {len(sizes)} files", done.stdout)
        self.assertIn(f"as {sum(max(1, -(-size // SAMPLE)) for size in sizes)} shuffled", done.stdout)
        self.assertEqual(re.findall(r"epoch (\d): ([\d.]+) MB at", done.stdout),
                         [(epoch, f"{sum(sizes) / 1e6:.1f}") for epoch in "0101"])
        return done

    def test_sizes_from_empty_to_larger_than_the_pool(self) -> None:
        sizes = [0, 1, SAMPLE - 1, SAMPLE, SAMPLE + 1, 2 * SAMPLE, 20 * MIB + 3, *range(5, 200_000, 2_999)]
        for size in sizes:
            self.write(f"{size % 7}/{size}", size)
        done = self.feeds(sizes)
        self.assertEqual(done.stderr, "")
        self.assertEqual(done.stdout.count(", then lost"), 2)
        # Timing decides the verdict here, so any will do. The tests of the feed's stats bring about each one.
        verdicts = re.findall("the bottleneck is the (trainer|workers|network|prefetch|batch) ", done.stdout)
        self.assertEqual(len(verdicts), 2, done.stdout)

        # Each epoch has its own order, which is the same on either transport.
        first, second, *again = re.findall("began with (.*)", done.stdout)
        self.assertEqual(len({first, second, "0 1 2 3"}), 3)
        self.assertEqual(again, [first, second])

    def test_one_empty_file(self) -> None:
        self.write("empty", 0)
        self.feeds([0])

    def test_odd_names_special_files_and_what_cannot_be_read(self) -> None:
        names = ["with space", "new\nline", "-dash", "ünï", os.fsdecode(b"\xff\xfe"), "deep/" * 40 + "file"]
        for name in names:
            self.write(name, 100_000)
        (self.root / "broken").symlink_to("absent")
        (self.root / "up").symlink_to(".")
        os.mkfifo(self.root / "pipe")
        self.write("secret", 10).chmod(0)
        self.write("locked/file", 10).parent.chmod(0)
        done = self.feeds([100_000] * len(names))
        self.assertIn("Skipping 3 ", done.stdout)
        self.assertRegex(done.stderr, "secret': Permission denied")
        self.assertRegex(done.stderr, "locked': Permission denied")

    def test_a_sample_that_differs_at_the_trainer_fails_the_run(self) -> None:
        (self.root / "changing").symlink_to("/proc/self/stat")  # Each process reads its own.
        self.refuses(self.root, "changing' differs")

    def test_too_low_a_memlock_limit_is_named(self) -> None:
        self.write("file", 1)
        self.refuses(self.root, "ulimit -l", memlock=MIB)

    def test_nothing_to_feed(self) -> None:
        self.refuses(self.root, "there are no files")
        self.refuses(self.root / "absent", "absent.*No such file")
        file = self.write("file", 1)
        self.refuses(file, "Not a directory")
        file.chmod(0)
        self.refuses(self.root, "no file .* could be read")


if __name__ == "__main__":
    unittest.main()
