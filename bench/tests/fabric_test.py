"""The tools on libfabric's own providers."""
import unittest

from tools_test import ToolTest


class Tools(ToolTest):
    def test_each_provider_moves_verified_payload(self) -> None:
        for tool, provider in (("pingpong", "tcp"), ("throughput", "shm")):
            rows = self.rows(f"{tool} --transport fabric --fabric-provider {provider} --verify --size 8,1M")
            for row in rows:
                rail, = row["rails"]
                self.assertEqual((rail["transport"], row["verified"]), ("fabric", True))
                self.assertRegex(rail["detail"], f"^{provider}")

    def test_an_engine_runs_beside_tcp(self) -> None:
        row, = self.rows("throughput --transport fabric+tcp --fabric-provider tcp --threads 2 --verify "
                         "--size 4M")
        self.assertEqual({rail["transport"] for rail in row["rails"]}, {"fabric", "tcp"})

    def test_bad_flags_fail_in_one_line(self) -> None:
        self.fails(self.start("pingpong --transport fabric --fabric-provider nonesuch"), "nonesuch")
        self.fails(self.start("pingpong --transport tcp --fabric-provider tcp"), "--transport fabric")


if __name__ == "__main__":
    unittest.main()
