"""States that were saved in each released format must resume to the same batches for good.

stored_states.json has a state and the rest of its epoch for each loader below. Add to it for a new format,
and never change what it has.
"""
import json
from pathlib import Path

from headrace import DataLoader
from support import Augmented, StateCase, StatefulStream

LOADERS = {
    "map-style": lambda: DataLoader(Augmented(12), 2, shuffle=True, num_workers=1),
    "stream": lambda: DataLoader(StatefulStream(9), 2, num_workers=1),
}


def as_lists(batches):
    return [[column.tolist() for column in batch] for batch in batches]


class StoredStates(StateCase):
    def test_each_resumes_to_its_own_samples_and_random_numbers(self):
        stored = json.loads(Path(__file__).with_name("stored_states.json").read_text())
        self.assertEqual({each["loader"] for each in stored}, set(LOADERS))
        for each in stored:
            with self.subTest(each["loader"], format=each["state"]["format"]):
                loader = LOADERS[each["loader"]]()
                loader.load_state_dict(each["state"])
                self.assertEqual(as_lists(loader), each["rest"])
