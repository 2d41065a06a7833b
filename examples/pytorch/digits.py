"""The training data. `Digits` is also the factory for a remote worker: `headrace worker digits:Digits`.

scikit-learn's digits are a copy of the test set of UCI's Optical Recognition of Handwritten Digits, by
E. Alpaydin and C. Kaynak: 1,797 images of 8 by 8 pixels, each pixel from 0 to 16.
"""
import torch
from sklearn.datasets import load_digits
from torch.utils.data import Dataset

TRAINING = 1536

Sample = tuple[torch.Tensor, torch.Tensor]


class Digits(Dataset[Sample]):  # type: ignore[misc]
    """The first 1,536 images, with noise added. The rest are held out."""

    def __init__(self) -> None:
        images, labels = load_digits(return_X_y=True)
        self.images = torch.tensor(images / 16, dtype=torch.float32)
        self.labels = torch.tensor(labels)

    def __len__(self) -> int:
        return TRAINING

    def __getitem__(self, index: int) -> Sample:
        return self.images[index] + torch.randn(64) / 16, self.labels[index]

    def held_out(self) -> Sample:
        return self.images[TRAINING:], self.labels[TRAINING:]
