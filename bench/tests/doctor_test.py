"""The doctor, on this machine and on a tighter one."""
import os
import resource
import subprocess
import tempfile
import unittest
from pathlib import Path

DOCTOR = Path(os.environ["PROGRAM_DIR"]) / "doctor"


def examine(descriptors: int | None = None, **environment: str) -> tuple[int, str]:
    def confine() -> None:
        if descriptors:
            resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    done = subprocess.run([DOCTOR], capture_output=True, text=True, timeout=60, preexec_fn=confine,
                          env=os.environ | environment)
    return done.returncode, done.stdout


class Doctor(unittest.TestCase):
    def test_every_subject_has_a_verdict(self) -> None:
        status, out = examine()
        self.assertEqual(status, 0)
        for subject in ("shm", "tcp"):
            self.assertRegex(out, rf"(?m)^{subject} +yes +\w")
        for subject in ("rdma", "fabric", "dpdk", "pinned", "gpu( on shm)?", "cores", "descriptors",
                        "hugepages", "topology"):
            self.assertRegex(out, rf"(?m)^{subject} +(yes|no|few) +\S")

    def test_a_tight_host_gets_remedies(self) -> None:
        status, out = examine(descriptors=64)
        self.assertEqual(status, 0)
        self.assertRegex(out, r"(?m)^descriptors +few .*ulimit -n")
        self.assertRegex(out, r"(?m)^cores +few ")

    def test_with_no_transport_it_fails(self) -> None:
        status, out = examine(descriptors=5)
        self.assertEqual(status, 1)
        self.assertRegex(out, r"(?m)^tcp +no .*ulimit -n")

    @unittest.skipUnless("STAND_IN_DIR" in os.environ, "the CUDA headers are missing")
    def test_a_gpu_is_tried(self) -> None:
        self.assertRegex(examine(LD_LIBRARY_PATH=os.environ["STAND_IN_DIR"])[1], r"(?m)^gpu on shm +yes ")

    @unittest.skipUnless("STAND_IN_DIR" in os.environ, "the CUDA headers are missing")
    def test_a_gpu_is_drawn_where_the_topology_file_puts_it(self) -> None:
        with tempfile.NamedTemporaryFile("w") as file:
            file.write('<cpu numaid="9"><pci busid="ffff:ff:01.0"><pci busid="fffe:10:00.0"/></pci></cpu>')
            file.flush()
            out = examine(LD_LIBRARY_PATH=os.environ["STAND_IN_DIR"], HEADRACE_TOPOLOGY=file.name)[1]
        self.assertRegex(out, r"NUMA node 9\n +`- switch ffff:ff:01.0\n +`- GPU 0 at fffe:10:00.0\n")
        self.assertRegex(out, r"(?m)^ +GPU 0: (staged|direct) ")

    def test_an_unusable_topology_file_is_named(self) -> None:
        status, out = examine(HEADRACE_TOPOLOGY="/no/such.xml")
        self.assertEqual(status, 1)
        self.assertRegex(out, r"(?m)^topology +no .*/no/such.xml.*No such file")


if __name__ == "__main__":
    unittest.main()
