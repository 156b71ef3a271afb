"""In a tar file a sample may have no image, which must not hide a wrong image column."""

import pytest

import input_pipeline as ip
from tests.maxtext.test_objectives import FAMILIES, VISION
from tests.support.data import image, write
from tests.support.loading import take

pytestmark = pytest.mark.processes


@pytest.mark.slow
def test_an_image_under_another_ending_is_not_taken_for_no_image(tmp_path):
    texts = {"json": {"query": "what?", "label": "this"}}
    files = write(tmp_path / "a.tar", [texts | {"avif": image(0, format="AVIF")}, texts])
    model, tokenizer, kind = FAMILIES["qwen3-vl"]
    words = [word.replace("=parquet", "=tar") for word in VISION]
    words += [f"grain_train_files={files}", "global_batch_size=2", "enable_data_shuffling=false"]
    words += [f"model_name={model}", f"tokenizer_path={tokenizer}", f"tokenizer_type={kind}"]
    [batch] = take(ip.create_data_iterator(ip.load_config(*words))[0])
    assert [pixels.any() for pixels in batch["images"]] == [True, False]
    with pytest.raises(ip.DataError, match=r"has an image, but not in \['jpg'\]"):
        take(ip.create_data_iterator(ip.load_config(*words, "train_image_column=jpg"))[0])
