"""A small data set and tokenizer, made from text that every Python has: its standard library."""

import io
import re
import sysconfig
from pathlib import Path

from ..formats import serialize_example

VOCABULARY = 1024
_FILES = 8
_HELD_OUT_EVERY = 100  # One document of so many is for evaluation.
_BEFORE_DEFINITION = re.compile(r"\n(?= {0,4}(?:def|class) )")
_MOST_CHARACTERS = 12_000_000
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


def documents() -> list[str]:
    """Lists each class, function or method once, with its runs of spaces closed up."""
    found = []
    characters = 0
    for path in _library_files():
        text = path.read_text(encoding="utf-8", errors="ignore")
        for definition in _BEFORE_DEFINITION.split(text):
            document = " ".join(definition.split())
            if 100 < len(document) < 10_000:
                found.append(document)
        characters += len(text)
        if characters > _MOST_CHARACTERS:
            break
    return list(dict.fromkeys(found))


def _library_files() -> list[Path]:
    """Lists the modules of the standard library, and then those of its packages."""
    root = Path(sysconfig.get_path("stdlib"))
    files = sorted(root.glob("*.py"))
    for folder in sorted(root.iterdir()):
        if folder.is_dir() and folder.name not in _NOT_LIBRARY:
            files += sorted(folder.glob("*.py"))
    return files


def make(folder: Path) -> list[str]:
    """Writes the data, and returns the `key=value` arguments that name it."""
    folder.mkdir(parents=True, exist_ok=True)
    texts = documents()
    train = [text for index, text in enumerate(texts) if index % _HELD_OUT_EVERY]
    for number in range(_FILES):
        start = len(train) * number // _FILES
        stop = len(train) * (number + 1) // _FILES
        _write_records(folder / f"train-{number}.array_record", train[start:stop])
    _write_records(folder / "eval-0.array_record", texts[::_HELD_OUT_EVERY])
    (folder / "tokenizer.model").write_bytes(_train_tokenizer(train[::10]))
    return [
        "dataset_type=grain",
        f"grain_train_files={folder / 'train-*.array_record'}",
        f"grain_eval_files={folder / 'eval-*.array_record'}",
        f"tokenizer_path={folder / 'tokenizer.model'}",
        f"vocab_size={VOCABULARY}",
    ]


def _write_records(path: Path, texts: list[str]) -> None:
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), "group_size:1")
    for text in texts:
        writer.write(serialize_example({"text": text}))
    writer.close()


def _train_tokenizer(texts: list[str]) -> bytes:
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    return model.getvalue()
