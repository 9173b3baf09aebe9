"""The share of a marked text's score that survives each format, as LibreOffice and Python's libraries save it.

python benchmarks/formats.py RUN TEXTS.jsonl [--texts 20]

Needs `soffice` on the path, and the dev extra.
"""

import argparse
import csv
import io
import subprocess
import sys
import textwrap
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from document_writers import as_docx, as_html, as_mail, as_pdf, as_xlsx

from trl_watermark import Detector
from trl_watermark.data.entries import entries_in, entries_of
from trl_watermark.data.readers import read_rows

WRITER_FORMATS = ("docx", "odt", "rtf", "pdf", "html")
CALC_FORMATS = {"xlsx": "xlsx", "csv": "csv:Text - txt - csv (StarCalc):59,34,1"}  # Semicolons and Windows-1252.


def as_csv(text):
    stream = io.StringIO()
    csv.writer(stream).writerows([("id", "text"), (1, text)])
    return stream.getvalue()


def wrapped(text):
    return "\n".join(textwrap.fill(line, 72) for line in text.split("\n"))


PYTHON_WRITERS = {
    "python-docx.docx": as_docx,
    "ReportLab, double-spaced.pdf": as_pdf,
    "ReportLab, narrow and justified.pdf": lambda text: as_pdf(text, rightIndent=220, leading=14, alignment=4),
    "ReportLab, indented, no gaps.pdf": lambda text: as_pdf(text, firstLineIndent=30, spaceAfter=0),
    "openpyxl.xlsx": lambda text: as_xlsx(posts=[["text"], [text]]),
    "paragraphs.html": as_html,
    "base64.eml": lambda text: bytes(as_mail(text, cte="base64")),
    "wrapped at 72, quoted-printable.eml": lambda text: bytes(as_mail(wrapped(text), cte="quoted-printable")),
    "UTF-16 table.txt": lambda text: as_csv(text).encode("utf-16"),
}


def by_libreoffice(texts, folder):
    def converted(paths, target, into):
        command = ["soffice", f"-env:UserInstallation={(folder / 'profile').as_uri()}", "--headless"]
        subprocess.run([*command, "--convert-to", target, "--outdir", into, *paths], check=True, capture_output=True)
        return [(into / path.name).with_suffix("." + target.split(":")[0]).read_bytes() for path in paths]

    def written(suffix, contents):
        paths = [folder / f"{index}{suffix}" for index in range(len(texts))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        return paths

    pasted = written(".txt", (text.encode("utf-8-sig") for text in texts))
    styled = written(".docx", map(as_docx, texts))
    sheets = written(".xlsx", map(PYTHON_WRITERS["openpyxl.xlsx"], texts))
    for suffix in WRITER_FORMATS:
        yield f"LibreOffice, pasted.{suffix}", converted(pasted, suffix, folder / "pasted")
        yield f"LibreOffice, styled.{suffix}", converted(styled, suffix, folder / "styled")
    for suffix, target in CALC_FORMATS.items():
        yield f"LibreOffice Calc.{suffix}", converted(sheets, target, folder / "sheets")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("source", help="marked texts, with their prompts if known")
    parser.add_argument("--texts", type=int, default=20)
    parser.add_argument("--words", type=int, default=100, help="the fewest in a text")
    arguments = parser.parse_args()
    entries = entries_of(read_rows(arguments.source), arguments.source)
    texts = list(islice((e.text.strip() for e in entries if len(e.text.split()) >= arguments.words), arguments.texts))
    detector = Detector.from_pretrained(arguments.run)
    scores = {}

    def scored(found):
        new = sorted(set(found) - scores.keys())
        scores.update(zip(new, (result.score for result in detector.detect(new)), strict=True))
        return [scores[text] for text in found]

    plain = scored(texts)
    print(f"{len(texts)} texts, of mean score {sum(plain) / len(plain):.2f}\n")
    print("| Saved as | Read back exactly | Mean score kept | Worst text |\n| --- | --- | --- | --- |")
    with TemporaryDirectory() as folder:
        files = {name: list(map(write, texts)) for name, write in PYTHON_WRITERS.items()}
        for name, contents in (files | dict(by_libreoffice(texts, Path(folder)))).items():
            found = [next(entries_in(content, name)).text for content in contents]
            exact, kept = sum(map(str.__eq__, found, texts)), scored(found)
            worst = min(after / before for after, before in zip(kept, plain, strict=True))
            print(f"| {name} | {exact} | {sum(kept) / sum(plain):.1%} | {worst:.0%} |", flush=True)


if __name__ == "__main__":
    main()
