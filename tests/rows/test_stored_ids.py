"""What the tokenizer says about data that holds ids already."""

import numpy as np
import pytest

import input_pipeline as ip
from tests.support.data import write
from tests.support.loading import documents_of, take
from tests.support.threads import numpy_iterator

EOS = 2  # of the tests' sentencepiece model, which has 360 ids
DOCUMENTS = [(5, 0, 6, EOS), (7, 8, 0, 9, EOS), (0, 10, EOS)]


def load(files, **keys):
    with numpy_iterator(
        files, tokenize_train_data=False, packing_max_segments_per_sample=0, **keys
    ) as train:
        return take(train)


@pytest.mark.parametrize("ending", ["jsonl", "bin"])
def test_an_id_past_the_tokenizer_is_refused_unless_vocab_size_allows_it(
    tmp_path, sentencepiece_model, ending
):
    path = tmp_path / f"a.{ending}"
    assert documents_of(load(write(path, [(1, 359)]), tokenizer_path=sentencepiece_model)) == [
        (1, 359)
    ]
    with pytest.raises(
        ip.ConfigError, match="has the id 360, but vocab_size is not set.*size is 360"
    ):
        load(write(path, [(1, 360)]), tokenizer_path=sentencepiece_model)
    assert documents_of(load(path, tokenizer_path=sentencepiece_model, vocab_size=361)) == [
        (1, 360)
    ]


def test_documents_in_a_flat_file_end_at_the_tokenizers_eos(tmp_path, sentencepiece_model):
    files = write(tmp_path / "a.npy", DOCUMENTS)
    assert documents_of(load(files, tokenizer_path=sentencepiece_model)) == DOCUMENTS
    at_zero = [(5, 0), (6, EOS, 7, 8, 0), (9, EOS, 0), (10, EOS)]
    assert documents_of(load(files, tokenizer_path=sentencepiece_model, mmap_eod_id=0)) == at_zero
    assert documents_of(load(files)) == at_zero


def test_megatrons_order_masks_the_loss_at_the_tokenizers_eos(tmp_path, sentencepiece_model):
    write(tmp_path / "a.bin", DOCUMENTS * 30)
    keys = {
        "grain_file_type": "mmap_npy",
        "eod_mask_loss": True,
        "steps": 1,
        "tokenizer_path": sentencepiece_model,
    }
    batch = load(f"|{tmp_path}/a", **keys)[0]
    assert np.array_equal(batch["targets_segmentation"] == 0, batch["inputs"] == EOS)
