"""Runs campaigns that keep checkpoints, and notes what each step delivered."""

import collections
import json

import numpy as np

import input_pipeline as ip
from input_pipeline._src.commands import main
from tests.support.loading import DEFAULTS


def marked_records(count, first, rng):
    """Every token of record `n` is 1000 + n, so that each piece of it can be told."""
    return [
        {
            "id": f"doc-{number}",
            "score": number % 10,
            "text": [1000 + number] * rng.randint(2, 40),
        }
        for number in range(first, first + count)
    ]


class Run:
    def __init__(self, folder):
        self.folder = folder
        self.batches = []
        self.keys = None
        self._state = None

    def leg(self, keys, steps, save_every=7, keeps_last=True, on_step=None):
        """Resumes with these keys, and saves now and then, and perhaps at its end."""
        self.keys = DEFAULTS | {"data_worker_processes": 0} | keys
        with ip.create_host_iterator(ip.Config(**self.keys))[0] as train:
            if self._state:
                train.set_state(self._state)
            for left in reversed(range(steps)):
                if on_step:
                    on_step(train, len(self.batches))
                self.batches.append(next(train))
                self._state = train.get_state()
                is_due = len(self.batches) % save_every == 0 if left else keeps_last
                if is_due:
                    path = self.folder / "run" / str(len(self.batches)) / "input_pipeline.json"
                    path.parent.mkdir(parents=True)
                    path.write_text(json.dumps(self._state))

    def deliveries(self):
        """The steps and rows of each record, by its id."""
        found = collections.defaultdict(list)
        for step, batch in enumerate(self.batches):
            for row, ids in enumerate(batch["inputs"]):
                for mark in np.unique(ids[ids >= 1000]).tolist():
                    found[f"doc-{mark - 1000}"].append({"step": step, "row": row})
        return found

    def ask(self, capsys, command, *arguments, status=0, with_checkpoints=True):
        """Runs a command with the last leg's config."""
        config = self.folder / "today.yml"
        config.write_text(json.dumps(self.keys))
        words = [command, str(config), *map(str, arguments)]
        if with_checkpoints:
            words.append(f"--checkpoint={self.folder / 'run'}")
        capsys.readouterr()
        assert main(words) == status, capsys.readouterr().err
        captured = capsys.readouterr()
        if "--json" in arguments and not status:
            return json.loads(captured.out)
        return captured.out + captured.err
