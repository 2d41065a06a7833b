"""The tools on RDMA. tests/rdma/run finds each class a machine that suits it."""
import json
import os
import unittest

from tools_test import MIB, TOOLS, Row, ToolTest

TO = os.environ.get("HEADRACE_RDMA_TO", "127.0.0.1")
FROM = os.environ.get("HEADRACE_RDMA_FROM", TO)


def transports(row: Row) -> list[str]:
    return [rail["transport"] for rail in row["rails"]]


class WithDevice(ToolTest):
    def across(self, listening: str, connecting: str) -> list[Row]:
        listener = self.start(f"{listening} --json --trust-network --listen {TO}:0")
        address = self.next_row(listener)["listening"]
        rows = self.rows(f"{connecting} --connect {address} --bind {FROM} --verify")
        self.succeeds(listener)
        return rows

    def test_large_messages_are_verified_and_never_copied(self) -> None:
        for tool in TOOLS:
            with self.subTest(tool=tool):
                command = f"{tool} --transport rdma"
                small, large = self.across(command, f"{command} --size 8,1M")
                for row in (small, large):
                    self.assertIs(row["verified"], True)
                    self.assertEqual(transports(row), ["rdma"])
                    self.assertGreater(row["messages"], 0)
                self.assertEqual(large["rails"][0]["bytes"], large["messages"] * MIB)
                self.assertEqual(large["bytes_copied"], 0)

    def test_direct_lists_are_verified_and_never_copied(self) -> None:
        for op in ("write", "read"):
            with self.subTest(op=op):
                command = "throughput --transport rdma"
                row, = self.across(command, f"{command} --op {op} --direct --piece 16K --size 1M")
                self.assertEqual((row["direct"], row["verified"], row["bytes_copied"]), (True, True, 0))
                self.assertGreater(row["messages"], 0)

    def test_auto_takes_both_rails_when_the_peer_has_no_shm(self) -> None:
        row, = self.across("pingpong --transport rdma+tcp", "pingpong --transport auto --size 1M")
        self.assertEqual(transports(row), ["rdma", "tcp"])

    def test_both_ends_need_no_address(self) -> None:
        row, = self.rows("pingpong --transport rdma --verify --size 1M")
        self.assertEqual((transports(row), row["bytes_copied"]), (["rdma"], 0))

    def test_the_feed_runs_on_it(self) -> None:
        command = "feed --json --transport rdma --scenario faults --batches 300"
        self.assertEqual(json.loads(self.succeeds(self.start(command)))["batches"], 300)


class WithoutDevice(ToolTest):
    def test_rdma_fails_in_one_line(self) -> None:
        for tool in TOOLS:
            self.fails(self.start(f"{tool} --transport rdma"), "there is no RDMA device")

    def test_rdma_and_tcp_runs_on_tcp_and_says_why(self) -> None:
        for tool in TOOLS:
            row, = self.rows(f"{tool} --transport rdma+tcp --verify --size 1M")
            self.assertEqual(transports(row), ["tcp"])
            reasons = {fallback["what"]: fallback["reason"] for fallback in row["fallbacks"]}
            self.assertIn("there is no RDMA device", reasons["rdma"])


if __name__ == "__main__":
    unittest.main()
