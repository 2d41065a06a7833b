"""The tools on DPDK. Status 77 is a skip, which CI=true or HEADRACE_NO_SKIPS makes a failure."""
import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from hosts import RIG, Event, bridge_counts, change, enter_rig, headrace, on_bridge
from peers import Rig
from tools_test import LIMIT_S, MIB, PROGRAMS, TOOLS, Row, ToolTest

NOBODY = 65534


class Memif(ToolTest):
    def unprivileged(self, command: str) -> list[Row]:
        tool, *flags = command.split()
        user = NOBODY if os.geteuid() == 0 else None
        with tempfile.TemporaryDirectory() as folder:
            # The build may lie where that user cannot reach, and DPDK wants a folder to write in.
            os.chmod(folder, 0o777)
            program = shutil.copy(PROGRAMS / tool, folder)
            done = subprocess.run([program, *flags, "--json", "--seconds", "0.05"], user=user, group=user,
                                  extra_groups=[] if user else None, cwd=folder, timeout=LIMIT_S, text=True,
                                  env=os.environ | {"XDG_RUNTIME_DIR": folder}, capture_output=True)
        self.assertEqual((done.returncode, done.stderr), (0, ""))
        return [json.loads(line) for line in done.stdout.splitlines()]

    def test_both_tools_need_no_root_and_no_other_flag(self) -> None:
        for tool in TOOLS:
            with self.subTest(tool=tool):
                rows = self.unprivileged(f"{tool} --transport dpdk --verify --size 8,70001,1M")
                self.assertEqual(len(rows), 3)
                for row in rows:
                    self.assertIs(row["verified"], True)
                    self.assertGreater(row["messages"], 0)
                    self.assertEqual([(rail["transport"], rail["bytes"]) for rail in row["rails"]],
                                     [("dpdk", row["messages"] * row["size"])])

    def test_beside_tcp_with_the_other_controller_and_a_small_mtu(self) -> None:
        row, = self.unprivileged("throughput --transport dpdk+tcp --dpdk-congestion cubic --dpdk-mtu 1500 "
                                 "--verify --size 1M")
        self.assertEqual([rail["transport"] for rail in row["rails"]], ["dpdk", "tcp"])

    def test_the_forwarder_fills_its_destination(self) -> None:
        cpus = sorted(os.sched_getaffinity(0))
        arguments = f"70001 1500 64 8 0.05 {cpus[0]} {cpus[-1]}".split()
        done = subprocess.run([PROGRAMS / "memif_forwarder", *arguments], timeout=LIMIT_S, text=True,
                              capture_output=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertGreater(json.loads(done.stdout)["gbit_per_s"], 0)

    def test_a_missing_device_fails_in_one_line(self) -> None:
        self.fails(self.start("pingpong --transport dpdk --listen 127.0.0.1:0 --dpdk-device net_absent0 "
                              "--dpdk-address 192.0.2.1/24"), "net_absent0")


class Bridge(unittest.TestCase):
    """Between two namespaces, over af_packet, through a bridge in a third."""

    @classmethod
    def setUpClass(cls) -> None:
        change("bridge")

    def setUp(self) -> None:
        cpus = sorted(os.sched_getaffinity(0))
        self.rig = Rig(PROGRAMS, Path(), cpus[0], cpus[-1], 1)

    def test_every_byte_arrives_when_a_frame_in_a_hundred_is_dropped(self) -> None:
        change("lose 1")
        row = headrace(self.rig, "throughput", MIB, [0], 0.3, transport=on_bridge("dpdk")).figures
        self.assertIs(row["verified"], True)
        self.assertGreater(row["messages"], 0)
        seen, dropped = bridge_counts()
        self.assertGreater(seen * 1500, row["messages"] * MIB)
        self.assertGreater(dropped, 0)

    def test_tcp_carries_on_when_the_link_is_cut(self) -> None:
        change("lose 0")
        # Fixed shares keep payload in flight on the link that is cut, whichever is faster.
        run = headrace(self.rig, "throughput --shares 1,1", MIB, [0], 2, [Event(0.3, "lose 100")],
                       on_bridge("dpdk+tcp"))
        self.assertIs(run.figures["verified"], True)
        dpdk, _ = run.figures["rails"]
        self.assertGreater(dpdk["bytes"], 0)
        self.assertGreater(dpdk["failovers"], 0)
        after_cut = [sample for sample in run.samples if sample.start_s > run.events_s[0] + 0.5]
        self.assertGreater(sum(sample.gbit_per_s[1] for sample in after_cut), 0)


class NotBuilt(ToolTest):
    def test_the_flag_names_the_remedy(self) -> None:
        for transport in ("dpdk", "dpdk+tcp"):
            self.fails(self.start(f"pingpong --transport {transport}"),
                       "not in this build; install libdpdk-dev")


def enter_rig_or_skip() -> None:
    if "HEADRACE_RIG" not in os.environ:
        trial = subprocess.run([RIG, "run", RIG, "bridge"], capture_output=True, text=True, timeout=LIMIT_S)
        if trial.returncode != 0:
            print(f"SKIPPED: cannot make namespaces and a bridge here: {trial.stderr}")
            sys.exit(1 if os.environ.get("CI") == "true" or "HEADRACE_NO_SKIPS" in os.environ else 77)
    enter_rig()


if __name__ == "__main__":
    if any(name.startswith("Bridge") for name in sys.argv[1:]):
        enter_rig_or_skip()
    unittest.main()
