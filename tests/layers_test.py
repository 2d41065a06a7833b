"""Checks which of the library's headers may include which, and who may include a vendor's."""
import re
import unittest
from collections import defaultdict
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

LIBRARY = Path(__file__).resolve().parent.parent / "include" / "headrace"

BACK_ENDS = ("tcp", "shm", "rdma", "fabric", "dpdk")
BASE = {"core", "memory"}

# What each part may include besides itself, lowest first.
BELOW: dict[str, set[str]] = {
    "core": set(),
    "memory": {"core"},
    "thread": BASE,
    "auth": BASE,
    "dlpack": BASE,
    "cuda": BASE,
    "trace": {"core"},
    "weights": {"core"},
    "seam": BASE,
    "schedule": BASE,
    "topology": BASE | {"seam", "schedule"},
    "packet": BASE | {"seam"},
    **{name: BASE | {"seam", "packet"} for name in BACK_ENDS},
    "channel": BASE | {"seam", "schedule", "topology", "trace"},
    "headrace": BASE | {"channel"},
    "cuda.hpp": BASE | {"cuda", "headrace"},
    "engine": BASE | {"thread", "schedule", "channel", "headrace"},
    "feed": BASE | {"thread", "schedule", "trace", "channel", "headrace"},
    "separate": BASE | {"auth", "channel", "engine", "feed", *BACK_ENDS},
    "feed/dlpack.hpp": BASE | {"channel", "feed", "dlpack"},
}

# The folders of channel/, lowest first. The public handles lie above them all, in channel/ itself.
CHANNEL = ("wire", "progress", "gpu", "rails", "protocol", "connect", "impl")

# Each row has the headers that it binds, those that it exempts, what they may not include, and exceptions.
NARROWED = [
    # The handles are read by every file of a user's, so they see only ops and the node's base.
    (r"channel/[^/]+$", {"channel/calls.hpp"}, r"channel/.+/", {"channel/progress/node_base.hpp"}),
    ("engine", set[str](), r"channel/(.+/|calls)",
     {"channel/connect/target.hpp", "channel/progress/message_splitter.hpp", "channel/wire/hello.hpp"}),
    ("feed", set[str](), r"channel/(.+/|calls)", set[str]()),
    # The model of the topology and the choice of NICs do no I/O.
    ("topology/(place|choice|pairing|nccl_file|drawing)", set[str](),
     r"topology/(host|numa_node|nic_table)|core/fd", set[str]()),
    # The policies of the loader and of the weights do no I/O.
    ("feed/plan/|weights/", set[str](), r"channel/|headrace\.hpp|core/(fd|poller|socket|timer)", set[str]()),
]

# By the start of the header's name.
VENDORS = {"liburing": "tcp", "infiniband/": "rdma", "rdma/fabric": "fabric", "rdma/fi_": "fabric",
           "rdma/": "rdma", "rte_": "dpdk", "cuda": "cuda", "openssl/": "auth", "dlpack/": "dlpack"}

INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)')


def part_of(header: str) -> str:
    if header in BELOW:
        return header
    top, second = re.split(r"[/.]", header)[:2]
    return second if top == "transport" else top


def channel_layer(header: str) -> int | None:
    steps = header.split("/")
    return CHANNEL.index(steps[1]) if steps[0] == "channel" and steps[1] in CHANNEL else None


def inner_objection(header: str, included: str) -> str | None:
    own, other = channel_layer(header), channel_layer(included)
    if own is not None and included.startswith("channel/") and (other is None or other > own):
        return f"channel/{CHANNEL[own]}/ may include only the folders below it"
    for bound, exempt, barred, allowed in NARROWED:
        if re.match(bound, header) and header not in exempt:
            if re.match(barred, included) and included not in allowed:
                return "it is internal to another layer"
    return None


def objection(header: str, bracket: str, included: str) -> str | None:
    part = part_of(header)
    if included.startswith("headrace/") and ".." not in included:
        included = included.removeprefix("headrace/")
        other = part_of(included)
        if other != part and other not in BELOW[part]:
            return f"{part} may not include {other}"
        return inner_objection(header, included)
    if bracket == '"' or ".." in included:
        return "name it from headrace/"
    owner = next((owner for start, owner in VENDORS.items() if included.startswith(start)), part)
    return None if owner == part else f"only {owner} may include it"


def includes(text: str) -> Iterator[tuple[int, str, str]]:
    for number, line in enumerate(text.splitlines(), 1):
        if match := INCLUDE.match(line):
            yield number, match[1], match[2]


def faults(headers: Mapping[str, str]) -> list[str]:
    found = []
    for header, text in headers.items():
        part = part_of(header)
        if part not in BELOW:
            found.append(f"{header}: give {part} a place in BELOW")
            continue
        if part == "channel" and header.count("/") > 1 and channel_layer(header) is None:
            found.append(f"{header}: give its folder a place in CHANNEL")
        for number, bracket, included in includes(text):
            if why := objection(header, bracket, included):
                found.append(f"{header}:{number}: {included}: {why}")
    return found


def units_of(header: str) -> list[str]:
    """Names the folders that hold a header, outermost first, and then the group of files that it is in.

    The files directly in a folder are one group, and each header at the top is a group of its own.
    """
    *folders, name = header.split("/")
    units = ["/".join(folders[:depth]) + "/" for depth in range(1, len(folders) + 1)]
    return [*units, units[-1] + "*" if units else name]


def folder_cycle(headers: Mapping[str, str]) -> list[str]:
    """Gives folders that include each other, at any depth, or nothing if there are none."""
    graph: dict[str, set[str]] = defaultdict(set)
    for header, text in headers.items():
        for _, _, included in includes(text):
            if not included.startswith("headrace/"):
                continue
            pairs = zip(units_of(header), units_of(included.removeprefix("headrace/")))
            if siblings := next(((own, other) for own, other in pairs if own != other), None):
                graph[siblings[0]].add(siblings[1])
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return sorted(set(error.args[1]))
    return []


def library() -> dict[str, str]:
    return {str(path.relative_to(LIBRARY)): path.read_text(encoding="utf-8")
            for path in LIBRARY.rglob("*") if path.is_file()}


class Layers(unittest.TestCase):
    maxDiff = None

    def test_the_rules_point_one_way(self) -> None:
        lower: set[str] = set()
        for part, below in BELOW.items():
            self.assertLessEqual(below, lower, part)
            lower.add(part)

    def test_the_library_keeps_them(self) -> None:
        headers = library()
        self.assertEqual(faults(headers), [])
        self.assertEqual(set(map(part_of, headers)), set(BELOW))

    def test_no_folders_include_each_other(self) -> None:
        self.assertEqual(folder_cycle(library()), [])

    def test_a_cycle_is_found_at_any_depth(self) -> None:
        for ring, cycle in [(["a/x.hpp", "b/c/x.hpp"], ["a/", "b/"]),
                            (["a/x.hpp", "a/b/x.hpp"], ["a/*", "a/b/"]),
                            (["a/b/c/x.hpp", "a/b/d/x.hpp", "a/b/e/x.hpp"], ["a/b/c/", "a/b/d/", "a/b/e/"])]:
            with self.subTest(ring=ring):
                # The last include is of another file, so that the files themselves form no cycle.
                included = [*ring[1:], ring[0].replace("x.hpp", "y.hpp")]
                headers = {own: f'#include "headrace/{other}"' for own, other in zip(ring, included)}
                self.assertEqual(folder_cycle(headers), cycle)
                del headers[ring[-1]]
                self.assertEqual(folder_cycle(headers), [])

    def test_each_kind_of_fault_is_found(self) -> None:
        for header, included in [("core/a.hpp", '"headrace/memory/pool.hpp"'),
                                 ("channel/a.hpp", '"headrace/feed.hpp"'),
                                 ("channel/a.hpp", '"headrace/transport/tcp/rail.hpp"'),
                                 ("feed/a.hpp", "<headrace/transport/shm.hpp>"),
                                 ("channel/rails/a.hpp", '"headrace/channel/protocol/sender.hpp"'),
                                 ("channel/impl/a.hpp", '"headrace/channel/node.hpp"'),
                                 ("channel/new/a.hpp", "<vector>"),
                                 ("channel/node.hpp", '"headrace/channel/progress/node_impl.hpp"'),
                                 ("feed/a.hpp", '"headrace/channel/impl/channel_impl.hpp"'),
                                 ("feed/plan/a.hpp", '"headrace/channel/extension.hpp"'),
                                 ("packet/a.hpp", '"headrace/transport/tcp/record.hpp"'),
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
