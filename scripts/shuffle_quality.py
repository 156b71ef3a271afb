"""Checks that the block shuffle mixes sorted data, and costs no loss against a global shuffle.

    python -m scripts.shuffle_quality CORPUS --tokenizer tokenizer.llama2

It takes the 20 topics of scripts/make_corpus.py, one after another. First, the total variation
between each batch's topics and those of the whole. Then the evaluation loss of the example trainer
after one epoch, over three seeds.
"""

import argparse
import io
import json
import logging
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece

import input_pipeline as ip
from input_pipeline._src.formats.example import serialize_example
from input_pipeline.example_trainer import train
from scripts.make_corpus import write_array_record

ORDERS = {
    "block": {},
    "global": {"data_shuffle": "global"},
    "unshuffled": {"enable_data_shuffling": False},
}
MARK = 40000  # above every id


def write(folder, documents):
    folder.mkdir()
    for i in range(8):
        part = documents[len(documents) * i // 8 : len(documents) * (i + 1) // 8]
        write_array_record(
            folder / f"{i}.array_record", [serialize_example({"text": value}) for value in part]
        )
    return str(folder)


def variation(topics, tokenizer, folder):
    """Prints how far a batch's topics are from uniform, with as many documents of each topic."""
    model = sentencepiece.SentencePieceProcessor(model_file=tokenizer)
    encoded = [model.encode(texts[:2400]) for texts in topics]
    for count in (200, 2400):
        documents = [
            [MARK + topic, *ids[i % len(ids)]]
            for topic, ids in enumerate(encoded)
            for i in range(count)
        ]
        keys = {
            "dataset_type": "grain",
            "grain_train_files": write(folder / f"{count}", documents),
            "global_batch_size": 32,
            "long_records": "truncate",  # Only a document's first token names its topic.
        }
        distances = {}
        for name, more in ORDERS.items():
            config = ip.Config(tokenize_train_data=False, drop_remainder=True, **keys | more)
            found = []
            for batch in ip.create_data_iterator(config, ip.create_mesh(config))[0]:
                ids = np.asarray(batch["inputs"])
                marks = ids[ids >= MARK] - MARK
                shares = np.bincount(marks, minlength=len(topics)) / len(marks)
                found.append(np.abs(shares - 1 / len(topics)).sum() / 2)
            distances[name] = round(float(np.mean(found)), 3)
        print(f"total variation, {len(documents):,} documents: {distances}", flush=True)


def losses(topics, folder, characters):
    """Prints the evaluation loss after training in each order.

    Each topic gives `characters` of text, in pieces that about fill a row. Every 50th is held out.
    """
    pieces = []
    for texts in topics:
        text = " ".join(texts)[:characters]
        pieces += [text[at : at + 250] for at in range(0, len(text), 250)]
    kept = [piece for i, piece in enumerate(pieces) if i % 50]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(kept[::4]),
        model_writer=model,
        model_type="bpe",
        vocab_size=512,
        character_coverage=0.998,
        minloglevel=2,
    )
    (folder / "model").write_bytes(model.getvalue())
    keys = {
        "dataset_type": "grain",
        "grain_train_files": write(folder / "train", kept),
        "tokenizer_path": folder / "model",
        "grain_eval_files": write(folder / "eval", pieces[::50]),
        "vocab_size": 512,
        "max_target_length": 128,
        "global_batch_size": 32,
        "packing": False,
        "steps": len(kept) // 32,
        "eval_interval": 10**6,
        "base_output_directory": str(folder),
        "checkpoint_period": 10**6,
        "base_emb_dim": 32,
        "base_num_decoder_layers": 1,
    }
    for name, more in ORDERS.items():
        configs = [
            ip.Config(data_shuffle_seed=seed, init_weights_seed=seed, **keys | more)
            for seed in range(3)
        ]
        found = [
            round([metrics for _, _, metrics in train(config)].pop()["eval_loss"], 4)
            for config in configs
        ]
        print(
            f"evaluation loss after {keys['steps']} steps, {name}: {found}, "
            f"mean {np.mean(found):.4f}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument(
        "--characters", type=int, default=400_000, help="of each topic, to train on"
    )
    arguments = parser.parse_args()
    logging.getLogger("input_pipeline").setLevel(logging.ERROR)
    all_topics = [
        json.loads(path.read_text()) for path in sorted((arguments.corpus / "topics").iterdir())
    ]
    with tempfile.TemporaryDirectory() as scratch:
        variation(all_topics, arguments.tokenizer, Path(scratch))
        losses(all_topics, Path(scratch), arguments.characters)
