import csv
import gzip
import io
import json
import sys

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from trl_watermark import WatermarkError
from trl_watermark.data.corpus import corpus_passages, corpus_prompts
from trl_watermark.data.prompts import encode_prompts, hold_out
from trl_watermark.data.readers import read_rows, read_texts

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
    "unicode.txt": 'n\tText\r\n1\t"a, b"\r\n2\tc\r\n'.encode("utf-16"),
    "unicode-column.txt": "Text\r\na, b\r\nc\r\n".encode("utf-16"),
    "unicode-title.txt": "Posts\t\r\n\t\r\nn\ttext\r\n1\ta, b\r\n2\tc\r\n".encode("utf-16"),
    "lines.json": b'{"text": "a, b"}\n{"text": "c"}\n',
    "lines.txt": b'{"text": "a, b"}\n{"text": "c"}\n',
    "tabs.tsv": b"n\ttext\n1\ta, b\n2\tc\n",
}
BAD_FILES = {
    "russian.txt is not UTF-8": ("russian.txt", "Совет собрался в понедельник и принял бюджет.".encode("cp1251")),
    "spoilt.txt is not UTF-8": ("spoilt.txt", "It\u2019s a café, isn\u2019t it".encode() + b"\xe9 so?"),
    "not a kind of file": ("photo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"),
    "lines 2 to 4 may be one quoted text": ("merged.tsv", b'id\ttext\n1\t"Mine\n2\tother\n3\this"\n'),
    "lines 2 to 3 may be one quoted text": ("merged.tsv", b'text\tid\r\n"Mine\t1\r\nhis"\t2\r\n'),
    "lines 3 to 4 may be one quoted text": ("merged.tsv", b'text\nfirst\n"Mine\nhis"\n'),
    r"Its columns: \['author', 'post'": ("posts.txt", "Author\tPost\r\nAnn\ta\r\nBo\tb\r\n".encode("utf-16")),
    ":2 is not valid JSON": ("cut.jsonl", b'{"text": "a"}\n{"te'),
    "no 'text' column": ("other.csv", b"body\nwords\n"),
    "must be quoted": ("loose.csv", b"id,text\n1,a, b\n"),
    "same name": ("twice.csv", b"text,Text\na,b\n"),
    "not valid CSV": ("open.csv", b'text\n"a\nb\n'),
    "holds int": ("number.jsonl", b'{"text": 3}'),
    "Markdown fence": ("pasted.csv", b"```csv\ntext\na\n```\n"),
    "near '```json": ("pasted.json", b"```json\n[]\n```\n"),
    "must be named .json": ("list.jsonl", b'[\n"a"\n]'),
    "limit of 20,000,000": ("bomb.jsonl.gz", gzip.compress(b"a" * 2**24) * 64),
    "deep.json is not valid JSON": ("deep.json", b"[" * 100_000),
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


@pytest.mark.parametrize(
    "content",
    [b'text\n"a, b"\nc\n', b'["a, b", "c"]', b'[\n  {\n"text": "a, b"},\n {"text": "c"}\n]', FILES["windows.jsonl"]],
)
def test_rows_on_standard_input_stay_apart(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert texts("-") == ["a, b", "c"]


@pytest.mark.parametrize(
    "text",
    [
        "Dear Ann,\nHow are you,\n",
        "Prompt\nWrite an essay.\n\nText\nHere it is.",
        "1.\tBuy milk\n2.\tGo home\n",
        "Whether by letter, text, or telephone, she kept in touch with everyone.\nAlways.",
        "[1] A citation opens it.",
        '{"name": "a model wrote this JSON"}',
        "<html>is how a page starts",
        "Subject: a draft\nTo: Ann\n\nHello.",
    ],
)
def test_prose_is_not_mistaken_for_another_format(tmp_path, text):
    (tmp_path / "t.txt").write_text(text)
    assert texts(tmp_path / "t.txt") == [text]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('n\ttext\n1\t"Yes," she said\n2\t"open\n3\tplain\n', ['"Yes," she said', '"open', "plain"]),
        ('n\ttext\n1\t"two\nlines ""quoted"""\n2\tb\n', ['two\nlines "quoted"', "b"]),
        ('n\ttext\tby\n1\t"two\nlines"\tAnn\n', ["two\nlines"]),
        ('text\r\n"two\nlines"\r\nb\r\n', ["two\nlines", "b"]),
    ],
)
def test_a_tsv_with_and_without_quoting(tmp_path, content, expected):
    (tmp_path / "t.tsv").write_bytes(content.encode())
    assert texts(tmp_path / "t.tsv") == expected


@pytest.mark.parametrize(
    "text", ["café", "It\u2019s \u201cfine\u201d \u2013 €5…", "Grüße für die schöne Straße", "¿Qué pasó, señor?"]
)
def test_windows_1252_however_late_it_shows(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(("n;text\r\n" + "1;plain words\r\n" * 10_000 + f"2;{text}\r\n").encode("cp1252"))
    assert texts(tmp_path / "t.csv")[-1] == text


def test_a_folder_names_what_it_does_not_read(tmp_path, caplog):
    for name in ("a.txt", "old.doc", ".hidden.txt", "~$open.docx"):
        (tmp_path / name).write_text("words")
    assert texts(tmp_path) == ["words"]
    assert [message.split()[0] for message in caplog.messages] == [str(tmp_path / "old.doc")]


def test_any_split_of_a_hub_dataset(tmp_path, monkeypatch):
    for repository, split in (("two", "train_sft"), ("two", "test"), ("one", "test")):
        (tmp_path / repository / "data").mkdir(parents=True, exist_ok=True)
        (tmp_path / repository / f"data/{split}-00000-of-00001.jsonl").write_text(json.dumps({"text": split}))
    load = datasets.load_dataset  # A folder is laid out and read as a repository is.
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda name, config, **options: load(str(tmp_path / name.removeprefix("owner/")), config, **options),
    )
    assert list(read_texts("owner/two:train_sft")) == ["train_sft"]
    assert list(read_texts("owner/two:default/test")) == list(read_texts("owner/one")) == ["test"]
    (tmp_path / "one/README.md").write_text("---\nconfigs:\n- {config_name: c++, data_dir: data}\n---\n")
    assert list(read_texts("owner/one:c++/test")) == ["test"]
    with pytest.raises(WatermarkError, match=r"no 'train' split.*train_sft"):
        list(read_texts("owner/two"))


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


def test_one_column_from_a_spreadsheet_that_separates_with_semicolons(tmp_path):
    (tmp_path / "posts.csv").write_bytes(b'text\r\nOf 1,500 votes, half\r\n"one; two"\r\n')
    assert list(read_texts(str(tmp_path / "posts.csv"))) == ["Of 1,500 votes, half", "one; two"]
