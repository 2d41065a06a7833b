"""The script in examples/pytorch does what its README says."""
import contextlib
import io
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from support import LIMIT_S, LoaderCase

EXAMPLE = Path(__file__).resolve().parents[3] / "examples/pytorch"
sys.path.insert(0, str(EXAMPLE))

import train  # noqa: E402


def run(*arguments):
    """Gives the final weights, and the lines that were printed."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        model = train.main(["--epochs=2", *arguments])
    return [weights.tolist() for weights in model.parameters()], output.getvalue().splitlines()


class Example(LoaderCase):
    @classmethod
    def setUpClass(cls):
        cls.weights, cls.lines = run("--num-workers=0")

    def test_it_learns(self):
        self.assertGreater(float(self.lines[-1].split()[-1]), 0.7)

    def test_it_resumes_in_mid_epoch(self):
        with tempfile.TemporaryDirectory() as directory:
            checkpoint = Path(directory, "digits.pt")
            run("--epochs=1", f"--checkpoint={checkpoint}")
            self.assertEqual(torch.load(checkpoint)["step"], 40)
            self.assertEqual(run(f"--checkpoint={checkpoint}"), (self.weights, self.lines))
            self.assertEqual(run(f"--checkpoint={checkpoint}"), (self.weights, self.lines[1:]))

    def test_its_dataset_is_a_factory_for_remote_workers(self):
        with subprocess.Popen([sys.executable, "-m", "headrace", "worker", "digits:Digits"], cwd=EXAMPLE,
                              stdout=subprocess.PIPE, text=True) as worker:
            try:
                address = re.search(r"127\.0\.0\.1:\d+", worker.stdout.readline())[0]
                self.assertEqual(run("--num-workers=0", f"--workers={address}")[0], self.weights)
            finally:
                worker.terminate()
                worker.wait(LIMIT_S)
