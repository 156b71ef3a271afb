"""A small data set and tokenizer, made from the text that every Python has: its standard library."""

import io
import re
import sysconfig
from pathlib import Path

from ..formats import serialize_example

VOCABULARY = 1024
_FILES = 8
_MOST_CHARACTERS = 12_000_000
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}


def documents() -> list[str]:
    """Each class, function or method once, with its runs of spaces closed up."""
    root = Path(sysconfig.get_path("stdlib"))
    folders = [
        root,
        *sorted(path for path in root.iterdir() if path.is_dir() and path.name not in _NOT_LIBRARY),
    ]
    found: dict[str, None] = {}
    size = 0
    for path in (path for folder in folders for path in sorted(folder.glob("*.py"))):
        text = path.read_text(encoding="utf-8", errors="ignore")
        parts = (" ".join(part.split()) for part in re.split(r"\n(?= {0,4}(?:def|class) )", text))
        found |= dict.fromkeys(part for part in parts if 100 < len(part) < 10_000)
        if (size := size + len(text)) > _MOST_CHARACTERS:
            break
    return list(found)


def make(folder: Path) -> list[str]:
    """Writes the data, and returns the `key=value` arguments that name it."""
    import sentencepiece
    from array_record.python.array_record_module import ArrayRecordWriter

    folder.mkdir(parents=True, exist_ok=True)
    texts = documents()
    held_out, train = texts[::100], [text for i, text in enumerate(texts) if i % 100]
    files = {
        f"train-{i}": train[len(train) * i // _FILES : len(train) * (i + 1) // _FILES]
        for i in range(_FILES)
    }
    for name, part in (files | {"eval-0": held_out}).items():
        writer = ArrayRecordWriter(str(folder / f"{name}.array_record"), "group_size:1")
        for text in part:
            writer.write(serialize_example({"text": text}))
        writer.close()
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(train[::10]),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return [
        "dataset_type=grain",
        f"grain_train_files={folder / 'train-*.array_record'}",
        f"grain_eval_files={folder / 'eval-*.array_record'}",
        f"tokenizer_path={folder / 'tokenizer.model'}",
        f"vocab_size={VOCABULARY}",
    ]
