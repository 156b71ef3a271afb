"""Writes test data, with other people's writers wherever there is one."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import struct
import tarfile
import zlib

import google_crc32c
import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image

WORDS = [
    "the",
    "of",
    "and",
    "river",
    "stone",
    "light",
    "seven",
    "window",
    "march",
    "quiet",
    "orange",
    "harbour",
    "pencil",
    "valley",
    "thunder",
    "copper",
]
EOD = 7
COMPRESSORS = {
    ".xz": lzma.compress,
    ".bz2": bz2.compress,
    ".lz4": lz4.frame.compress,
    ".zlib": zlib.compress,
}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def id_documents(count, first=0, shortest=3, longest=20):
    """Document i starts with 1000 + i, which no other token is, and ends with EOD."""
    rng = random.Random(first)
    return [
        (
            1000 + i,
            *(rng.randrange(10, 1000) for _ in range(rng.randint(shortest, longest) - 2)),
            EOD,
        )
        for i in range(first, first + count)
    ]


def text_documents(count, first=0, longest=12):
    rng = random.Random(first)
    return [
        f"{i} " + " ".join(rng.choices(WORDS, k=rng.randint(1, longest)))
        for i in range(first, first + count)
    ]


def example(record):
    from tensorflow_datasets.proto import tf_example_pb2

    message = tf_example_pb2.Example()
    for name, value in record.items():
        if isinstance(value, str | bytes):
            message.features.feature[name].bytes_list.value.append(
                value.encode() if isinstance(value, str) else value
            )
        elif any(isinstance(each, float) for each in value):
            message.features.feature[name].float_list.value.extend(value)
        else:
            message.features.feature[name].int64_list.value.extend(value)
    return message.SerializeToString()


def tfrecord_bytes(payloads):
    def checksum(data):
        crc = google_crc32c.value(data)
        return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32)

    lengths = [struct.pack("<Q", len(payload)) for payload in payloads]
    return b"".join(
        n + checksum(n) + payload + checksum(payload)
        for n, payload in zip(lengths, payloads, strict=True)
    )


def write_megatron(prefix, sequences, dtype="uint16", boundaries=None):
    lengths = [len(ids) for ids in sequences]
    boundaries = range(len(sequences) + 1) if boundaries is None else boundaries
    offsets = (np.dtype(dtype).itemsize * np.cumsum([0, *lengths])[:-1]).tolist()
    code = {"uint16": 8, "int32": 4, "int64": 5}[dtype]
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(boundaries))
    index += struct.pack(
        f"<{len(lengths)}i{len(lengths)}q{len(boundaries)}q", *lengths, *offsets, *boundaries
    )
    prefix.with_suffix(".idx").write_bytes(index)
    prefix.with_suffix(".bin").write_bytes(
        np.array([id for ids in sequences for id in ids], dtype).tobytes()
    )


def compress(data, ending):
    """In two members or frames, cut in the middle of a record."""
    halves = data[: len(data) // 2], data[len(data) // 2 :]
    if ending == ".gz":
        return b"".join(
            gzip.compress(half, 9 if len(data) < 1 << 20 else 1, mtime=0) for half in halves
        )
    if ending == ".zst":
        return b"".join(pa.compress(half, "zstd", asbytes=True) for half in halves)
    return b"".join(map(COMPRESSORS[ending], halves))


def write(path, documents, row_group=7):
    """In the format that the name says. A document is text, ids or a whole record."""
    path.parent.mkdir(parents=True, exist_ok=True)
    records = [each if isinstance(each, dict) else {"text": each} for each in documents]
    packed = path.suffix if path.suffix in (".gz", ".zst", *COMPRESSORS) else ""
    kind = path.name.removesuffix(packed).rpartition(".")[2].lower()
    if kind == "array_record":
        writer = ArrayRecordWriter(str(path), "group_size:1")
        for record in records:
            writer.write(example(record))
        writer.close()
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=row_group)
    elif kind == "arrow":
        table = pa.Table.from_pylist(records)
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=row_group)
    elif kind == "tar":
        with tarfile.open(path, "w:gz" if packed else "w") as archive:
            for i, record in enumerate(records):
                for ending, value in record.items():
                    content = (
                        value
                        if isinstance(value, bytes)
                        else (value if ending == "txt" else json.dumps(value)).encode()
                    )
                    (member := tarfile.TarInfo(f"part/{i:05}.{ending}")).size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    elif kind == "bin":
        write_megatron(path, documents)
    elif kind == "npy":
        np.save(path, np.array([id for ids in documents for id in ids], "uint16"))
    else:
        if kind == "tfrecord":
            data = tfrecord_bytes([example(record) for record in records])
        elif kind in ("csv", "tsv"):
            rows = csv.DictWriter(
                text := io.StringIO(), records[0], dialect="excel" if kind == "csv" else "excel-tab"
            )
            rows.writeheader()
            rows.writerows(records)
            data = text.getvalue().encode()
        elif path.name.lower().endswith(f".array.json{packed}"):
            data = json.dumps(records, indent=1).encode()
        else:
            data = "".join(
                f"{r['text'] if kind == 'txt' else json.dumps(r)}\n" for r in records
            ).encode()
        path.write_bytes(compress(data, packed) if packed else data)
    return str(path)


def image(number, size=(24, 16), format="PNG"):
    """Seeded noise, whose first pixel has the number."""
    pixels = np.random.default_rng(number).integers(0, 256, (size[1], size[0], 3), np.uint8)
    pixels[0, 0] = number % 256, number // 256, 0
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def write_shards(folder, ending, documents, shards, **options):
    for i in range(shards):
        part = documents[len(documents) * i // shards : len(documents) * (i + 1) // shards]
        write(folder / f"part-{i:03}.{ending}", part, **options)
    return str(folder)


def train_sentencepiece(path, **options):
    import sentencepiece

    model = io.BytesIO()
    llama = {
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text_documents(500)),
        model_writer=model,
        minloglevel=2,
        **{"model_type": "bpe", "vocab_size": 360} | llama | options,
    )
    path.write_bytes(model.getvalue())
    return str(path)


def write_hf_tokenizer(folder):
    """Writes a small byte-level BPE. Like Llama's, it adds a BOS itself, and pads with its EOS."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(byte) for byte in plain] + [chr(256 + i) for i in range(256 - len(plain))]
    merges = [["t", "h"], ["th", "e"], ["Ġ", "the"], ["Ġ", "a"], ["e", "r"], ["Ċ", "Ċ"], ["Ġ", "Y"]]
    vocabulary = {token: id for id, token in enumerate([*letters, *map("".join, merges)])}
    specials = {
        name: len(vocabulary) + i
        for i, name in enumerate(["<s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    }
    flags = {
        "single_word": False,
        "lstrip": False,
        "rstrip": False,
        "normalized": False,
        "special": True,
    }
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": True,
    }
    single = [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": name, **flags} for name, id in specials.items()],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [specials["<s>"]], "tokens": ["<s>"]}},
        },
        "truncation": {
            "direction": "Right",
            "max_length": 8,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
    settings = {
        "bos_token": "<s>",
        "eos_token": {"content": "<|endoftext|>", "__type": "AddedToken"},
    }
    settings |= {"pad_token": "<|endoftext|>", "chat_template": CHAT_TEMPLATE}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def hf_reference(folder):
    import tokenizers

    content = json.loads((folder / "tokenizer.json").read_text()) | {"truncation": None}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(content))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
