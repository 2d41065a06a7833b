"""Real training, with dropout and augmentation, ends in the same weights whatever happens to the workers."""
import os
import random
import signal

import numpy
import torch
from sklearn.datasets import load_digits

from headrace import DataLoader
from support import LoaderCase, saved, seed_all

EPOCHS = 20
TRAINING = 768


class Digits(torch.utils.data.Dataset):
    def __init__(self):
        images, labels = load_digits(return_X_y=True)
        self.images = torch.tensor(images / 16, dtype=torch.float32)
        self.labels = torch.tensor(labels)

    def __len__(self):
        return TRAINING

    def __getitem__(self, index):
        noise = numpy.random.normal(0, 0.05) + torch.randn(64) / 16
        image = self.images[index] * random.uniform(0.8, 1.2) + noise
        return image, self.labels[index], os.getpid()


class Run:
    def __init__(self, dataset, seed=0, **options):
        seed_all(seed)
        self.model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Dropout(0.2),
                                         torch.nn.Linear(64, 10))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.loader = DataLoader(dataset, 32, shuffle=True, **options)

    def steps(self, epochs):
        """Trains, and gives the epoch, the step and the pid of the batch's maker after each step."""
        for epoch in epochs:
            for step, (images, labels, pids) in enumerate(self.loader):
                self.optimizer.zero_grad()
                torch.nn.functional.cross_entropy(self.model(images), labels).backward()
                self.optimizer.step()
                yield epoch, step, int(pids[0])

    def parts(self):
        return self.model, self.optimizer, self.loader

    def bits(self):
        return [weights.numpy().tobytes() for weights in self.model.state_dict().values()]


class Training(LoaderCase):
    @classmethod
    def setUpClass(cls):
        cls.digits = Digits()
        cls.reference = Run(cls.digits)
        list(cls.reference.steps(range(EPOCHS)))

    def test_the_model_learns(self):
        guesses = self.reference.model.eval()(self.digits.images[TRAINING:]).argmax(1)
        self.assertGreater((guesses == self.digits.labels[TRAINING:]).float().mean(), 0.8)

    def test_a_worker_killed_in_each_epoch_changes_no_bit(self):
        run = Run(self.digits, num_workers=2)
        killed = set()
        for epoch, step, pid in run.steps(range(EPOCHS)):
            if step == epoch // 2:
                os.kill(pid, signal.SIGKILL)
                killed.add(pid)
        self.assertEqual(len(killed), EPOCHS)
        self.assertEqual(run.bits(), self.reference.bits())

    def test_resuming_mid_epoch_with_other_workers_changes_no_bit(self):
        run = Run(self.digits, num_workers=2)
        next(None for epoch, step, _ in run.steps(range(EPOCHS)) if (epoch, step) == (2, 17))
        states, generator = saved(([part.state_dict() for part in run.parts()], torch.get_rng_state()))

        resumed = Run(self.digits, seed=1)
        for part, state in zip(resumed.parts(), states):
            part.load_state_dict(state)
        torch.set_rng_state(generator)
        list(resumed.steps(range(2, EPOCHS)))
        self.assertEqual(resumed.bits(), self.reference.bits())
