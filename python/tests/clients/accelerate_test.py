"""Accelerate and the Trainer of transformers. The patch is for good, so each run has its own process."""
import inspect
import itertools

from support import ClientCase, Samples, StreamOfSamples, as_lists, column

import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from transformers import Trainer, TrainingArguments, set_seed
from transformers.trainer_callback import PrinterCallback

import headrace
from headrace import DataLoader


def accelerator(**options):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))


def take(loader, count=None):
    return [as_lists(batch) for batch in itertools.islice(loader, count)]


class AccelerateCase(ClientCase):
    def patched(self, main, ranks=1):
        def run(rank):
            headrace.patch_accelerate()
            return main(rank)

        return self.in_processes(run, ranks)

    def assert_like_unpatched(self, main, ranks=1):
        """`main` gives batches. With the patch they have the same samples, but come from headrace."""
        results = self.patched(main, ranks)
        for expected, actual in zip(self.in_processes(main, ranks), results):
            self.assert_on_headrace(expected, False)
            self.assert_on_headrace(actual)
            for name in actual[0].keys() - {"on_headrace", "noise"}:
                self.assertEqual([batch[name] for batch in actual], [batch[name] for batch in expected])
        return results


class Prepare(AccelerateCase):
    def epochs_with_signals(self, rank):
        seen = []
        for dataset, shuffle in ((Samples(22), True), (StreamOfSamples(22), None)):
            runner = accelerator()
            loader = runner.prepare(DataLoader(dataset, 2, shuffle, num_workers=2))
            for each in (loader, loader, skip_first_batches(loader, 2)):
                seen += [{**as_lists(batch), "last": runner.gradient_state.end_of_dataloader}
                         for batch in each]
        return seen

    def test_order_skipping_and_the_end_of_epoch_signal(self):
        [seen] = self.assert_like_unpatched(self.epochs_with_signals)
        self.assertEqual(sum(batch["last"] for batch in seen), 6)

    def test_two_ranks_share_the_samples_out(self):
        first, second = self.assert_like_unpatched(self.epochs_with_signals, 2)
        self.assertEqual(set(column(first[:6] + second[:6], "index")), set(range(22)))

    def test_torchs_loader_becomes_headraces_too(self):
        def main(rank):
            loader = torch.utils.data.DataLoader(Samples(), 4, num_workers=1)
            return take(skip_first_batches(loader, 2)) + take(accelerator().prepare(loader))

        self.assert_like_unpatched(main)

    def test_batches_are_placed_on_the_device(self):
        def main(rank):
            loader = accelerator().prepare(DataLoader(Samples(), 4, num_workers=1))
            loader.device = torch.device("meta")
            return {batch["index"].device.type for batch in loader}, loader.stats().batches

        self.assertEqual(self.patched(main), [({"meta"}, 6)])

    def test_every_argument_of_headrace_is_kept(self):
        own = {"workers": ["127.0.0.1:1"], "device": "cpu", "key_file": "key", "trust_workers": True,
               "dataset_name": "samples", "pool_bytes": 1 << 30, "batch_timeout": 77,
               "snapshot_every_n_steps": 3}
        ours, stock = (inspect.signature(each).parameters
                       for each in (DataLoader, torch.utils.data.DataLoader))
        self.assertEqual(own.keys(), ours.keys() - stock.keys())

        def main(rank):
            headrace.patch_accelerate()
            loader = DataLoader(Samples(), 4, **own)
            wrappers = [accelerator(**options).prepare(loader)
                        for options in ({}, {"use_stateful_dataloader": True}, {"dispatch_batches": True})]
            rebuilt = [each.base_dataloader for each in (*wrappers, skip_first_batches(wrappers[0], 1))]
            return [{name: getattr(each, name) for name in own}
                    for each in (*rebuilt, skip_first_batches(loader, 1))]

        self.assertEqual(self.patched(main), [[own] * 5])


class Stateful(AccelerateCase):
    def assert_resumes(self, ranks):
        def main(rank):
            def prepare(seed):
                set_seed(seed)
                runner = accelerator(use_stateful_dataloader=True)
                return runner, runner.prepare(DataLoader(Samples(), 2, True, num_workers=2))

            runner, loader = prepare(1)
            take(loader)
            iterator = iter(loader)
            take(iterator, 2)
            runner.save_state(self.directory / "middle")
            expected = take(iterator)
            runner.save_state(self.directory / "end")
            expected_next = take(loader)
            runner.wait_for_everyone()

            runner, loader = prepare(2)
            runner.load_state(self.directory / "middle")
            actual = take(loader) + take(loader)
            runner, loader = prepare(2)
            runner.load_state(self.directory / "end")
            return expected + 2 * expected_next, actual + take(loader)

        for expected, actual in self.patched(main, ranks):
            self.assert_on_headrace(actual)
            self.assertEqual(actual, expected)

    def test_save_state_and_load_state(self):
        self.assert_resumes(1)

    def test_save_state_and_load_state_with_two_ranks(self):
        self.assert_resumes(2)

    def test_a_stream_that_rank_0_dispatches(self):
        def main(rank):
            first, second = (accelerator(use_stateful_dataloader=True).prepare(
                DataLoader(StreamOfSamples(), 2, num_workers=2)) for _ in range(2))
            iterator = iter(first)
            take(iterator, 2)
            second.load_state_dict(first.state_dict())
            return take(iterator), take(second)

        for expected, actual in self.patched(main, 2):
            self.assert_on_headrace(actual)
            self.assertEqual(actual, expected)


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.seen = []

    def forward(self, index, noise, on_headrace):
        self.seen.append(as_lists({"index": index, "noise": noise, "on_headrace": on_headrace}))
        return {"loss": self.layer(noise).square().mean()}


class TransformersTrainer(AccelerateCase):
    def arguments(self, **options):
        return TrainingArguments(str(self.directory), per_device_train_batch_size=4, dataloader_num_workers=2,
                                 use_cpu=True, report_to=[], disable_tqdm=True, **options)

    def train_evaluate_and_resume(self, rank):
        seen = []
        for checkpoint in (None, str(self.directory / "checkpoint-8")):
            model = Recorder()
            arguments = self.arguments(num_train_epochs=3, save_steps=8, eval_strategy="epoch")
            trainer = Trainer(model, arguments, train_dataset=Samples(), eval_dataset=Samples(8))
            trainer.remove_callback(PrinterCallback)
            trainer.train(checkpoint)
            seen += model.seen
        return seen

    def test_it_trains_on_a_stream(self):
        def main(rank):
            model = Recorder()
            trainer = Trainer(model, self.arguments(max_steps=9), train_dataset=StreamOfSamples())
            trainer.remove_callback(PrinterCallback)
            trainer.train()
            return model.seen

        self.assert_like_unpatched(main)

    def test_it_trains_evaluates_and_resumes(self):
        [seen] = self.assert_like_unpatched(self.train_evaluate_and_resume)
        self.assertEqual(column(seen[21:], "index"), column(seen[9:21], "index"))
