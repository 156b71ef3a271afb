"""A preset needs nothing of the core but its place in the list."""

import dataclasses
import pickle

import numpy as np
import pytest

import input_pipeline as ip
from input_pipeline._src import presets
from input_pipeline._src.config import Preset, resolve


@pytest.mark.parametrize(
    "keys",
    [
        {"dataset_type": "olmo_grain", "olmo_index_path": "index.json"},
        {"dataset_type": "c4_mlperf", "dataset_path": "tfds"},
        {"grain_file_type": "mmap_npy", "grain_train_files": "cache|data"},
        {"is_offline_distillation": True, "grain_train_files": "data"},
        {
            "training_objective": "block_diffusion",
            "block_diffusion_mask_id": 3,
            "mixture": {"a": "a"},
        },
    ],
)
def test_a_preset_survives_the_way_to_a_worker(keys):
    preset = resolve(ip.load_config(**keys), train=True, devices=1).preset
    assert type(preset) in presets.PRESETS
    assert pickle.loads(pickle.dumps(preset)) == preset


class _Repeated(ip.Task):
    def __init__(self, token):
        self._token = token

    def read(self, record, rng):
        return {"tokens": [self._token] * 8}


@dataclasses.dataclass(frozen=True)
class _FirstValuePreset(Preset):
    task_name = "first_value"
    needs_probe = True

    token: int = 0

    @classmethod
    def is_chosen(cls, config):
        return True

    def probe(self, settings, tokenizer, first_records):
        return {"token": int(first_records()[0]["text"][0])}

    def make_task(self, spec):
        return _Repeated(self.token)


def test_a_new_preset_probes_the_data_and_gives_its_task(tmp_path, monkeypatch):
    monkeypatch.setattr(presets, "PRESETS", (_FirstValuePreset,))
    path = tmp_path / "ids.jsonl"
    path.write_text('{"text": [77, 5]}\n' + '{"text": [6, 7]}\n' * 20)
    config = ip.load_config(
        grain_train_files=path, tokenize_train_data=False, max_target_length=8, global_batch_size=8
    )
    train, _ = ip.create_data_iterator(config)
    with train:
        assert np.asarray(next(train)["inputs"]).tolist() == [[77] * 8] * 8
