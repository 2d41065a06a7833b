"""Lightning, with nothing changed but the loader's class."""
import logging

from support import ClientCase, Samples, StreamOfSamples, as_lists, column

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

from headrace import DataLoader

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.fabric").setLevel(logging.ERROR)


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.trained = []
        self.validated = []

    def training_step(self, batch):
        self.trained.append({**as_lists(batch), "epoch": [self.current_epoch]})
        return self.layer(batch["noise"]).square().mean()

    def validation_step(self, batch):
        self.validated.append(as_lists(batch))

    def predict_step(self, batch):
        return as_lists(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class SizedStream(StreamOfSamples):
    def __len__(self):
        return len(self.samples)


class LightningCase(ClientCase):
    validation = None

    def trainer(self, ranks=1, **options):
        if ranks > 1:
            options["strategy"] = DDPStrategy(cluster_environment=TorchElasticEnvironment())
        return lightning.Trainer(**{"max_epochs": 3, "enable_checkpointing": "callbacks" in options,
                                    **options},
                                 accelerator="cpu", devices=ranks, logger=False, enable_progress_bar=False,
                                 enable_model_summary=False, default_root_dir=self.directory)

    def fit(self, make_loader, ckpt_path=None, **options):
        lightning.seed_everything(1, workers=True)
        model = Recorder()
        self.trainer(**options).fit(model, make_loader(), self.validation, ckpt_path=ckpt_path)
        return model.trained


class OneRank(LightningCase):
    def test_fit_validate_and_predict_see_what_torch_gives(self):
        def run(loader_class, persistent):
            lightning.seed_everything(1)
            model, trainer = Recorder(), self.trainer(max_epochs=2)
            training, other = (loader_class(Samples(), 4, shuffle, num_workers=2,
                                            persistent_workers=persistent)
                               for shuffle in (True, False))
            trainer.fit(model, training, other)
            trainer.validate(model, other, verbose=False)
            return model.trained + model.validated + trainer.predict(model, other)

        for persistent in (False, True):
            with self.subTest(persistent_workers=persistent):
                expected, actual = (run(each, persistent)
                                    for each in (torch.utils.data.DataLoader, DataLoader))
                self.assertEqual(column(actual, "index"), column(expected, "index"))
                self.assert_on_headrace(actual)
                self.assert_on_headrace(expected, False)

    def test_a_loader_that_is_rebuilt_keeps_its_arguments(self):
        class WithHook(Recorder):
            def predict_dataloader(self):
                return DataLoader(Samples(), batch_size=4, num_workers=1, batch_timeout=77)

        for loader in (None, DataLoader(Samples(), 4, num_workers=1, batch_timeout=77)):
            trainer = self.trainer()
            self.assert_on_headrace(trainer.predict(WithHook(), loader))
            self.assertIsNot(trainer.predict_dataloaders, loader)
            self.assertEqual(trainer.predict_dataloaders.batch_timeout, 77)


class Resuming(LightningCase):
    """An epoch has six steps. Lightning saves no global generator, so the loader has one of its own."""

    def shuffled(self, **options):
        return lambda: DataLoader(Samples(), 4, True, num_workers=2,
                                  generator=torch.Generator().manual_seed(5),
                                  **options)

    def stream(self):
        return DataLoader(SizedStream(), 4, num_workers=2, generator=torch.Generator().manual_seed(5))

    def whole_and_resumed(self, make_loader, step, **when):
        """The steps after `step` of a whole run, and those of a run that resumes there."""
        saving = ModelCheckpoint(self.directory, "{step}", save_top_k=-1, enable_version_counter=False,
                                 **when)
        whole = self.fit(make_loader, callbacks=[saving])
        return whole[step:], self.fit(make_loader, self.directory / f"step={step}.ckpt")

    def assert_resumes(self, step, **when):
        for name, make_loader in (("shuffled", self.shuffled()), ("stream", self.stream),
                                  ("persistent", self.shuffled(persistent_workers=True))):
            with self.subTest(name):
                expected, actual = self.whole_and_resumed(make_loader, step, **when)
                self.assertEqual(column(actual, "epoch"), column(expected, "epoch"))
                self.assertEqual(actual, expected)
                self.assert_on_headrace(actual)

    def test_in_the_middle_of_an_epoch(self):
        self.assert_resumes(8, every_n_train_steps=4)

    def test_at_the_last_step_of_an_epoch(self):
        """Lightning has not waited for StopIteration, and reads the next epoch from the resumed iterator."""
        self.assert_resumes(6, every_n_train_steps=6)

    def test_after_the_validation_that_ends_an_epoch(self):
        """Lightning leaves the resumed iterator unread, and makes another."""
        self.validation = torch.utils.data.DataLoader(Samples(1))
        self.assert_resumes(6, save_on_train_epoch_end=False)

    def test_at_the_end_of_an_epoch(self):
        """Lightning loads no loader's state from such a checkpoint, so it goes on as with torch's loader."""
        expected, actual = (self.whole_and_resumed(lambda: each(Samples(), 4, True, num_workers=1), 6)[1]
                            for each in (torch.utils.data.DataLoader, DataLoader))
        self.assertEqual(column(actual, "epoch"), [1] * 6 + [2] * 6)
        self.assertEqual(column(actual, "index"), column(expected, "index"))
        self.assert_on_headrace(actual)


class TwoRanks(LightningCase):
    def test_the_injected_sampler_shards_and_resumes(self):
        def main(rank):
            def fit(loader_class, **options):
                return self.fit(lambda: loader_class(Samples(), 2, True, num_workers=1), ranks=2, **options)

            saving = ModelCheckpoint(self.directory, "{step}", save_top_k=-1, every_n_train_steps=8)
            return (fit(torch.utils.data.DataLoader), fit(DataLoader, callbacks=[saving]),
                    fit(DataLoader, ckpt_path=self.directory / "step=8.ckpt"))

        ranks = self.in_processes(main, 2)
        for stock, ours, resumed in ranks:
            self.assert_on_headrace(ours + resumed)
            self.assertEqual(column(ours, "index"), column(stock, "index"))
            self.assertEqual(column(resumed, "index"), column(ours[8:], "index"))
            self.assertEqual(resumed[:4], ours[8:12])
        first_epoch = [batch for _, ours, _ in ranks for batch in ours[:6]]
        self.assertEqual(sorted(column(first_epoch, "index")), list(range(24)))
        self.assertEqual(len(set(column(first_epoch, "noise"))), 24, "the ranks share their augmentation")
