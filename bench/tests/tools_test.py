"""Runs the tools as a user would. Nothing here asserts a speed. PROGRAM_DIR names where they are."""
import json
import os
import pty
import signal
import socket
import subprocess
import tempfile
import time
import unittest
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

PROGRAMS = Path(os.environ["PROGRAM_DIR"])
TOOLS = ("pingpong", "throughput")
OPERATIONS = ("send", "write", "read")
LIMIT_S = 60
MIB = 1 << 20
# Prints its first row at once and then keeps going, for tests that interrupt a run.
LONG_SWEEP = "--json --seconds 0.05 --size " + ",".join(["8", "1M"] * 200)

Row = dict[str, Any]


class ToolTest(unittest.TestCase):
    def start(self, command: str) -> subprocess.Popen[str]:
        tool, *flags = command.split()
        process = subprocess.Popen([PROGRAMS / tool, *flags], text=True,
                                   stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.kill)
        return process

    def succeeds(self, process: subprocess.Popen[str]) -> str:
        out, errors = process.communicate(timeout=LIMIT_S)
        self.assertEqual((process.returncode, errors), (0, ""))
        return out

    def fails(self, process: subprocess.Popen[str], cause: str) -> None:
        _, errors = process.communicate(timeout=LIMIT_S)
        self.assertEqual(process.returncode, 1, errors)
        self.assertEqual(len(errors.splitlines()), 1, errors)
        self.assertRegex(errors, cause)

    def rows(self, command: str, seconds: float = 0.05) -> list[Row]:
        out = self.succeeds(self.start(f"{command} --json --seconds {seconds}"))
        return [json.loads(line) for line in out.splitlines()]

    def next_row(self, process: subprocess.Popen[str]) -> Row:
        assert process.stdout
        row: Row = json.loads(process.stdout.readline())
        return row

    def listen(self, command: str) -> tuple[subprocess.Popen[str], str]:
        listener = self.start(f"{command} --json --listen 127.0.0.1:0")
        return listener, self.next_row(listener)["listening"]


class Output(ToolTest):
    def test_pingpong_json(self) -> None:
        rows = self.rows("pingpong --transport tcp --size 8,64k,1M")
        self.assertEqual([row["size"] for row in rows], [8, 65536, MIB])
        for row in rows:
            self.assertEqual((row["transport"], row["verified"], row["gpu_routes"]), ("tcp", False, []))
            self.assertTrue(0 < row["p50_us"] <= row["p99_us"] <= row["p999_us"], row)
            self.assertRegex(row["rails"][0]["address"], r"127\.0\.0\.1:\d+")

    def test_throughput_json(self) -> None:
        empty, row = self.rows("throughput --transport shm --size 0,4K")
        self.assertIsNone(empty["sender_cpu_s_per_gb"])
        self.assertGreater(empty["messages_per_s"], 0)
        for key in ("gbit_per_s", "max_stall_ms", "sender_cpu_s_per_gb", "receiver_cpu_s_per_gb"):
            self.assertGreater(row[key], 0, key)
        self.assertAlmostEqual(row["gbit_per_s"] / (row["messages_per_s"] * 4096 * 8e-9), 1, places=5)

    def test_table(self) -> None:
        for tool, heading in zip(TOOLS, ("p50 us", "Gbit/s")):
            lines = self.succeeds(self.start(f"{tool} --size 8,1M --seconds 0.05")).splitlines()
            self.assertIn(heading, lines[0])
            self.assertEqual([line.split()[:2] for line in lines[1:3]], [["8", "B"], ["1", "MiB"]])
            self.assertIn("rail shm", "\n".join(lines[3:]))

    def test_flags_as_people_type_them(self) -> None:
        cpu = min(os.sched_getaffinity(0))
        pair = f"{cpu}-{cpu + 1 if cpu + 1 in os.sched_getaffinity(0) else cpu}"
        for flags in (f"--Transport TCP --TCP-IO=EPoll --Memory Host --seconds 50ms --cpu {pair}",
                      "--transport Tcp --MODE Offload_First --rail-timeout 1S --seconds 0.001MIN"):
            out = self.succeeds(self.start(f"pingpong {flags} --JSON --size 1K"))
            self.assertEqual(json.loads(out)["transport"], "tcp")
        self.assertIn("--working-set", self.succeeds(self.start("pingpong --HELP")))

    def test_help(self) -> None:
        for tool in TOOLS:
            self.assertIn("--working-set", self.succeeds(self.start(f"{tool} --help")))


class Payload(ToolTest):
    def test_verified_and_counted_to_the_byte(self) -> None:
        for tool, path in product(TOOLS, ("shm", "tcp", "tcp --tcp-io epoll")):
            with self.subTest(tool=tool, path=path):
                rows = self.rows(f"{tool} --transport {path} --verify --size 0,1,61,4099,70001,3M")
                self.assertEqual(len(rows), 6)
                for row in rows:
                    self.assertIs(row["verified"], True)
                    self.assertGreater(row["messages"], 0)
                    self.assertEqual([(rail["transport"], rail["bytes"]) for rail in row["rails"]],
                                     [(path[:3], row["messages"] * row["size"])])
                self.assertEqual(rows[0]["bytes_copied"], 0)

    def test_shared_memory_copies_a_large_message_once(self) -> None:
        for tool in TOOLS:
            row, = self.rows(f"{tool} --transport shm --size 1M")
            self.assertEqual(row["bytes_copied"], row["messages"] * MIB)

    def test_pinned_memory_and_a_working_set(self) -> None:
        cpu = min(os.sched_getaffinity(0))
        for tool, flags in product(TOOLS, ("--memory pinned", f"--working-set 20M --cpu {cpu}")):
            with self.subTest(tool=tool, flags=flags):
                self.assertEqual(len(self.rows(f"{tool} --transport tcp --verify --size 100,1M {flags}")), 2)


class Operations(ToolTest):
    """The flags that choose how `throughput` moves a message."""

    def carried(self, flags: str, sizes: list[int]) -> list[Row]:
        """Runs these sizes, and checks that the rails carried exactly the messages that were counted."""
        rows = self.rows(f"throughput {flags} --size {','.join(map(str, sizes))}", seconds=0.01)
        self.assertEqual([row["size"] for row in rows], sizes)
        for row in rows:
            self.assertGreater(row["messages"], 0)
            self.assertGreater(row["max_stall_ms"], 0)
            self.assertEqual(row["verified"], "--verify" in flags)
            self.assertEqual(sum(rail["bytes"] for rail in row["rails"]), row["messages"] * row["size"])
        return rows

    def test_each_operation_whole_and_in_pieces(self) -> None:
        for op, transport, piece, verify in product(OPERATIONS, ("shm", "tcp"), (0, 1001), ("", "--verify")):
            flags = f"--op {op} --transport {transport} {verify} {f'--piece {piece}' if piece else ''}"
            with self.subTest(flags=flags):
                for row in self.carried(flags, [0, 61, 2002, 300001]):
                    self.assertEqual((row["op"], row["piece"]), (op, piece))

    def test_with_other_flags(self) -> None:
        others = ("--piece 4k --working-set 20M", "--piece 300001 --memory pinned",
                  "--piece 16K --connections 3 --rail-timeout 60s")
        for op, flags in product(OPERATIONS, others):
            with self.subTest(op=op, flags=flags):
                self.carried(f"--op {op.upper()} --transport tcp --verify {flags}", [700001])

    def test_each_operation_on_an_engine(self) -> None:
        transports = ("shm", "tcp --connections 2")
        for op, transport, piece in product(OPERATIONS, transports, ("", "--piece 70001")):
            flags = f"--threads 2 --op {op} --transport {transport} {piece} --rail-timeout 60s --verify"
            with self.subTest(flags=flags):
                for row in self.carried(flags, [61, 5_000_001]):
                    self.assertEqual(row["threads"], 2)

    def test_the_number_of_connections(self) -> None:
        # They open while the run goes on, so a short one may end first.
        process = self.start(f"throughput --connections 3 --rail-timeout 60s {LONG_SWEEP}")
        assert process.stdout
        self.assertIn(3, (json.loads(line)["rails"][0]["connections"] for line in process.stdout))

    def test_each_end_chooses_its_threads(self) -> None:
        for op, at_listener, at_connector in (("send", "", "--threads 2"), ("write", "--threads 2", ""),
                                              ("read", "--threads 2", "--threads 3 --idle-channels 2")):
            with self.subTest(op=op):
                listener, address = self.listen(f"throughput {at_listener}")
                self.carried(f"--connect {address} --op {op} {at_connector} --verify", [5_000_001])
                self.assertEqual(self.succeeds(listener), "")

    def test_the_connecting_end_sets_the_operation(self) -> None:
        for op, at_listener in (("write", ""), ("read", "--op read --piece 3")):
            listener, address = self.listen(f"throughput {at_listener}")
            self.carried(f"--connect {address} --op {op} --piece 3 --verify", [100, 5000])
            self.assertEqual(self.succeeds(listener), "")

    def test_a_window_that_cannot_be_direct_is_not_measured_as_one(self) -> None:
        listener, address = self.listen("throughput")
        self.assertEqual(self.start(f"throughput --connect {address} --op write --direct").wait(LIMIT_S), 1)
        self.fails(listener, "--direct cannot be had: it needs an Rdma rail")

    def test_the_listeners_flags_are_not_dropped(self) -> None:
        for flag, value in (("--op", "read"), ("--piece", "8K")):
            listener, address = self.listen(f"throughput {flag} {value}")
            self.fails(self.start(f"throughput --connect {address} --op write"), "the other end stopped")
            self.fails(listener, f"the same {flag} is needed")

    def test_progress_goes_on_while_the_owner_stalls(self) -> None:
        for flags in ("--op write", "--op read --threads 2"):
            listener, address = self.listen("throughput --transport tcp")
            connector = self.start(f"throughput --connect {address} {flags} --piece 64K --size 1M "
                                   "--seconds 60 --progress 0.02 --json")
            assert connector.stderr
            connector.stderr.readline()
            listener.send_signal(signal.SIGSTOP)
            self.assertTrue(any(json.loads(line)["rails"][0]["bytes"] == 0 for line in connector.stderr))
            listener.kill()
            self.assertEqual(connector.wait(LIMIT_S), 1)

    def test_bad_values(self) -> None:
        causes = {
            "--op put": "--op takes send, write or read",
            "--direct": "--direct needs --op write or --op read",
            "--piece 0": "--piece takes a size of 1 byte or more",
            "--piece -4K": "--piece",
            "--piece small": "--piece.*small",
            "--piece 1 --size 1G": "--piece 1 cuts 1073741824 bytes into more than 16777216 pieces",
            "--piece 8 --working-set 1G": "more than 16777216 pieces",
            "--connections 0": "--connections takes 1 to 64",
            "--connections 65": "--connections takes 1 to 64",
            "--connections 2 --transport shm": "--connections goes with a --transport that has tcp",
            "--threads 0": "--threads takes 1 to 64",
            "--threads 65": "--threads takes 1 to 64",
            "--threads two": "--threads",
            "--threads 2 --transport pigeon": "pigeon is unknown",
            "--connections -1": "--connections",
        }
        for flags, cause in causes.items():
            with self.subTest(flags=flags):
                self.fails(self.start(f"throughput {flags}"), cause)


class SeparateEnds(ToolTest):
    def test_the_listener_serves_one_run(self) -> None:
        for tool, transport in product(TOOLS, ("tcp", "auto")):
            listener, address = self.listen(f"{tool} --transport {transport}")
            rows = self.rows(f"{tool} --transport {transport} --connect {address} --size 8,1M --verify")
            self.assertEqual([row["size"] for row in rows], [8, MIB])
            self.assertEqual(self.succeeds(listener), "")

    def test_a_fallback_is_reported(self) -> None:
        listener, address = self.listen("pingpong --transport tcp")
        row, = self.rows(f"pingpong --transport auto --connect {address} --size 8 --bind 127.0.0.2")
        self.assertEqual(row["rails"][0]["transport"], "tcp")
        self.assertIn("shm", [fallback["what"] for fallback in row["fallbacks"]])
        self.succeeds(listener)

    def test_either_end_fails_when_the_other_is_killed(self) -> None:
        for tool, transport, victim in product(TOOLS, ("tcp", "shm"), (0, 1)):
            with self.subTest(tool=tool, transport=transport, victim=victim):
                command = f"{tool} --transport {transport}"
                listener, address = self.listen(command)
                ends = [listener, self.start(f"{command} --connect {address} {LONG_SWEEP}")]
                self.next_row(ends[1])
                ends[victim].kill()
                self.fails(ends[1 - victim], r"127\.0\.0\.1")

    def test_different_tools_refuse_each_other(self) -> None:
        for op in ("send", "write"):
            listener, address = self.listen("pingpong")
            self.fails(self.start(f"throughput --op {op} --connect {address}"), "the other end stopped")
            self.fails(listener, "not pingpong")


class Rails(ToolTest):
    TWO = "--transport tcp --rails 2 --size 1M"

    def test_two_addresses_at_each_end(self) -> None:
        for tool in TOOLS:
            listener = self.start(f"{tool} --transport tcp --json --listen 127.0.0.1:0,127.0.0.2:0")
            addresses = self.next_row(listener)["listening"]
            row, = self.rows(f"{tool} --transport tcp --connect {addresses} --bind 127.0.0.3,127.0.0.4 "
                             "--rail-timeout 10s --size 3M --verify")
            self.assertEqual([rail["address"] for rail in row["rails"]], addresses.split(","))
            self.assertEqual(sum(rail["bytes"] for rail in row["rails"]), row["messages"] * row["size"])
            for rail in row["rails"]:
                self.assertIn(rail["state"], ("active", "standby"))
                self.assertEqual(rail["failovers"], 0)
            self.succeeds(listener)

    def test_a_lone_rail_that_may_be_replaced(self) -> None:
        for tool in TOOLS:
            rows = self.rows(f"{tool} --transport tcp --reconnect --verify --size 8,1M")
            self.assertEqual([(row["verified"], len(row["rails"])) for row in rows], [(True, 1)] * 2)

    def test_shares_decide_the_split(self) -> None:
        # A run that stalls may move too few messages to split.
        command = f"throughput {self.TWO} --rail-timeout 10s --mode weighted --shares 3,1"
        row = next(row for _ in range(20) for row in self.rows(command) if row["messages"] >= 20)
        self.assertAlmostEqual(row["rails"][0]["bytes"] / (row["messages"] * MIB), 0.75, delta=0.1)
        row, = self.rows(f"throughput {self.TWO} --rail-timeout 10000ms --shares 0,1")
        self.assertEqual([(rail["state"], rail["bytes"]) for rail in row["rails"]],
                         [("standby", 0), ("active", row["messages"] * MIB)])

    def test_spellings(self) -> None:
        for flags in ("--mode fastest", "--mode offload-first --cpu-budget 25%", "--cpu-budget 0.5",
                      "--mode offload_first --cpu-budget 100%", "--progress 0"):
            with self.subTest(flags=flags):
                self.assertGreater(self.rows(f"throughput {self.TWO} {flags}")[0]["messages"], 0)

    def test_progress_as_json(self) -> None:
        began = time.monotonic()
        process = self.start(f"throughput {self.TWO} --json --seconds 0.3 --progress 0.02")
        out, errors = process.communicate(timeout=LIMIT_S)
        self.assertEqual(process.returncode, 0, errors)
        lines = [json.loads(line) for line in errors.splitlines()]
        self.assertTrue(began < lines[0]["monotonic_s"] <= lines[-1]["monotonic_s"] < time.monotonic())
        self.assertAlmostEqual(sum(line["interval_s"] for line in lines), lines[-1]["elapsed_s"], places=3)
        for index, rail in enumerate(json.loads(out)["rails"]):
            self.assertLessEqual(sum(line["rails"][index]["bytes"] for line in lines), rail["bytes"])
        for line in lines:
            for rail in line["rails"]:
                self.assertAlmostEqual(rail["gbit_per_s"], rail["bytes"] * 8e-9 / line["interval_s"], 1)

    def test_progress_goes_on_during_a_stall(self) -> None:
        listener, address = self.listen("throughput --transport tcp")
        sender = self.start(f"throughput --connect {address} --size 1M --seconds 30 --progress 0.02 --json")
        assert sender.stderr
        sender.stderr.readline()
        listener.send_signal(signal.SIGSTOP)
        self.assertTrue(any(json.loads(line)["rails"][0]["bytes"] == 0 for line in sender.stderr))

    def test_progress_unasked_needs_a_terminal_and_a_split(self) -> None:
        for flags, shown in (("--rails 2", True), ("--rails 1", False), ("--progress", True)):
            with self.subTest(flags=flags):
                screen, terminal = pty.openpty()
                self.addCleanup(os.close, screen)
                self.addCleanup(os.close, terminal)
                subprocess.run([PROGRAMS / "throughput", *f"{flags} --transport tcp --size 1M".split()],
                               stdout=terminal, stderr=terminal, check=True, timeout=LIMIT_S)
                text = os.read(screen, 4096).decode()
                self.assertEqual(" s | tcp 127.0.0.1:" in text, shown, text)


class Keys(ToolTest):
    def key_file(self, content: bytes) -> str:
        file = tempfile.NamedTemporaryFile()
        self.addCleanup(file.close)
        file.write(content)
        file.flush()
        return file.name

    def test_a_wrong_key_is_named_at_both_ends_and_the_right_one_still_runs(self) -> None:
        unix, windows, other = map(self.key_file, (b"a" * 32 + b"\n", b"a" * 32 + b"\r\n", b"b" * 32))
        listener, address = self.listen(f"throughput --transport tcp --key-file {unix}")
        dial = f"throughput --transport tcp --size 1M --verify --connect {address} --key-file"
        self.fails(self.start(f"{dial} {other}"), "its key is not this end's")
        assert listener.stderr
        self.assertRegex(listener.stderr.readline(), "refused .*its key is not this end's")
        self.assertIs(self.rows(f"{dial} {windows}")[0]["verified"], True)
        self.succeeds(listener)


class Flows(ToolTest):
    def test_urgent(self) -> None:
        for path in ("shm", "tcp --rails 2"):
            with self.subTest(path=path):
                out = self.succeeds(self.start(f"flows urgent --transport {path} --seconds 0.3 --json"))
                row = json.loads(out)
                self.assertIs(row["verified"], True)
                self.assertGreater(row["messages"], 0)
                self.assertTrue(0 < row["one_way_p50_us"] <= row["one_way_p99_us"], row)
                self.assertLessEqual(row["one_way_p99_us"], row["round_trip_p99_us"])

    def test_weights_at_either_end(self) -> None:
        for case in ("weights", "receive-weights"):
            listener, address = self.listen("flows --transport tcp")
            rows = self.rows(f"flows {case} --transport tcp --connect {address} --size 70001,1M")
            self.assertEqual([row["size"] for row in rows], [70001, MIB])
            for row in rows:
                carried = sum(rail["bytes"] for rail in row["rails"])  # with the ends' own few bytes
                self.assertIn(carried - row["messages"] * row["size"], range(100))
                both = row["heavy_gbit_per_s"] + row["light_gbit_per_s"]
                self.assertAlmostEqual(both, row["gbit_per_s"], places=4)
            self.assertEqual(self.succeeds(listener), "")

    def test_a_case_is_needed(self) -> None:
        for command in ("flows", "flows fair"):
            self.fails(self.start(command), "cases")

    def test_cuda_is_refused(self) -> None:
        self.fails(self.start("flows urgent --memory cuda"), "is for pingpong and throughput")


class Failures(ToolTest):
    def test_bad_flags(self) -> None:
        causes = {
            "--transport pigeon": "pigeon is unknown",
            "--dpdk-mtu 1500": "--dpdk-mtu goes with --transport dpdk",
            "--transport dpdk --dpdk-mtu -1": "--dpdk-mtu",
            "--transport dpdk --dpdk-congestion reno": "swift or cubic",
            "--transport dpdk --dpdk-address 192.0.2.1/24": "goes with --dpdk-device",
            "--transport dpdk --dpdk-gateway 192.0.2.9": "goes with --dpdk-device",
            "--transport dpdk --dpdk-device net_null0": "needs --dpdk-address",
            "--transport dpdk --dpdk-device net_null0 --dpdk-address 192.0.2.1/24": "--listen or --connect",
            "--memory cuda --device -1": "--device",
            "--device 1": "goes with --memory cuda",
            "--key-file /no/such/key": "cannot open the key file",
            "--key-file /dev/null": "16 to 4096",
            "--memory tape": "--memory",
            "--tcp-io select": "--tcp-io",
            "--size 8,lots": "--size.*lots",
            "--size 8,": "--size",
            "--size 2000G": "--size",
            "--working-set -1": "--working-set",
            "--seconds 0": "--seconds",
            "--seconds nan": "--seconds",
            "--seconds 5parsecs": "--seconds.*100ms",
            "--seconds 25h": "--seconds",
            "--cpu 0-2": "--cpu",
            "--cpu 1-0": "--cpu",
            "--cpu 0-": "--cpu",
            "--cpu 99998-99999": "core 9999",
            "--cpu 0,0,0": "--cpu",
            "--cpu 99999": "core 99999",
            f"--cpu {min(os.sched_getaffinity(0))},99999": "core 99999",
            "--listen nonsense": "nonsense",
            "--listen 127.0.0.1:0 --connect 127.0.0.1:1": "excludes",
            "--rails 5": "--rails",
            "--rails 2 --connect 127.0.0.1:1": "excludes",
            "--mode quick": "--mode",
            "--cpu-budget 25": "--cpu-budget",
            "--cpu-budget nan": "--cpu-budget",
            "--mode fastest --cpu-budget 0": "goes with --mode offload_first",
            "--shares 3,": "--shares",
            "--shares 3,-1": "--shares",
            "--mode fastest --shares 3,1": "goes with --mode weighted",
            "--rail-timeout 80": "--rail-timeout.*unit",
            "--rail-timeout 0ms": "--rail-timeout",
            "--progress 1e-9": "--progress",
            "--frobnicate": "--frobnicate",
        }
        for tool, (flags, cause) in product(TOOLS, causes.items()):
            with self.subTest(tool=tool, flags=flags):
                self.fails(self.start(f"{tool} {flags}"), cause)

    def test_a_port_that_refuses_or_is_taken(self) -> None:
        with socket.socket() as holder:
            holder.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{holder.getsockname()[1]}"
            self.fails(self.start(f"pingpong --connect {address}"), "refused")
            holder.listen()
            self.fails(self.start(f"pingpong --listen {address}"), "in use")

    def test_the_second_process_is_killed(self) -> None:
        both = self.start(f"throughput {LONG_SWEEP}")
        self.next_row(both)
        child = Path(f"/proc/{both.pid}/task/{both.pid}/children").read_text()
        os.kill(int(child), signal.SIGKILL)
        self.fails(both, "killed by signal 9")


class Cuda(ToolTest):
    """On the stand-in driver, which is in STAND_IN_DIR."""
    NO_DRIVER = "cannot use CUDA memory: there is no CUDA driver"

    def setUp(self) -> None:
        environment = mock.patch.dict(os.environ, LD_LIBRARY_PATH=os.environ["STAND_IN_DIR"])
        environment.start()
        self.addCleanup(environment.stop)
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)

    def hide_the_driver(self) -> None:
        # A file that cannot be loaded ends the search, so this holds on a machine with a real driver too.
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        Path(directory.name, "libcuda.so.1").touch()
        os.environ["LD_LIBRARY_PATH"] = directory.name

    def took(self, row: Row, **routes: str) -> None:
        """All of the payload went by this route at each end named, and none touched a GPU at another."""
        self.assertGreater(row["messages"], 0)
        # One route may have several reasons, as when small messages run out of credit and are announced.
        totals: Counter[tuple[str, str]] = Counter()
        for route in row["gpu_routes"]:
            totals[route["end"], route["route"]] += route["bytes"]
        self.assertEqual(dict(totals), dict.fromkeys(routes.items(), row["messages"] * row["size"]))
        self.assertTrue(all(route["reason"] for route in row["gpu_routes"]), row)

    def test_verified_by_the_expected_route(self) -> None:
        for tool, (transport, route) in product(TOOLS, (("tcp", "staged"), ("shm", "ipc"))):
            with self.subTest(tool=tool, transport=transport):
                rows = self.rows(f"{tool} --transport {transport} --memory cuda --verify "
                                 "--size 0,61,300001,3M")
                self.assertEqual([row["verified"] for row in rows], [True] * 4)
                self.assertEqual(rows[0]["gpu_routes"], [])
                self.took(rows[1], connector="staged", listener="staged")
                for row in rows[2:]:
                    self.took(row, connector=route, listener=route)

    def test_pieces_by_each_operation(self) -> None:
        for op, transport in product(OPERATIONS, ("tcp", "shm", "shm --threads 2")):
            with self.subTest(op=op, transport=transport):
                row, = self.rows(f"throughput --transport {transport} --memory cuda --verify --op {op} "
                                 "--piece 70001 --size 1M", seconds=0.01)
                for end in ("connector", "listener"):
                    routes = [route for route in row["gpu_routes"] if route["end"] == end]
                    self.assertEqual(sum(route["bytes"] for route in routes), row["messages"] * MIB)

    def test_the_table_names_the_route(self) -> None:
        out = self.succeeds(self.start("throughput --transport shm --memory cuda --size 1M --seconds 0.05"))
        for end in ("connector", "listener"):
            self.assertIn(f"GPU route at the {end}: ipc (", out)

    def test_each_end_chooses_its_device(self) -> None:
        listener, address = self.listen("pingpong --transport tcp --device 1")
        row, = self.rows(f"pingpong --transport tcp --connect {address} --memory cuda --verify --size 1M")
        self.took(row, connector="staged", listener="staged")
        self.succeeds(listener)

        listener, address = self.listen("pingpong --device 7")
        self.fails(self.start(f"pingpong --connect {address} --memory cuda"), "the other end stopped")
        self.fails(listener, "no CUDA device 7")
        self.fails(self.start("throughput --memory cuda --device 7"), "no CUDA device 7")

    def test_from_a_host_without_a_driver_into_a_gpu(self) -> None:
        listener, address = self.listen("throughput --memory cuda")
        self.hide_the_driver()
        row, = self.rows(f"throughput --connect {address} --verify --size 1M")
        self.took(row, listener="staged")
        self.succeeds(listener)

    def test_no_driver(self) -> None:
        self.hide_the_driver()
        for tool, end in product(TOOLS, ("", "--listen 127.0.0.1:0")):
            with self.subTest(tool=tool, end=end):
                self.fails(self.start(f"{tool} --memory cuda --verify {end}"), self.NO_DRIVER)


class CudaNotBuilt(ToolTest):
    def test_the_flag_names_the_remedy(self) -> None:
        for tool in TOOLS:
            self.fails(self.start(f"{tool} --memory cuda"), "not in this build; install the headers of CUDA")


class Footprint(ToolTest):
    def test_a_stream_does_not_allocate_per_message(self) -> None:
        for transport in ("tcp", "shm"):
            out = self.succeeds(self.start(f"footprint --transport {transport} --size 64 --json"))
            self.assertLess(json.loads(out)["allocations_per_message"], 0.01, out)


if __name__ == "__main__":
    unittest.main()
