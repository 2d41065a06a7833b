"""Shows that the check of the manual's samples can fail, and where it points. CXX names the compiler."""
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

from samples import BadPage, gather


class Samples(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.out = Path(folder.name)
        self.page = self.out / "page.md"

    def gathered(self, text: str, name: str, **missing: str) -> str:
        self.page.write_text(text)
        gather([self.page], missing, self.out)
        return (self.out / name).read_text()

    def errors(self, body: str) -> str:
        self.gathered(f"# Title\n\n```cpp\n#include <cstddef>\nvoid f() {{\n{body}\n}}\n```\n", "whole.cpp")
        command = [os.environ.get("CXX", "c++"), "-fsyntax-only", str(self.out / "whole.cpp")]
        return subprocess.run(command, capture_output=True, text=True).stderr

    def test_an_error_names_the_line_of_the_page(self) -> None:
        self.assertEqual(self.errors("f();"), "")
        self.assertRegex(self.errors("renamed();"), r"page\.md:6:\d+: .*renamed")

    def test_a_fragment_becomes_a_function_and_other_languages_are_left(self) -> None:
        unit = self.gathered("```sh\nls\n```\n- item\n  ```c++\n  step();\n  ```\n", "fragments.cpp")
        self.assertTrue(unit.endswith(f'sample_0() {{\n#line 6 "{self.page}"\n  step();\n}}\n'), unit)

    def test_a_sample_is_skipped_only_for_a_header_that_is_missing(self) -> None:
        text = "```cpp\n#include <headrace/feed/dlpack.hpp>\n```\n```cpp\nstep();\n```\n"
        self.assertEqual(self.gathered(text, "report.txt", cuda="None."), "the build compiles 2 samples\n")
        self.assertIn(f"SKIPPED: the sample at {self.page}:2: None.",
                      self.gathered(text, "report.txt", dlpack="None."))
        self.assertNotIn("dlpack", (self.out / "fragments.cpp").read_text())

    def test_a_block_that_could_hide_a_sample_is_refused(self) -> None:
        for text in ("```\nstep();\n```\n", "```cpp\nstep();\n"):
            with self.assertRaisesRegex(BadPage, r"page\.md:1: "):
                self.gathered(text, "report.txt")


if __name__ == "__main__":
    unittest.main()
