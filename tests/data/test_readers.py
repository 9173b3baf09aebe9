import csv
import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from trl_watermark import WatermarkError
from trl_watermark.data.corpus import corpus_passages, corpus_prompts
from trl_watermark.data.prompts import encode_prompts, hold_out
from trl_watermark.data.readers import read_rows

FILES = {
    "plain.jsonl": b'{"text": "a, b"}\n{"text": "c"}\n',
    "windows.jsonl": b'\xef\xbb\xbf{"Text": "a, b"}\r\n{"Text": "c"}\r\n\r\n',
    "packed.jsonl.gz": gzip.compress(b'"a, b"\n"c"'),
    "list.json": b'[{"text": "a, b"}, {"text": "c"}]',
    "commas.csv": b'n,text\n1,"a, b"\n2,c\n,\n',
    "semicolons.CSV": b"\xef\xbb\xbfn; Text \r\n1;a, b\r\n2;c\r\n",
    "title.csv": b"Suspect texts;\r\n;\r\nn;text\r\n1;a, b\r\n2;c\r\n",
    "separator.csv": b'sep=,\nn, text\n1, "a, b"\n2, c\n',
    "wide.tsv": "n\ttext\r\n1\ta, b\r\n2\tc\r\n".encode("utf-16"),
    "wide.jsonl": '"a, b"\n"c"'.encode("utf-16-be"),
    "tabs.tsv": b"n\ttext\n1\ta, b\n2\tc\n",
}
BAD_FILES = {
    "not UTF-8": ("latin.txt", b"caf\xe9"),
    "export the text": ("sheet.xlsx", b"PK\x03\x04\x14\0\0\0"),
    ":2 is not valid JSON": ("cut.jsonl", b'{"text": "a"}\n{"te'),
    "no 'text' column": ("other.csv", b"body\nwords\n"),
    "must be quoted": ("loose.csv", b"text\na, b\n"),
    "same name": ("twice.csv", b"text,Text\na,b\n"),
    "not valid CSV": ("open.csv", b'text\n"a\nb\n'),
    "holds int": ("number.jsonl", b'{"text": 3}'),
    "Markdown fence": ("pasted.csv", b"```csv\ntext\na\n```\n"),
    "near '```json": ("pasted.json", b"```json\n[]\n```\n"),
    "must be named .json": ("list.jsonl", b'[\n"a"\n]'),
    "limit of 20,000,000": ("bomb.jsonl.gz", gzip.compress(b"a" * 2**24) * 64),
    "not valid JSON: maximum recursion": ("deep.json", b"[" * 100_000),
    "not valid Parquet": ("empty.parquet", b"nothing"),
}


def texts(path):
    return [row.text() for row in read_rows(str(path))]


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert texts(tmp_path / name) == ["a, b", "c"]


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files_are_named(tmp_path, message):
    name, content = BAD_FILES[message]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(WatermarkError, match=message):
        texts(tmp_path / name)


def test_a_folder_with_text_and_parquet(tmp_path):
    (tmp_path / "a.txt").write_text("one\ntext")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["b", None]}), tmp_path / "b.parquet")
    assert texts(tmp_path) == ["one\ntext", "b", ""]


def test_an_empty_row_does_not_shift_ids(tmp_path):
    (tmp_path / "t.csv").write_text("text\na\n\nb\n")
    assert [row.location.rsplit(":")[-1] for row in read_rows(str(tmp_path / "t.csv"))] == ["1", "3"]


@example(rows=[" a leading space"])
@given(rows=st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r")), max_size=4))
def test_any_text_survives_csv_and_json_lines(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("rows")
    with (folder / "t.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([("n", "text"), *enumerate(rows)])
    lines = (json.dumps({"text": row}, ensure_ascii=False) + "\n" for row in rows)
    (folder / "t.jsonl").write_text("".join(lines), encoding="utf-8")
    assert texts(folder / "t.jsonl") == texts(folder / "t.csv") == rows


def test_each_form_of_prompt(tokenizer):
    turns = [{"role": "the", "content": "of"}, {"role": "assistant", "content": "and"}]
    ids = tokenizer("we of").input_ids
    rows = [
        {"prompt": "we"},
        {"prompt": " "},
        {"messages": turns},
        {"input_ids": [0, *ids], "attention_mask": [0, 1, 1]},
    ]
    prompts = encode_prompts([*rows, {"text": "of " * 100}], tokenizer, 50)
    assert [tokenizer.decode(prompt.ids) for prompt in prompts] == ["we", "the of we", "we of", " ".join(["of"] * 32)]


@pytest.mark.parametrize("mask", [[1], [1, 1, 1], "11", 1])
def test_a_mask_must_fit_its_tokens(tokenizer, mask):
    with pytest.raises(WatermarkError, match="as long as 'input_ids'"):
        encode_prompts([{"input_ids": [2, 3], "attention_mask": mask}], tokenizer, 50)


def test_held_out_text_is_never_trained_on(tmp_path, tokenizer, words):
    (tmp_path / "p.txt").write_text("\n".join(words[:20] * 3))
    training, held_out = hold_out(
        encode_prompts(read_rows(str(tmp_path / "p.txt"), text_per_line=True), tokenizer, 50), 100
    )
    assert (len(training), len(held_out)) == (48, 4)
    assert not any(prompt in training for prompt in held_out)
    assert not set(corpus_prompts("train")) & set(corpus_prompts("held_out"))
    assert not set(corpus_passages("train", 5000, 64)) & set(corpus_passages("held_out", 5000, 64))
