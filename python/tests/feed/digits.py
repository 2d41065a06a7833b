"""The training data, and the function that makes a batch of it.

scikit-learn's digits are a copy of the test set of UCI's Optical Recognition of Handwritten Digits, by
E. Alpaydin and C. Kaynak: 1,797 images of 8 by 8 pixels, each pixel from 0 to 16.
"""
from typing import Any

import numpy
from sklearn.datasets import load_digits

from headrace_feed import BatchId, Permutation

NAME = "digits, noise 1"
BATCH_SIZE = 32
BATCHES = 48
TRAINING = BATCH_SIZE * BATCHES


class Digits:
    def __init__(self) -> None:
        images, self.labels = load_digits(return_X_y=True)
        self.images = (images / 16).astype(numpy.float32)

    def batch(self, id: BatchId) -> dict[str, Any]:
        """The shuffle and the noise depend on the id alone, so every worker gives the same bits."""
        start = id.index * BATCH_SIZE
        samples = Permutation(TRAINING, id.seed, id.epoch)[start:start + BATCH_SIZE]
        images = self.images[samples]
        random = numpy.random.default_rng([id.seed, id.epoch, id.index])
        noise = random.standard_normal(images.shape, numpy.float32) / 16
        return {"images": images + noise, "labels": self.labels[samples]}

    def held_out(self) -> dict[str, Any]:
        return {"images": self.images[TRAINING:], "labels": self.labels[TRAINING:]}
