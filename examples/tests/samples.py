"""Gathers the C++ samples of Markdown files into two translation units, whose errors name the page's line.

A sample that defines a function at its left margin is a whole file, and goes into whole.cpp with no help. Any
other is the body of a function in fragments.cpp, and may use what samples_prelude.hpp declares.
Every function is made inline: nothing calls it, so it is checked and no code is made of it.
"""
import argparse
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

LANGUAGES = {"cpp", "c++", "cc", "cxx", "hpp", "cuda", "cu"}
FENCE = re.compile(r"\s*(`{3,}|~{3,})\s*([^\s`]*)[^`]*")
INCLUDE = re.compile(r"\s*#\s*include\b")
# Each optional CMake target is named after its header.
TARGET = re.compile(r"#\s*include <headrace/(?:\w+/)?(\w+)\.hpp>")
FUNCTION = re.compile(r"(void|int) \w+\(.*\) \{")


class BadPage(Exception):
    pass


@dataclass(frozen=True)
class Sample:
    page: Path
    #: Of its first line of code.
    number: int
    lines: list[str]

    def is_whole(self) -> bool:
        return any(map(FUNCTION.match, self.lines))

    def targets(self) -> list[str]:
        return TARGET.findall("\n".join(self.lines))

    def quote(self, includes: bool) -> str:
        """Its includes or its other lines, each where the page has it."""
        kept = (line if bool(INCLUDE.match(line)) == includes else "" for line in self.lines)
        code = "\n".join(f"inline {line}" if FUNCTION.match(line) else line for line in kept)
        return f'#line {self.number} "{self.page}"\n{code.rstrip()}\n'


def samples_of(page: Path) -> Iterator[Sample]:
    lines = enumerate(page.read_text(encoding="utf-8").splitlines(), 1)
    for number, line in lines:
        if not (opening := FENCE.fullmatch(line)):
            continue
        fence, language = opening.groups()
        if not language:
            raise BadPage(f"{page}:{number}: name the block's language, or C++ could go unchecked")
        code: list[str] = []
        for _, inner in lines:
            if inner.strip().startswith(fence):
                break
            code.append(inner)
        else:
            raise BadPage(f"{page}:{number}: the block is never closed")
        if language.lower() in LANGUAGES:
            yield Sample(page, number + 1, code)


def unit(samples: list[Sample], prelude: str, opening: str) -> str:
    includes = "".join(sample.quote(includes=True) for sample in samples)
    bodies = "".join(f"{opening.format(index)} {{\n{sample.quote(includes=False)}}}\n"
                     for index, sample in enumerate(samples))
    return prelude + includes + bodies


def gather(pages: Iterable[Path], missing: Mapping[str, str], out: Path) -> None:
    kept, report = [], []
    for sample in (sample for page in pages for sample in samples_of(page)):
        if reasons := [missing[target] for target in sample.targets() if target in missing]:
            report.append(f"SKIPPED: the sample at {sample.page}:{sample.number}: {' '.join(reasons)}\n")
        else:
            kept.append(sample)
    if not kept:
        raise BadPage("no sample is left to compile")
    whole = [sample for sample in kept if sample.is_whole()]
    fragments = [sample for sample in kept if not sample.is_whole()]
    prelude = f'#include "{Path(__file__).resolve().with_name("samples_prelude.hpp")}"\n'
    out.mkdir(parents=True, exist_ok=True)
    (out / "whole.cpp").write_text(unit(whole, "", "namespace sample_{}"), encoding="utf-8")
    (out / "fragments.cpp").write_text(unit(fragments, prelude, "inline void sample_{}()"), encoding="utf-8")
    (out / "report.txt").write_text(f"the build compiles {len(kept)} samples\n" + "".join(report),
                                    encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--missing", nargs=2, action="append", default=[], metavar=("TARGET", "REASON"),
                        help="leave out the samples that include this target's header")
    parser.add_argument("out", type=Path, help="the folder for the two units and report.txt")
    parser.add_argument("pages", type=Path, nargs="+")
    arguments = parser.parse_args()
    try:
        gather(arguments.pages, dict(arguments.missing), arguments.out)
    except (BadPage, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
