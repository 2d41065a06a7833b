"""Checks which of the library's headers may include which, and who may include a vendor's."""
import re
import unittest
from collections.abc import Mapping
from pathlib import Path

LIBRARY = Path(__file__).resolve().parent.parent / "include" / "headrace"

BACK_ENDS = ("tcp", "shm", "rdma", "dpdk")
BASE = {"core", "memory"}

# What each part may include besides itself, lowest first. "seam" is all of transport/ that is no back end's.
BELOW: dict[str, set[str]] = {
    "core": set(),
    "memory": {"core"},
    "auth": BASE,
    "dlpack": BASE,
    "cuda": BASE,
    "trace": {"core"},
    "seam": BASE,
    "schedule": BASE,
    "packet": BASE | {"seam"},
    **{name: BASE | {"seam", "packet"} for name in BACK_ENDS},
    "channel": BASE | {"seam", "schedule", "trace"},
    "headrace": BASE | {"channel"},
    "separate": BASE | {"auth", "channel", *BACK_ENDS},
    "cuda.hpp": BASE | {"cuda", "headrace"},
    "feed": BASE | {"schedule", "trace", "channel", "headrace"},
    "feed/dlpack.hpp": BASE | {"channel", "feed", "dlpack"},
}

# By the start of the header's name.
VENDORS = {"liburing": "tcp", "infiniband/": "rdma", "rdma/": "rdma", "rte_": "dpdk", "cuda": "cuda",
           "openssl/": "auth", "dlpack/": "dlpack"}

INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)')


def part_of(header: str) -> str:
    if header in BELOW:
        return header
    top, second = re.split(r"[/.]", header)[:2]
    if top != "transport":
        return top
    return second if second in BACK_ENDS or header.count("/") > 1 else "seam"


def objection(part: str, bracket: str, included: str) -> str | None:
    if included.startswith("headrace/") and ".." not in included:
        other = part_of(included.removeprefix("headrace/"))
        return None if other == part or other in BELOW[part] else f"{part} may not include {other}"
    if bracket == '"' or ".." in included:
        return "name it from headrace/"
    owner = next((owner for start, owner in VENDORS.items() if included.startswith(start)), part)
    return None if owner == part else f"only {owner} may include it"


def faults(headers: Mapping[str, str]) -> list[str]:
    found = []
    for header, text in headers.items():
        part = part_of(header)
        if part not in BELOW:
            found.append(f"{header}: give {part} a place in BELOW")
            continue
        for number, line in enumerate(text.splitlines(), 1):
            if (match := INCLUDE.match(line)) and (why := objection(part, *match.groups())):
                found.append(f"{header}:{number}: {match[2]}: {why}")
    return found


class Layers(unittest.TestCase):
    maxDiff = None

    def test_the_rules_point_one_way(self) -> None:
        lower: set[str] = set()
        for part, below in BELOW.items():
            self.assertLessEqual(below, lower, part)
            lower.add(part)

    def test_the_library_keeps_them(self) -> None:
        headers = {str(path.relative_to(LIBRARY)): path.read_text(encoding="utf-8")
                   for path in LIBRARY.rglob("*") if path.is_file()}
        self.assertEqual(faults(headers), [])
        self.assertEqual(set(map(part_of, headers)), set(BELOW))

    def test_each_kind_of_fault_is_found(self) -> None:
        for header, included in [("core/a.hpp", '"headrace/memory/pool.hpp"'),
                                 ("channel/a.hpp", '"headrace/feed.hpp"'),
                                 ("channel/a.hpp", '"headrace/transport/tcp/rail.hpp"'),
                                 ("feed/a.hpp", "<headrace/transport/shm.hpp>"),
                                 ("feed.hpp", '"headrace/feed/dlpack.hpp"'),
                                 ("transport/rdma/a.hpp", '"headrace/transport/tcp/record.hpp"'),
                                 ("seam/rail.hpp", "<liburing.h>"),
                                 ("packet/a.hpp", "<rte_mbuf.h>"),
                                 ("memory/a.hpp", '"../channel/node.hpp"'),
                                 ("transport/new/a.hpp", "<vector>")]:
            with self.subTest(header=header, included=included):
                self.assertEqual(len(faults({header: f"#include {included}"})), 1)


if __name__ == "__main__":
    unittest.main()
