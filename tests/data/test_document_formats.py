"""Documents give the text that their author wrote, and no other."""

import io
import random
import textwrap
import zipfile

import docx
import pypdf
import pytest
from document_writers import as_docx, as_html, as_mail, as_odt, as_pdf, as_xlsx, as_zip, saved
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from PIL import Image

from trl_watermark import WatermarkError
from trl_watermark.data.documents.lines import Line, unwrapped
from trl_watermark.data.entries import Entry, entries_in
from trl_watermark.data.questions import built_in_questions

QUESTIONS = [question for question in built_in_questions() if question.isascii() and '"' not in question]
PARAGRAPHS = [" ".join(QUESTIONS[start : start + 3 + start % 7]) for start in range(0, 120, 10)]
TEXT = "\n\n".join(["It\u2019s a café & <more>.", *PARAGRAPHS])


def as_rtf(text):
    escaped = "".join(c if c.isascii() else f"\\u{ord(c)}?" for c in text).replace("\n\n", "\\par\n")
    return ("{\\rtf1\\ansi{\\fonttbl{\\f0 Times;}}" + escaped + "}").encode()


FILES = {
    "t.docx": lambda: as_docx(TEXT),
    "t.pdf": lambda: as_pdf(TEXT),
    "narrow.pdf": lambda: as_pdf(TEXT, rightIndent=200, leading=14, alignment=4),
    "t.xlsx": lambda: as_xlsx(posts=[["text"], [TEXT]]),
    "t.odt": lambda: as_odt(as_html(TEXT).decode().split("</title>")[1].replace("p>", "text:p>")),
    "t.html": lambda: as_html(TEXT),
    "t.rtf": lambda: as_rtf(TEXT),
    "base64.eml": lambda: bytes(as_mail(TEXT, cte="base64")),
    "quoted.eml": lambda: bytes(as_mail(TEXT, cte="quoted-printable", charset="cp1252")),
    "html.eml": lambda: bytes(as_mail(as_html(TEXT).decode(), subtype="html")),
    "wrapped.eml": lambda: bytes(as_mail("\n\n".join(textwrap.fill(part, 72) for part in TEXT.split("\n\n")))),
}


def read(content, name, **options):
    (found,) = entries_in(content, name, **options)
    return found


@pytest.mark.parametrize("name", FILES)
def test_a_text_comes_back_from_each_format(name):
    found = read(FILES[name](), name)
    assert (found.text, found.note) == (TEXT, "")


@pytest.mark.parametrize("name", ["t.docx", "t.pdf", "t.xlsx", "t.html", "t.rtf", "base64.eml", "quoted.eml"])
def test_a_document_is_known_without_its_name(name):
    assert read(FILES[name](), "-" if name == "t.html" else "misnamed.txt").text == TEXT


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_document_is_read_or_refused_by_name(name):
    content, generator = FILES[name](), random.Random(0)
    for _ in range(4):
        cut = generator.randrange(len(content))
        for damaged in (content[:cut], content[:cut] + generator.randbytes(20) + content[cut + 20 :]):
            try:
                list(entries_in(damaged, name))
            except WatermarkError as error:
                assert name in str(error)


def test_word_gives_the_text_with_changes_accepted():
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "A header"
    paragraph = document.add_paragraph("Kept ")
    for tag, text in (
        ("del", "<w:delText>cut</w:delText>"),
        ("moveFrom", "<w:t>moved</w:t>"),
        ("ins", "<w:t>new</w:t>"),
    ):
        paragraph._p.append(parse_xml(f"<w:{tag} {nsdecls('w')}><w:r>{text}</w:r></w:{tag}>"))
    paragraph.add_run("hidden").font.hidden = True
    document.add_comment(paragraph.runs[0], "A teacher's comment")
    document.add_table(1, 1).cell(0, 0).text = "In a table"
    assert read(saved(document.save), "t.docx").text == "Kept new\n\nIn a table"


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        (
            "t.odt",
            as_odt(
                "<text:tracked-changes><text:p>cut</text:p></text:tracked-changes><text:h>a<text:s/>b</text:h><text:p>c"
                "<office:annotation><text:p>comment</text:p></office:annotation>d<text:line-break/>e</text:p>"
            ),
            "a b\n\ncd\ne",
        ),
        (
            "t.rtf",
            rb"{\rtf1\ansi caf\'e9 {\deleted cut }a\line b \u-10179?\u-8704? "
            rb'{\field{\*\fldinst{HYPERLINK "https://example.org"}}{\fldrslt{\ul link}}}}',
            "café a\nb \U0001f600 link",
        ),
        (
            "t.html",
            b"<nav>Home</nav><script>x</script><div><p>caf\xe9 <b>an</b>d\n  <i>so</i><!-- c --> on</p></div>"
            b"<p hidden>no</p><ul><li>one<li>two</ul><pre>a\n  b</pre>",
            "café and so on\n\none\ntwo\n\na\n  b",
        ),
        (
            "t.html",
            '<meta charset="windows-1251"><p>Совет принял бюджет'.encode("cp1251"),
            "Совет принял бюджет",
        ),
    ],
    ids=["odt", "rtf", "html", "declared"],
)
def test_only_what_a_reader_sees_is_read(name, content, text):
    assert read(content, name).text == text


@pytest.mark.parametrize(
    ("body", "subtype"),
    [
        ("My reply.\n\nOn Monday, Bo <bo@example.org>\nwrote:\n> Their words.\n>\n> More.\n", "plain"),
        ("My reply.\n\n-----Original Message-----\nTheir words.\n", "plain"),
        ("<p>My reply.</p><hr><p><b>From:</b> Bo<br><b>Sent:</b> Monday</p><p>Their words.</p>", "html"),
        ('<p>My reply.</p><div class="gmail_quote">On Monday: <blockquote>Their words.</blockquote></div>', "html"),
    ],
)
def test_a_reply_is_judged_without_what_it_quotes(body, subtype):
    message = as_mail(body, subtype=subtype)
    message.add_attachment("Attached words.", filename="essay.txt")
    found = read(bytes(message), "t.eml")
    assert found.text == "My reply."
    assert "quotes" in found.note and "essay.txt" in found.note


def test_a_scan_says_that_it_holds_no_text():
    scan = saved(lambda stream: Image.new("L", (60, 80)).save(stream, "PDF"))
    with pytest.raises(WatermarkError, match=r"scan.pdf holds no text.*OCR"):
        read(scan, "scan.pdf")
    mixed = pypdf.PdfWriter(io.BytesIO(as_pdf("Some words.")))
    mixed.append(io.BytesIO(scan))
    assert read(saved(mixed.write), "t.pdf").note.startswith("1 of its 2 pages")


def test_a_pdf_is_refused_only_if_opening_it_needs_a_password():
    def locked(password):
        writer = pypdf.PdfWriter(clone_from=io.BytesIO(as_pdf(TEXT)))
        writer.encrypt(password, "owner", algorithm="AES-128")
        return saved(writer.write)

    assert read(locked(""), "t.pdf").text == TEXT
    with pytest.raises(WatermarkError, match="has a password"):
        read(locked("secret"), "t.pdf")


def test_a_word_split_at_the_margin_is_joined_and_a_compound_is_not():
    lines = [
        "The well-known committee said that the com-",
        "mittee would take up again the very well-",
        "known plan, which it had long been improv-",
        "ing.",
    ]
    assert unwrapped(list(map(Line, lines))) == (
        "The well-known committee said that the committee would take up again the very well-known plan, "
        "which it had long been improving."
    )


def test_a_workbook_reads_as_its_csv_would():
    posts = [["Suspect posts"], [], [None, "ID", "Text", "Likes"], [None, 7, "a_x000D_\nb", 3], [], [None, None, 42]]
    found = list(entries_in(as_xlsx(notes=[["About", "this"]], posts=posts), "t.xlsx"))
    assert [(entry.id, entry.text, entry.columns) for entry in found] == [
        ("7", "a\nb", {"Likes": "3"}),
        ("t.xlsx:3", "42", {"Likes": ""}),
    ]
    assert found[0].note.endswith("weren't read: notes.")
    two = as_xlsx(May=[["text"], ["a"]], June=[["text"], ["b"]])
    assert list(entries_in(two, "t.xlsx")) == [Entry("t.xlsx:May:1", "a"), Entry("t.xlsx:June:1", "b")]


@pytest.mark.parametrize("name", ["t.docx", "t.odt", "t.xlsx", "t.pdf"])
def test_unpacked_size_has_a_limit(name):
    content = as_pdf(TEXT * 4) if name == "t.pdf" else as_zip({"content.xml": " " * 10**6})
    with pytest.raises(WatermarkError, match="unpacks to more than the limit"):
        read(content, name, max_bytes=len(content) + 1)


def test_pictures_do_not_count_against_the_limit():
    with zipfile.ZipFile(io.BytesIO(as_docx("Words."))) as package:
        parts = {name: package.read(name) for name in package.namelist()}
    assert read(as_zip(parts | {"docProps/thumbnail.jpeg": bytes(10**7)}), "t.docx", max_bytes=10**6).text == "Words."
