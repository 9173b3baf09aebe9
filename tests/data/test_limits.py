"""Input past a stated limit is refused by a real process, under a cap on its memory and time."""

import gzip
import resource
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest


def repeated(piece, mebibytes):
    return gzip.compress(piece * (2**20 // len(piece))) * mebibytes


BOMBS = {
    "line.txt.gz": lambda: repeated(b"a", 4096),
    "lines.txt.gz": lambda: repeated(b"a" * 63 + b"\n", 4096),
    "row.jsonl.gz": lambda: repeated(b"a", 4096),
    "list.json.gz": lambda: repeated(b'"' + b"a" * 1020 + b'",\n', 4096),
    "cell.csv.gz": lambda: gzip.compress(b'text\n"') + repeated(b"a" * 63 + b"\n", 4096),
}


def capped_detect(path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**29, 3 * 2**29))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    command = [sys.executable, "-m", "trl_watermark", "detect", "unread", path]
    return subprocess.run(command, capture_output=True, text=True, preexec_fn=cap)


@pytest.mark.parametrize("name", BOMBS)
def test_a_file_that_unpacks_to_gigabytes(tmp_path, name):
    (tmp_path / name).write_bytes(BOMBS[name]())
    result = capped_detect(tmp_path / name)
    assert result.returncode == 1 and "limit" in result.stderr and result.stderr.count("\n") == 1


def test_a_parquet_cell_past_the_limit(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * 10**8]}), tmp_path / "t.parquet", compression="zstd")
    assert "limit of 80,000,000 bytes" in capped_detect(tmp_path / "t.parquet").stderr
