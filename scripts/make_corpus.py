"""Builds the benchmark corpus: unrepeated prose from Debian's documentation, at C4's lengths.

    mkdir debs && cd debs
    apt-get download dict-gcide dict-wn linux-doc-6.1 perl-doc python3.11-doc
    for deb in *.deb; do dpkg -x "$deb" .; done && cd ..
    python scripts/make_corpus.py debs corpus --tokenizer tokenizer.llama2

It writes the same documents in every format that the benchmarks read. `topics/` holds 20 topics,
one after another.
"""

import argparse
import gzip
import io
import json
import re
import struct
import textwrap
from pathlib import Path

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import sentencepiece
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image, ImageDraw

from input_pipeline._src.formats import make_index
from input_pipeline._src.formats.example import serialize_example

SHARDS = 16
TOPICS = 20
PATTERNS = (
    "dictd/*.dict.dz",
    "linux-doc*/Documentation/**/*.rst.gz",
    "python3*/**/*.rst.txt",
    "perl/**/*.pod",
)


def read_prose(root):
    """The text of each package or manual section, less the paragraphs seen before."""
    seen = set()
    sections = {}
    for pattern in PATTERNS:
        for path in sorted(root.glob(f"usr/share/**/{pattern}")):
            data = path.read_bytes()
            if path.suffix in (".dz", ".gz"):
                data = gzip.decompress(data)
            text = data.decode(errors="ignore")
            match = re.search(
                r"(dictd|Documentation|_sources)/([^/]+)|perl", str(path.relative_to(root))
            )
            for paragraph in re.split(r"\n\s*\n", text):
                paragraph = " ".join(paragraph.split())
                if paragraph and paragraph not in seen:
                    seen.add(paragraph)
                    sections.setdefault(match.group(0), []).append(paragraph)
    return {name: "\n".join(paragraphs) for name, paragraphs in sections.items()}


def cut(text, rng):
    """Yields documents of log-normal length like C4's: median 1,100 characters, mean 2,100."""
    start = 0
    while start < len(text):
        end = text.find(" ", start + max(50, int(rng.lognormal(7.0, 1.14))))
        if end < 0:
            end = len(text)
        yield text[start:end]
        start = end + 1


def chat(text):
    """Deals the text to four turns."""
    messages = []
    for i, role in enumerate(["user", "assistant"] * 2):
        part = text[len(text) * i // 4 : len(text) * (i + 1) // 4]
        messages.append({"role": role, "content": part})
    return {"messages": messages}


def chart(text):
    """A page of the text, as a JPEG of 800 by 560 pixels."""
    page = Image.linear_gradient("L").resize((800, 560)).convert("RGB")
    ImageDraw.Draw(page).text((8, 8), textwrap.fill((text * 9)[:4000], 130), fill="red")
    file = io.BytesIO()
    page.save(file, "JPEG")
    return file.getvalue()


def write_array_record(path, records):
    writer = ArrayRecordWriter(str(path), "group_size:1")
    for record in records:
        writer.write(record)
    writer.close()


def write_tfrecord(path, records):
    def checksum(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    with path.open("wb") as file:
        for record in records:
            length = struct.pack("<Q", len(record))
            file.write(length + checksum(length) + record + checksum(record))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("packages", type=Path, help="folder with the unpacked packages")
    parser.add_argument("output", type=Path)
    parser.add_argument(
        "--tokenizer", required=True, help="sentencepiece model for the pre-tokenized copies"
    )
    args = parser.parse_args()

    def place(folder, name):
        (args.output / folder).mkdir(parents=True, exist_ok=True)
        return args.output / folder / name

    rng = np.random.default_rng(0)
    sections = {name: list(cut(text, rng)) for name, text in read_prose(args.packages).items()}
    largest = sorted(sections.values(), key=lambda texts: -sum(map(len, texts)))[:TOPICS]
    for topic, texts in enumerate(largest):
        place("topics", f"{topic:02}.json").write_text(json.dumps(texts))
    documents = [text for texts in sections.values() for text in texts]
    documents = [documents[i] for i in rng.permutation(len(documents))]
    model = sentencepiece.SentencePieceProcessor(model_file=args.tokenizer)
    for shard in range(SHARDS):
        texts = documents[shard::SHARDS]
        name = f"part-{shard:05}"
        # MaxText's pipeline fails on a pre-tokenized document that is longer than the row.
        ids = [row[:2048] for row in model.encode(texts, add_bos=True, add_eos=True)]
        examples = [serialize_example({"text": text}) for text in texts]
        write_array_record(place("text", f"{name}.array_record"), examples)
        write_array_record(
            place("ids", f"{name}.array_record"), [serialize_example({"text": row}) for row in ids]
        )
        write_tfrecord(place("tfrecord", f"{name}.tfrecord"), examples)
        pq.write_table(
            pa.table({"text": texts}), place("parquet", f"{name}.parquet"), row_group_size=1000
        )
        place("jsonl", f"{name}.jsonl").write_text(
            "".join(json.dumps({"text": text}) + "\n" for text in texts)
        )
        place("chat", f"{name}.jsonl").write_text(
            "".join(json.dumps(chat(text)) + "\n" for text in texts)
        )
        np.save(place("npy", f"{name}.npy"), np.concatenate(ids).astype(np.uint16))
        place("mmap", f"{name}.bin").write_bytes(np.concatenate(ids).astype("<u2").tobytes())
        place("mmap", f"{name}.idx").write_bytes(
            make_index(np.array(list(map(len, ids))), np.dtype("<u2"))
        )
        charts = {
            "query": [text[:200] for text in texts[:64]],
            "label": [text[-50:] for text in texts[:64]],
        }
        charts["image"] = [{"bytes": chart(text), "path": None} for text in texts[:64]]
        pq.write_table(pa.table(charts), place("images", f"{name}.parquet"), row_group_size=32)
    for part in range(20):
        examples = [serialize_example({"text": text}) for text in documents[part::20]]
        write_array_record(place("sources", f"{part:02}.array_record"), examples)
    size = sum(len(text.encode()) for text in documents)
    print(f"{len(documents):,} documents, {size / 1e6:.1f} MB of text")


if __name__ == "__main__":
    main()
