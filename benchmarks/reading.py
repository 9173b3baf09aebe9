"""The CPU time that `trlwm detect` spends reading each format, before any model sees the texts.

python benchmarks/reading.py
"""

import csv
import io
import json
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from document_writers import as_docx, as_html, as_mail, as_pdf, as_xlsx

from trl_watermark.data.copies import NearCopies
from trl_watermark.data.corpus import corpus_passages
from trl_watermark.data.entries import entries_in

WORDS_PER_TEXT = 100
SIZES = (5, 1000)  # Paragraphs of a document, or rows of a table.


def as_csv(cells, column="text"):
    stream = io.StringIO()
    csv.writer(stream).writerows([("id", column), *enumerate(cells)])
    return stream.getvalue()


def conversation(text):
    return [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": text}]


WRITERS = {
    "text.txt": lambda texts: "\n\n".join(texts).encode(),
    "rows.jsonl": lambda texts: "\n".join(json.dumps({"text": text}) for text in texts).encode(),
    "rows.csv": lambda texts: as_csv(texts).encode(),
    "Windows-1252.csv": lambda texts: as_csv([*texts, "café"]).encode("cp1252", "replace"),
    "conversations.csv": lambda texts: as_csv(map(conversation, texts), "messages").encode(),
    "rows.xlsx": lambda texts: as_xlsx(posts=[("id", "text"), *enumerate(texts)]),
    "text.docx": lambda texts: as_docx("\n\n".join(texts)),
    "text.rtf": lambda texts: ("{\\rtf1 " + "\\par ".join(texts) + "}").encode("cp1252", "replace"),
    "text.html": lambda texts: as_html("\n\n".join(texts)),
    "text.eml": lambda texts: bytes(as_mail("\n\n".join(texts))),
    "text.pdf": lambda texts: as_pdf("\n\n".join(texts)),
}


def milliseconds(work, *arguments):
    """The best of three, so without the libraries' imports."""
    times = []
    for _ in range(3):
        start = time.process_time()
        work(*arguments)
        times.append(time.process_time() - start)
    return f"{1000 * min(times):,.1f}"


def read(content, name):
    return list(entries_in(content, name))


def trace_copies(texts):
    return list(map(NearCopies().original_of, range(len(texts)), texts))


def main():
    texts = [" ".join(text.split()) for text in corpus_passages("train", max(SIZES), WORDS_PER_TEXT)]
    print("| File |", " | ".join(f"{size * WORDS_PER_TEXT:,} words, ms" for size in SIZES), "|")
    print("| --- " * (len(SIZES) + 1) + "|")
    for name, write in WRITERS.items():
        print(f"| {name} |", " | ".join(milliseconds(read, write(texts[:size]), name) for size in SIZES), "|")
    print("| near-copies |", " | ".join(milliseconds(trace_copies, texts[:size]) for size in SIZES), "|")


if __name__ == "__main__":
    main()
