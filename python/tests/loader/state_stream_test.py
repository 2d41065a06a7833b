"""`state_dict` and `load_state_dict` for iterable datasets."""
import itertools

from torch.utils.data import IterableDataset

from headrace import DataLoader
from support import (Cursor, Fault, RewindsWhenRead, StateCase, StatefulStream, Stream,
                     StreamWithStatefulIterator, counters, counting, die, saved, take)


class Streams(StateCase):
    def test_each_kind_at_each_point_of_an_epoch(self):
        """After 7 steps, the second worker's stream has ended."""
        for kind, steps in itertools.product((Stream, StatefulStream, StreamWithStatefulIterator), (1, 7, 9)):
            with self.subTest(kind.__name__, steps=steps):
                self.assert_resumes(lambda: DataLoader(kind(13, 4), 2, num_workers=2), steps)

    def test_without_workers(self):
        """The stream then draws from the trainer's generators, so only the samples' numbers are compared."""
        for kind in (Stream, StatefulStream, StreamWithStatefulIterator):
            with self.subTest(kind.__name__):
                self.assert_resumes(lambda: DataLoader(kind(13), 2,
                                                       collate_fn=lambda rows: [row[0] for row in rows]), 3)

    def test_one_that_rewinds_only_when_it_is_read(self):
        loader, resumed = (DataLoader(RewindsWhenRead(), None, snapshot_every_n_steps=3) for _ in range(2))
        for last_epoch, steps in ((None, 0), (None, 1), (5, 1)):
            take(loader, last_epoch)
            take(iter(loader), steps)
            resumed.load_state_dict(saved(loader.state_dict()))
            self.assertEqual(list(resumed), list(range(steps, 22)))

    def test_persistent_workers_give_whole_epochs_afterwards(self):
        for kind in (Stream, StatefulStream, StreamWithStatefulIterator):
            with self.subTest(kind.__name__):
                self.assert_resumes(lambda: DataLoader(kind(13, 4), 2, num_workers=2,
                                                       persistent_workers=True), 3,
                                    later_epochs=2)

    def test_a_persistent_stream_begins_where_its_last_epoch_left_it(self):
        """That epoch was broken off, or ended with no snapshot."""
        for dataset, steps in ((RewindsWhenRead(), 1), (StatefulStream(22), 1), (StatefulStream(5), None)):
            loader, resumed = (DataLoader(dataset, 2, num_workers=1, persistent_workers=True,
                                          snapshot_every_n_steps=5) for _ in range(2))
            take(loader, steps)
            iterator = iter(loader)
            resumed.load_state_dict(saved(loader.state_dict()))
            with self.subTest(type(dataset).__name__, steps=steps):
                self.assertEqual(take(resumed), take(iterator))

    def test_one_that_is_its_own_iterator_and_rewinds_in_iter(self):
        class Rewinding(Cursor, IterableDataset):
            def __iter__(self):
                self.position = 0
                return self

        for count in (0, 1):
            with self.subTest(num_workers=count):
                self.assert_resumes(lambda: DataLoader(Rewinding(range(9), int), 2, num_workers=count), 2)

    def test_with_few_snapshots(self):
        for steps in (2, 8):
            with self.subTest(steps=steps):
                self.assert_resumes(lambda: DataLoader(StatefulStream(13, 9), 2, num_workers=2,
                                                       snapshot_every_n_steps=3), steps)

    def test_consumed_samples_are_not_read_again(self):
        for kind, count in itertools.product((StatefulStream, StreamWithStatefulIterator), (0, 2)):
            loader = DataLoader(kind(20, 20), 2, num_workers=count)
            consumed = {number for batch in itertools.islice(loader, 5) for number in batch[0].tolist()}
            reads = counters(120)
            resumed = DataLoader(kind(20, 20, visit=counting(reads)), 2, num_workers=count)
            resumed.load_state_dict(loader.state_dict())
            self.assertEqual(len(take(resumed)), 15 if count else 5)
            self.assertEqual([number for number in consumed if reads[number]], [])

    def test_one_without_state_is_replayed_with_a_warning(self):
        loader = DataLoader(Stream(9), 2, num_workers=1)
        take(loader, 2)
        resumed = DataLoader(Stream(9), 2, num_workers=1)
        with self.assertWarnsRegex(UserWarning, "state_dict"):
            resumed.load_state_dict(loader.state_dict())
            take(resumed)

    def test_out_of_order_it_gives_exactly_what_is_left(self):
        loader, resumed = (DataLoader(StatefulStream(13, 9), None, num_workers=2, in_order=False)
                           for _ in range(2))
        seen = list(itertools.islice(loader, 7))
        resumed.load_state_dict(saved(loader.state_dict()))
        self.assertEqual(sorted(sample[0] for sample in [*seen, *resumed]), [*range(13), *range(100, 109)])

    def test_a_worker_killed_after_resuming(self):
        fault = Fault(die, 4, 104)
        self.assert_resumes(lambda: DataLoader(StatefulStream(13, 9), 2, num_workers=2), 3,
                            lambda: DataLoader(StatefulStream(13, 9, visit=fault), 2, num_workers=2))
        self.assertNotIn(0, fault.counts)

    def test_a_state_saved_before_every_worker_has_given_a_batch_again(self):
        self.assert_resumes_repeatedly(lambda: DataLoader(StatefulStream(9, 9, 9), 2, num_workers=3),
                                       (4, 1, None))

    def test_a_state_that_the_dataset_goes_on_changing_is_copied(self):
        class Listing(StatefulStream):
            def __init__(self):
                super().__init__(12)
                self.given = []

            def __iter__(self):
                while len(self.given) < 12:
                    self.given.append(len(self.given))
                    yield self.given[-1]

            def state_dict(self):
                return {"given": self.given}

            def load_state_dict(self, state):
                self.given = state["given"]

        for count in (0, 1):
            loader = DataLoader(Listing(), None, num_workers=count)
            iterator = iter(loader)
            take(iterator, 3)
            state = loader.state_dict()
            take(iterator)
            for _ in range(2):
                resumed = DataLoader(Listing(), None, num_workers=count)
                resumed.load_state_dict(state)
                self.assertEqual(list(resumed), list(range(3, 12)))

    def test_the_state_of_another_rank_warns(self):
        loader = DataLoader(StatefulStream(9))
        take(loader, 3)
        with self.assertWarnsRegex(RuntimeWarning, "state of rank 3"):
            loader.load_state_dict({**loader.state_dict(), "rank": 3})

    def test_another_number_of_workers_is_refused(self):
        loader = DataLoader(StatefulStream(9, 9, 9), num_workers=2)
        take(loader, 3)
        for count in (0, 3):
            resumed = DataLoader(StatefulStream(9, 9, 9), num_workers=count)
            with self.subTest(num_workers=count), self.assertRaisesRegex(ValueError, "workers"):
                resumed.load_state_dict(loader.state_dict())
                take(resumed)
