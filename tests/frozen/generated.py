"""Data that is large enough to reach the usual sizes of blocks, slices and windows.

It comes from arithmetic alone, and no compressor decides its bytes, so it need not be stored.
"""

import base64
import json
import struct
import zlib

import fsspec
import numpy as np
import pyarrow as pa
from array_record.python.array_record_module import ArrayRecordWriter

from tests.support import data


def ids(i):
    return ((i * 7919 + np.arange(20 + i * i % 613) ** 2 * 31) % 30000).tolist()


def text(i):
    return f"{i} " + " ".join(data.WORDS[(i * 7 + j * j) % 16] for j in range(1 + i % 5))


def stored_gzip(content):
    """A gzip file whose blocks are not compressed."""
    blocks = [content[at : at + 65535] for at in range(0, len(content), 65535)]
    body = b"".join(
        struct.pack("<BHH", 0, len(block), len(block) ^ 0xFFFF) + block for block in blocks
    )
    return (
        b"\x1f\x8b\x08"
        + bytes(7)
        + body
        + b"\x01\0\0\xff\xff"
        + struct.pack("<II", zlib.crc32(content), len(content))
    )


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _thrift(value):
    """Returns the type and the bytes of a value in Thrift's compact protocol.

    An int is an i32, and a NumPy int an i64.
    """
    if isinstance(value, int | np.int64):
        return 5 if isinstance(value, int) else 6, _varint(2 * int(value))
    if isinstance(value, bytes):
        return 8, _varint(len(value)) + value
    if isinstance(value, list):
        kinds, items = zip(*map(_thrift, value), strict=True)
        return 9, bytes([0xF0 | kinds[0]]) + _varint(len(items)) + b"".join(items)
    fields = [(number, *_thrift(item)) for number, item in value.items()]
    encoded = [bytes([kind]) + _varint(2 * number) + item for number, kind, item in fields]
    return 12, b"".join(encoded) + b"\0"


def plain_parquet(groups):
    """Returns a file with a column `text`, and one plain page for each row group.

    PyArrow's own files change with its version.
    """
    content = b"PAR1"
    described = []
    long = np.int64
    for texts in groups:
        values = b"".join(struct.pack("<I", len(each)) + each.encode() for each in texts)
        page = (
            _thrift({1: 0, 2: len(values), 3: len(values), 5: {1: len(texts), 2: 0, 3: 3, 4: 3}})[1]
            + values
        )
        size = long(len(page))
        rows = long(len(texts))
        offset = long(len(content))
        column = {1: 6, 2: [0], 3: [b"text"], 4: 0, 5: rows, 6: size, 7: size, 9: offset}
        described.append({1: [{2: offset, 3: column}], 2: size, 3: rows})
        content += page
    schema = [{4: b"schema", 5: 1}, {1: 6, 3: 0, 4: b"text", 6: 0}]
    footer = _thrift({1: 1, 2: schema, 3: long(sum(map(len, groups))), 4: described})[1]
    return content + footer + struct.pack("<I", len(footer)) + b"PAR1"


class Counted(fsspec.AbstractFileSystem):
    """`counted://4x1000` is a folder of 4 files, each of 1,000 million bytes of uint16 ids."""

    protocol = "counted"

    def ls(self, path, detail=True, **options):
        folder = self._strip_protocol(path)
        if not folder or "/" in folder:
            raise FileNotFoundError(path)
        count, megabytes = map(int, folder.split("x"))
        return [
            {"name": f"{folder}/{i:04}.npy", "type": "file", "size": megabytes * 10**6}
            for i in range(count)
        ]

    def cat_file(self, path, start=None, end=None, **options):
        places = np.arange(start // 2, end // 2, dtype=np.uint64) + np.uint64(
            int(path[-8:-4]) << 40
        )
        return (places * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(54)).astype("<u2").tobytes()


fsspec.register_implementation("counted", Counted, clobber=True)


def _lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def _padded(first, count):
    """Records whose unused field makes a file large and still quick to read."""
    return _lines({"text": ids(i)[:60], "unused": "x" * 4000} for i in range(first, first + count))


def _write_each(folder, ending, contents):
    folder.mkdir()
    for i, content in enumerate(contents):
        (folder / f"{i:04}.{ending}").write_bytes(content)


def _documents(count):
    return [ids(i) for i in range(count)]


def _array_record(folder):
    folder.mkdir()
    for shard in range(3):
        writer = ArrayRecordWriter(
            str(folder / f"{shard}.array_record"), "group_size:1,uncompressed"
        )
        for i in range(shard * 2000, (shard + 1) * 2000):
            writer.write(data.example({"text": ids(i)}))
        writer.close()


def _arrow(folder):
    folder.mkdir()
    table = pa.table({"text": pa.array(_documents(3000), pa.list_(pa.int32()))})
    for name, writer in (("stream", pa.ipc.new_stream), ("file", pa.ipc.new_file)):
        with writer(str(folder / f"{name}.arrow"), table.schema) as file:
            file.write_table(table, max_chunksize=700)


def _parquet(folder):
    large = [[text(i) for i in range(first, first + 40000)] for first in range(0, 160000, 40000)]
    _write_each(folder, "parquet", map(plain_parquet, [large, *([[text(i)]] for i in range(256))]))


def _tiktoken(folder):
    tokens = [
        *(bytes([byte]) for byte in range(256)),
        b"aa",
        b"a" * 4,
        b"a" * 8,
        b"a" * 16,
        b"xy",
        b" xy",
    ]
    _write_each(folder, "txt", [b"a" * 60000 + b"\n" + b"xy " * 150000])
    (folder / "ranks").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(t), i) for i, t in enumerate(tokens))
    )


def _chat(i):
    turns = [
        {"role": ("user", "assistant")[j % 2], "content": text(i + j)}
        for j in range(2 + 2 * (i % 3))
    ]
    pair = {"chosen": f"{text(i)} yes", "rejected": f"{text(i)} no no"}
    return {"messages": turns, "p": ids(i)[:50], "c": ids(i + 1)[:40], "r": ids(i + 2)[:70]} | pair


WRITERS = {
    "jsonl": lambda folder: data.write_shards(folder, "jsonl", _documents(5000), 5),
    "tfrecord": lambda folder: data.write_shards(folder, "tfrecord", _documents(6000), 3),
    "bin": lambda folder: data.write_shards(folder, "bin", _documents(9000), 7),
    "array_record": _array_record,
    "arrow": _arrow,
    "parquet": _parquet,
    "tiny": lambda folder: data.write_shards(folder, "jsonl", _documents(1500), 1500),
    "many_gz": lambda folder: _write_each(
        folder, "jsonl.gz", (stored_gzip(_padded(i * 60, 60)) for i in range(120))
    ),
    "one_gz": lambda folder: _write_each(folder, "jsonl.gz", [stored_gzip(_padded(0, 10000))]),
    "chats": lambda folder: _write_each(folder, "jsonl", [_lines(map(_chat, range(2500)))]),
    "tiktoken": _tiktoken,
}


class Folders:
    """Writes each data set when it is first asked for."""

    def __init__(self, root):
        self._root = root

    def __getitem__(self, name):
        if not (self._root / name).exists():
            WRITERS[name](self._root / name)
        return str(self._root / name)
