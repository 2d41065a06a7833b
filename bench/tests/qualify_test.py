"""Tests qualify.py: its plan for hosts that are described, and short runs on this one."""
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
import unittest
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qualification import plan, programs
from qualification.devices import Device, Inventory, Nature
from qualification.runner import GPU_BUDGET_S, Budget, meaning_of_figures
from qualification.transfers import complaint_about_failover
from qualification.wire import HEADER, PeerLost, Wire
from qualify import read_key

BUILD = Path(os.environ.get("BUILD_DIR", "build")).resolve()
QUALIFY = (sys.executable, "-B", str(Path(__file__).resolve().parent.parent / "qualify.py"))
LIMIT_S = 150
KEY = "a key that only these tests use"

Json = dict[str, Any]


def host_with(*devices: Device) -> Inventory:
    everywhere = [Device("tcp", "eth0", Nature.HARDWARE), Device("shm", "memory", Nature.HARDWARE)]
    absent = {"rdma", "fabric", "dpdk", "gpu"} - {device.kind for device in devices}
    return Inventory("host", "machine", [*everywhere, *devices], dict.fromkeys(absent, "there is none"))


def eight(kind: str, prefix: str, model: str) -> list[Device]:
    return [Device(kind, f"{prefix}{index}", Nature.HARDWARE, model, facts={"domain": f"d{index}"})
            for index in range(8)]


def transfers_in(steps: Sequence[plan.Step]) -> list[plan.Transfer]:
    return [step.action for step in steps if isinstance(step.action, plan.Transfer)]


class Plan(unittest.TestCase):
    def test_every_nic_and_gpu_is_verified_alone_and_the_listener_has_each_service(self) -> None:
        for kind, model in (("rdma", "ConnectX-7"), ("fabric", "efa")):
            near, far = (host_with(*eight(kind, prefix, model), *eight("gpu", "", "H100")) for prefix in "ab")
            steps = list(plan.between(near, far))
            self.assertEqual(len({step.name for step in steps}), len(steps))
            for transfer in transfers_in(steps):
                self.assertEqual(plan.services_of(far)[transfer.far.name()], transfer.far)
            verified = [each.far for each in transfers_in(steps) if "--verify" in each.flags]
            for device in far.usable(kind):
                self.assertIn([device], [service.route.devices for service in verified])
            for device in far.usable("gpu"):
                self.assertIn(device, [each.gpu for each in verified if each.route.transport == kind])

    def test_a_dpdk_port_is_used_only_if_both_hosts_name_one(self) -> None:
        port = Device("dpdk", "0000:3b:00.1", Nature.HARDWARE, facts={"address": "192.0.2.1/24"})
        named = host_with(port)
        for near, far, used in ((named, host_with(port), True), (named, host_with(), False),
                                (host_with(), named, False), (named, named, False)):
            steps = [step for step in plan.between(near, far) if "dpdk" in step.name]
            self.assertEqual((bool(steps), bool(transfers_in(steps))), (True, used))

    def test_one_software_device_at_either_end_marks_the_figures(self) -> None:
        real, soft = (host_with(Device("rdma", "nic", nature))
                      for nature in (Nature.HARDWARE, Nature.SOFTWARE))
        for far, meaning in ((real, "speeds between two machines"), (soft, "no speeds of hardware")):
            step, = (each for each in plan.between(real, far) if each.name == "benchmarks/rdma/latency")
            self.assertIn(meaning, meaning_of_figures(step, one_machine=False))

    def test_the_gpu_part_has_ten_minutes_whatever_the_run_has(self) -> None:
        budget = Budget(deadline=3600)
        budget.spend("streams", 100)
        self.assertEqual(budget.left_s("gpu", now=100), GPU_BUDGET_S)
        budget.spend("gpu", 600)
        self.assertLess(budget.left_s("gpu", now=700), 0)
        self.assertEqual(budget.left_s("conformance", now=700), 2900)

    def test_failover_counts_only_if_the_rail_carried_was_lost_and_carried_again(self) -> None:
        for lines, complaint in (([(0, 0), (0, 0)], "carried nothing"), ([(9, 0), (9, 0)], "not given up"),
                                 ([(9, 0), (9, 1), (0, 1)], "did not come back"),
                                 ([(9, 0), (0, 1), (9, 1)], "^$")):
            rails = [{"address": "a", "bytes": size, "failovers": failovers} for size, failovers in lines]
            self.assertRegex(complaint_about_failover(rails), complaint)


class RunTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        (self.folder / "key").write_text(KEY + "\n")
        self.listed = json.loads((BUILD / "qualify/programs.json").read_text())

    def programs_with(self, **scripts: str) -> str:
        """Gives the flag for a list that has only the survey and these shell scripts."""
        paths = {"survey": self.listed["programs"]["survey"]}
        for name, body in scripts.items():
            (self.folder / name).write_text(f"#!/bin/sh\n{body}\n")
            (self.folder / name).chmod(0o755)
            paths[name] = name
        (self.folder / "programs.json").write_text(json.dumps(self.listed | {"programs": paths}))
        return f"--programs {self.folder}"

    def start(self, flags: str, report: str = "report", command: Sequence[object] = (),
              variables: Mapping[str, str] = {}) -> subprocess.Popen[str]:
        command = command or (*QUALIFY, "--programs", BUILD / "qualify")
        # The transports' own tests cover these.
        hidden = {"FI_PROVIDER": "none", "CUDA_VISIBLE_DEVICES": ""}
        words = [*map(str, command), "--seconds", "0.1", "--report", report, *flags.split()]
        process = subprocess.Popen(words, cwd=self.folder, env=os.environ | hidden | dict(variables),
                                   text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        self.addCleanup(process.communicate)
        self.addCleanup(process.kill)
        return process

    def ends(self, process: subprocess.Popen[str], status: int, report: str = "report") -> str:
        output = process.communicate(timeout=LIMIT_S)[0]
        steps = self.report(report)["steps"] if (self.folder / report).exists() else []
        failures = [step for step in steps if step["outcome"] not in ("passed", "skipped")]
        self.assertEqual(process.returncode, status, f"{output}\n{json.dumps(failures, indent=1)}")
        return output

    def report(self, name: str = "report") -> Json:
        return dict(json.loads((self.folder / name).read_text()))

    def steps(self, name: str = "report") -> dict[str, Json]:
        return {step["step"]: step for step in self.report(name)["steps"]}

    def pid_in(self, name: str) -> int:
        deadline = time.monotonic() + LIMIT_S
        while not ((self.folder / name).exists() and (self.folder / name).read_text().endswith("\n")):
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)
        return int((self.folder / name).read_text())

    def assert_gone(self, pid: int) -> None:
        deadline = time.monotonic() + 10
        while Path(f"/proc/{pid}/cwd").exists():
            self.assertLess(time.monotonic(), deadline, "a child outlived the run")
            time.sleep(0.01)


class SoftwareNics(RunTest):
    def test_streams_and_failover_pass_and_are_marked(self) -> None:
        launcher = BUILD / "tests/verbs/soft_verbs"
        if not launcher.exists():
            self.skipTest("the software NICs are not built")
        command = (launcher, *QUALIFY, "--programs", BUILD / "qualify")
        output = self.ends(self.start("--only streams,failover", command=command,
                                      variables={"HEADRACE_VERBS": "mlx5,name=nic0 mlx5,name=nic1"}), 0)
        self.assertIn("These are not hardware: rdma nic0 (stand-in), rdma nic1 (stand-in)", output)
        steps = self.steps()
        for name in ("streams/rdma:nic1/messages", "streams/rdma/direct write lists",
                     "failover/rdma+tcp/queue pairs fail", "failover/tcp+tcp/tcp reset"):
            self.assertEqual(steps[name]["outcome"], "passed")
            self.assertIn("no speeds of hardware", steps[name]["figures_are"])
        self.assertEqual(steps["streams/rdma:nic1/messages"]["ran_on"], ["rdma nic1 (stand-in)"])
        self.assertEqual([len(steps[name]["ran_on"]) for name in
                          ("streams/rdma/messages", "failover/rdma+tcp/queue pairs fail")], [2, 1])
        self.assertIn("--dpdk-device", steps["streams/dpdk"]["reason"])


class Findings(RunTest):
    HANGS = "echo stuck here; sleep 600 & echo $! >pid; wait"
    PASSES = "echo 'All tests passed (5 assertions in 2 test cases)'"

    def test_it_goes_on_after_a_hang_and_a_crash(self) -> None:
        flag = self.programs_with(doctor="echo broken; exit 1", conformance_shm=self.HANGS,
                                  conformance_tcp_io_uring="ulimit -c 0; kill -SEGV $$",
                                  conformance_tcp_two_rails=f"echo 'SKIPPED: a: why'; {self.PASSES}; exit 77")
        self.ends(self.start(f"{flag} --only conformance --step-limit 2"), 1)
        steps = self.steps()
        names = ("doctor", "conformance/shm", "conformance/tcp_io_uring", "conformance/tcp_two_rails")
        self.assertEqual([steps[name]["outcome"] for name in names], ["failed", "hung", "crashed", "passed"])
        self.assertEqual([steps[name]["output"][:1] for name in names],
                         [["broken"], ["stuck here"], [], ["SKIPPED: a: why"]])
        self.assert_gone(self.pid_in("pid"))

    def test_a_step_that_the_budget_cuts_short_is_no_hang(self) -> None:
        flag = self.programs_with(survey="exit 1", conformance_shm=self.HANGS,
                                  conformance_tcp_io_uring=self.PASSES)
        self.ends(self.start(f"{flag} --only conformance --budget 1"), 3)
        for name in ("shm", "tcp_io_uring"):
            self.assertIn("the time was up", self.steps()[f"conformance/{name}"]["reason"])

    def test_an_interrupt_leaves_the_report(self) -> None:
        process = self.start(f"{self.programs_with(conformance_shm=self.HANGS)} --only conformance")
        pid = self.pid_in("pid")
        self.assertEqual(self.steps()["conformance/shm"]["outcome"], "started")
        process.send_signal(signal.SIGINT)
        self.ends(process, 130)
        self.assertEqual(self.report()["state"], "interrupted")
        self.assertEqual(self.steps()["conformance/shm"]["outcome"], "unfinished")
        self.assert_gone(pid)

    def test_a_driver_that_crashes_the_survey_is_a_finding(self) -> None:
        flag = self.programs_with(survey='ulimit -c 0; [ "$1" != gpu ] || kill -ABRT $$')
        self.ends(self.start(f"{flag} --only gpu"), 1)
        self.assertEqual(self.steps()["survey/gpu"]["outcome"], "crashed")

    def test_nothing_to_run_is_no_pass(self) -> None:
        flag = self.programs_with(survey="echo there is no driver; exit 1", doctor="true")
        self.assertIn("there is no driver", self.ends(self.start(f"{flag} --only gpu"), 77))

    def test_bad_flags(self) -> None:
        for flags, words in (("--listen 127.0.0.1:0", "need --key-file"), ("--only nics", "no part 'nics'"),
                             ("--connect host --key-file key", "not an address"),
                             ("--listen 127.0.0.1:0 --key-file /dev/null", "16 to 4096"),
                             ("--dpdk-device x", "go together"), ("--programs .", "cannot read"),
                             ("--report absent/file", "cannot write"), ("--budget 0", "more than 0")):
            with self.subTest(flags):
                self.assertIn(words, self.ends(self.start(flags), 2))


class TwoHosts(RunTest):
    def listen(self, flags: str = "") -> tuple[subprocess.Popen[str], int]:
        listener = self.start(f"--listen 127.0.0.1:0 --key-file key {flags}", "far")
        assert listener.stdout
        return listener, int(listener.stdout.readline().rpartition(":")[2])

    def test_both_reports_have_both_hosts_and_no_key(self) -> None:
        listener, port = self.listen()
        (self.folder / "wrong").write_text(KEY.upper())
        stranger = self.start(f"--connect 127.0.0.1:{port} --key-file wrong")
        self.assertIn("the same key", self.ends(stranger, 2))
        self.ends(self.start(f"--connect 127.0.0.1:{port} --key-file key --only benchmarks"), 0)
        self.assertIn("refused 127.0.0.1", self.ends(listener, 0, "far"))
        for name in ("report", "far"):
            report = self.report(name)
            self.assertEqual((report["format"], report["state"], len(report["hosts"])), (1, "complete", 2))
            for host in report["hosts"]:
                self.assertTrue(host["build"]["revision"] and host["facts"]["kernel"])
            names = [step["step"] for step in report["steps"]]
            self.assertEqual([names.count(each) for each in ("benchmarks/tcp/latency", "doctor")], [1, 2])
            self.assertEqual([row["size"] for row in self.steps(name)["benchmarks/tcp/latency"]["figures"]],
                             [8, 4096, 1 << 20])
            for secret in (KEY, read_key(self.folder / "key").decode()):
                self.assertNotIn(secret, json.dumps(report))

    def test_the_listener_runs_only_its_own_services_and_only_signed_requests(self) -> None:
        listener, port = self.listen(self.programs_with(throughput="touch ran"))
        with socket.create_connection(("127.0.0.1", port)) as connection:
            wire = Wire(connection, read_key(self.folder / "key"), dialled=True)
            deadline = time.monotonic() + LIMIT_S
            host = {"host": "h", "machine": "m", "devices": [], "absent": {}, "build": {"revision": "r"}}
            wire.send(host=host, parts=[], left_s=LIMIT_S)
            wire.receive(deadline)
            wire.send(start="throughput --help")
            self.assertEqual(wire.receive(deadline), {"ports": []})
            wire.send(stop=True)
            self.assertIn("no such service", wire.receive(deadline)["ending"]["output"])
            connection.sendall(HEADER.pack(2, bytes(32)) + b"{}")
            self.assertRaises(PeerLost, wire.receive, deadline)
        self.assertIn("changed on its way", self.ends(listener, 3, "far"))
        self.assertFalse((self.folder / "ran").exists())

    def test_a_lost_peer_leaves_the_steps_that_need_none(self) -> None:
        listener, port = self.listen(self.programs_with(throughput="echo $$ >pid; exec sleep 600"))
        dialler = self.start(f"--connect 127.0.0.1:{port} --key-file key --only failover")
        pid = self.pid_in("pid")
        listener.kill()
        self.ends(dialler, 3)
        names = ("failover/tcp+tcp/tcp silent", "peer", "doctor")
        self.assertEqual([self.steps()[name]["outcome"] for name in names],
                         ["unfinished", "unfinished", "passed"])
        self.assert_gone(pid)


class Bundle(RunTest):
    def unpacked(self, *names: str) -> Path:
        paths = {name: self.listed["programs"][name] for name in ("survey", *names)}
        (self.folder / "programs.json").write_text(json.dumps(self.listed | {"programs": paths}))
        self.ends(self.start(f"--bundle --programs {self.folder}"), 0)
        shutil.rmtree(self.folder / "headrace-qualify")
        with tarfile.open(self.folder / "headrace-qualify.tar.gz") as archive:
            archive.extractall(self.folder / "another place")
        return self.folder / "another place/headrace-qualify"

    def test_the_gpu_part_runs_from_another_place_with_no_other_program(self) -> None:
        stand_in = BUILD / "tests/cuda/stand-in"
        if not (stand_in / "libcuda.so.1").exists():
            self.skipTest("the stand-in for the CUDA driver is not built")
        bundle = self.unpacked("throughput")
        self.assertTrue((bundle / programs.SPARES / "liburing.so.2").exists())
        tools = self.folder / "tools"
        tools.mkdir()
        for name in ("dirname", "readlink"):
            (tools / name).symlink_to(str(shutil.which(name)))
        (tools / "python3").symlink_to(sys.executable)
        variables = {"PATH": str(tools), "LD_LIBRARY_PATH": str(stand_in), "CUDA_VISIBLE_DEVICES": "0,1"}
        self.ends(self.start("--only gpu", command=[bundle / "qualify"], variables=variables), 0)
        step = self.steps()["gpu/shm/verified messages"]
        self.assertIn("gpu 0 (stand-in)", step["ran_on"])
        self.assertTrue(step["figures"][-1]["gpu_routes"])
        self.assertEqual(self.steps()["gpu/cases"]["reason"], "this build has no cuda_tests")
        self.assertEqual(self.report()["hosts"][0]["build"], programs.load(BUILD / "qualify").build)

    def test_a_spare_serves_only_where_the_host_has_no_library(self) -> None:
        bundle = self.unpacked()
        # The survey and the spare are made to use a name that no host has.
        for file in (bundle / "bin/survey", bundle / programs.SPARES / "libstdc++.so.6"):
            file.write_bytes(file.read_bytes().replace(b"libstdc++.so.6", b"libspare1.so.6"))
        output = self.ends(self.start("--only streams", command=[bundle / "qualify"]), 2)
        self.assertIn("lacks libspare1.so.6", output)
        file.rename(file.with_name("libspare1.so.6"))
        output = self.ends(self.start("--only streams", command=[bundle / "qualify"]), 77)
        self.assertIn("cannot give them: libspare1.so.6\n", output)


if __name__ == "__main__":
    unittest.main()
