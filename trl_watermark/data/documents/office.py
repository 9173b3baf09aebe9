"""A word processor's files: the body as it reads with tracked changes accepted, without notes or comments."""

__lazy_modules__ = ["docx", "docx.oxml.ns"]

import re
import zipfile
from typing import Any

import docx
from docx.oxml.ns import qn
from lxml import etree
from striprtf.striprtf import rtf_to_text

from trl_watermark.data.documents import require_within, unpacked
from trl_watermark.data.documents.lines import from_paragraphs

ODF_UNSEEN = ("note", "annotation", "tracked-changes", "desc", "title")
ODF_SPACES = {"s": " ", "tab": "\t", "line-break": "\n"}


def read_docx(content: bytes, name: str, limit: int) -> tuple[str, str]:
    body = docx.Document(unpacked(content, name, limit)).element.body
    # A text box is stored twice, the second time as a fallback for old programs.
    hidden = ".//w:r[w:rPr/w:vanish[not(@w:val='0' or @w:val='false')]]"
    for unseen in body.xpath(f".//w:del | .//w:moveFrom | .//*[local-name()='Fallback'] | {hidden}"):
        unseen.getparent().remove(unseen)
    # The library's own `paragraphs` leave out tables, form fields and tracked insertions.
    paragraphs: dict[Any, list[str]] = {paragraph: [] for paragraph in body.iter(qn("w:p"))}
    for run in body.iter(qn("w:r")):
        paragraphs.get(next(run.iterancestors(qn("w:p")), None), []).append(run.text)
    return from_paragraphs(list(map("".join, paragraphs.values()))), ""


def read_odt(content: bytes, name: str, limit: int) -> tuple[str, str]:
    with zipfile.ZipFile(unpacked(content, name, limit)) as package:
        root = etree.fromstring(package.read("content.xml"), etree.XMLParser(resolve_entities=False))
    body = root.find("{*}body/{*}text")
    if body is None:
        raise ValueError("it has no body of text")
    etree.strip_elements(body, *(f"{{*}}{tag}" for tag in ODF_UNSEEN), with_tail=False)
    for tag, space in ODF_SPACES.items():
        for element in body.iter(f"{{*}}{tag}"):
            element.text = space * min(int(next(iter(element.attrib.values()), 1)) if tag == "s" else 1, 80)
    paragraphs = []
    for paragraph in reversed(list(body.iter("{*}p", "{*}h"))):  # A frame's paragraphs lie inside another.
        paragraphs.append("".join(paragraph.itertext()))
        paragraph.clear(keep_tail=True)
    return from_paragraphs(paragraphs[::-1]), ""


def read_rtf(content: bytes, name: str, limit: int) -> tuple[str, str]:
    markup = re.sub(r"(?:[0-9a-fA-F]{64,}+\s*+)++", "", content.decode("cp1252", "replace"))  # Pictures.
    if not markup.lstrip("ï»¿ \r\n").startswith("{\\rtf"):
        raise ValueError("it doesn't start with {\\rtf")
    require_within(len(markup), limit, name)
    # The library would keep deleted text, and add each link's address. "\*" has it skip the rest of a group.
    markup = re.sub(r"(\\\\)|\\(?:deleted|fldinst)(?![a-z0])", lambda word: word[1] or r"\* ", markup)
    markup = re.sub(r"(\\\\)|\\line(?![a-z]) ?", lambda word: word[1] or "\v", markup)  # It would end a paragraph.
    text = rtf_to_text(markup[markup.index("{") :], errors="replace")
    paragraphs = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").split("\n")
    return from_paragraphs(paragraphs).replace("\v", "\n"), ""
