"""Changes each constant that shapes the stream, in a copy, and checks that a frozen test fails."""

import concurrent.futures
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TEST = (
    "tests/frozen/test_frozen.py::"
    "test_a_run_gives_the_released_batches_from_step_0_and_from_released_states"
)
MUTATIONS = [  # the text, what replaces it, and the case that must notice
    ("block_tokens: int = 1 << 16", "block_tokens: int = 1 << 15", "bin"),
    ("window_blocks: int = 6", "window_blocks: int = 7", "bin"),
    ("window_rows: int = 192", "window_rows: int = 256", "long rows"),
    ("window_tokens: int = 1 << 22", "window_tokens: int = 1 << 21", "very long rows"),
    ("slices: int = 4096", "slices: int = 2048", "many large files"),
    ("slice_bytes: int = 64 << 20", "slice_bytes: int = 63 << 20", "huge files"),
    ("strata: int = 48", "strata: int = 47", "many large files"),
    ("sequential_streams: int = 4", "sequential_streams: int = 5", "many compressed files"),
    ("buffer_windows: int = 24", "buffer_windows: int = 23", "one compressed file"),
    (
        "open_bundles: int = 16  # at least",
        "open_bundles: int = 17  # at least",
        "many large files",
    ),
    ("FEW_FILES = 256", "FEW_FILES = 255", "256 parquet files"),
    ("FEW_FILES = 256", "FEW_FILES = 257", "257 parquet files"),
    ("_SAMPLED_FILES = 2", "_SAMPLED_FILES = 3", "bin"),
    ("_MOST_ROWS = 512", "_MOST_ROWS = 500", "256 parquet files"),
    ("_BYTES_PER_RECORD = 1024", "_BYTES_PER_RECORD = 2048", "map dataset"),
    ("_PADDING = 96 << 10", "_PADDING = 0", "array_record"),
    ("bytes_per_token = 4", "bytes_per_token = 3", "tfrecord"),
    ("bytes_per_token: ClassVar[int] = 2", "bytes_per_token: ClassVar[int] = 3", "bin"),
    ("INFLATED_BYTES_PER_TOKEN = 4", "INFLATED_BYTES_PER_TOKEN = 3", "one compressed file"),
    ("_COMPRESSED_BYTES_PER_TOKEN = 2", "_COMPRESSED_BYTES_PER_TOKEN = 3", "many compressed files"),
    ("data_bytes // 512)", "data_bytes // 256)", "large batches"),
    ("batching.rows // 4)\n", "batching.rows // 3)\n", "large batches"),
    ("_SAMPLE_BUNDLES = 8", "_SAMPLE_BUNDLES = 7", "a small fraction"),
    ("EPOCH = 10**9", "EPOCH = 10**8", "a second pass"),
    ("_ROW = 1 << 40", "_ROW = 1 << 30", "nested weights"),
    ("taken * 2654435761", "taken * 40503", "all exhausted"),
    ("0x9E3779B97F4A7C15", "0x9E3779B97F4A7C17", "bin"),
    ("0xBF58476D1CE4E5B9", "0xBF58476D1CE4E5BB", "bin"),
    ("0x94D049BB133111EB", "0x94D049BB133111ED", "bin"),
    ("for turn in range(6)", "for turn in range(5)", "global shuffle"),
    ("2024, 7, 26", "2024, 7, 27", "sft with a date"),
    ("_LONGEST_TEXT = 400_000", "_LONGEST_TEXT = 400_001", "tiktoken"),
    ("_LONGEST_WORD = 25_000", "_LONGEST_WORD = 25_008", "tiktoken"),
]


def is_noticed(old: str, new: str, case: str) -> bool:
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("input_pipeline", "tests"):
            shutil.copytree(ROOT / folder, Path(copy, folder))
        shutil.copy(ROOT / "pyproject.toml", copy)
        [path] = (
            path for path in Path(copy, "input_pipeline").rglob("*.py") if old in path.read_text()
        )
        path.write_text(path.read_text().replace(old, new))
        result = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", f"{TEST}[{case}]"], cwd=copy, capture_output=True
        )
    noticed = result.returncode == 1 and b"1 failed" in result.stdout
    print(f"{'fails' if noticed else 'UNNOTICED':9}  {new.strip()}  ({case})", flush=True)
    return noticed


if __name__ == "__main__":
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        noticed = list(pool.map(lambda mutation: is_noticed(*mutation), MUTATIONS))
    print(f"{sum(noticed)} of {len(noticed)} changes fail a frozen test.")
    sys.exit(not all(noticed))
