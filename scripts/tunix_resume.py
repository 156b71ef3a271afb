"""Times a resume of Tunix's SFT trainer: by its own replay, and from the data's state.

    python -m scripts.tunix_resume [--step 10000] [--rows 8] [--length 512] [--tokenizer FILE]

It needs Tunix. The text is Python's standard library, repeated for as long as the run needs. Both
sides read it through this pipeline, so they differ only in how they get to the step. Each time runs
from a trainer that has restored its model to the moment when it has its first batch to train on.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import input_pipeline as ip
import input_pipeline.tunix
from input_pipeline._src.commands import sample_data
from input_pipeline._src.tunix.checkpoints import SavedPlace, save_with


class FirstBatch(Exception):
    """Stops a trainer just before its first step."""


def make_trainer(folder):
    """Returns a trainer that has restored the folder's checkpoint. Its model is never run."""
    import optax
    import tunix
    from flax import nnx

    class Stopping(tunix.PeftTrainer):
        def _prepare_inputs(self, batch):
            raise FirstBatch(np.asarray(batch["inputs"]))

    options = tunix.TrainingConfig(eval_every_n_steps=1, checkpoint_root_directory=str(folder))
    return Stopping(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), optax.sgd(0.1), options)


def save_checkpoint(config, folder, step):
    """Writes the checkpoint that a run would have at the step."""
    trainer = make_trainer(folder)
    with ip.create_host_iterator(config)[0] as data:
        for _ in itertools.islice(data, step):
            pass
        save_with(trainer, lambda: SavedPlace(data.get_state()))
        trainer.checkpoint_manager.save(step, trainer.model, trainer.optimizer, force=True)
    trainer.checkpoint_manager.close()


def by_replay(trainer, config):
    return ip.create_host_iterator(config)[0]


def from_the_state(trainer, config):
    return input_pipeline.tunix.connect(trainer, config)[0]


def time_resume(open_data, config, folder):
    """Returns the seconds until the first batch, and that batch's ids."""
    trainer = make_trainer(folder)
    start = time.perf_counter()
    with open_data(trainer, config) as data:
        try:
            trainer.train(data)
        except FirstBatch as stop:
            return time.perf_counter() - start, stop.args[0]
        finally:
            trainer.checkpoint_manager.close()
    raise RuntimeError("The data ended before the step.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=int, default=10_000)
    parser.add_argument("--rows", type=int, default=8, help="of a batch")
    parser.add_argument("--length", type=int, default=512, help="of a row")
    parser.add_argument("--tokenizer", help="by default, a small one that is trained on the text")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    # Tunix imports Google's clients, which must look for no cloud.
    os.environ.update(NO_GCE_CHECK="true", GCSFS_NO_TELEMETRY="1", EPATH_USE_TF="0")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")

    with tempfile.TemporaryDirectory() as scratch:
        config = ip.load_config(
            *sample_data.make(Path(scratch, "data")),
            global_batch_size=arguments.rows,
            max_target_length=arguments.length,
            stop_criterion="cycle_forever",
            grain_eval_files="",
        )
        if arguments.tokenizer:
            config = ip.load_config(config, tokenizer_path=arguments.tokenizer, vocab_size=2**20)
        folder = Path(scratch, "checkpoints")
        save_checkpoint(config, folder, arguments.step)
        print(f"A resume at step {arguments.step:,}, of {arguments.rows} x {arguments.length} ids:")
        first_batches = []
        for name, open_data in (("Tunix's replay", by_replay), ("connect", from_the_state)):
            runs = [time_resume(open_data, config, folder) for _ in range(arguments.runs)]
            seconds = [each for each, _ in runs]
            first_batches += [ids for _, ids in runs]
            spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
            print(f"  {name}: {statistics.median(seconds):.2f} s ({spread})", flush=True)
    if not all(np.array_equal(ids, first_batches[0]) for ids in first_batches):
        raise SystemExit("The two ways resumed at different batches.")
    print("Both resumed at the same batch.")


if __name__ == "__main__":
    main()
