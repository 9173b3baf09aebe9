"""HTML: what a browser would show of the page's own content."""

import re
from typing import Any

from charset_normalizer.utils import any_specified_encoding
from lxml import etree

from trl_watermark.data.decoding import encoding_of, with_plain_newlines
from trl_watermark.data.documents import require_within

UNSEEN = {"head", "script", "style", "template", "noscript", "svg", "nav", "footer", "aside", "button", "select", "del"}
PARAGRAPHS = {"p", "pre", "blockquote", "ul", "ol", "dl", "table", "hr", "article", *(f"h{n}" for n in range(1, 7))}
LINES = {"div", "li", "tr", "dt", "dd", "section", "header", "figcaption", "caption", "address", "summary"}

_HIDDEN = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden")
_PREFORMATTED = re.compile(r"white-space\s*:\s*(pre|break-spaces)")


def read_html(content: bytes, name: str, limit: int) -> tuple[str, str]:
    declared = any_specified_encoding(content)
    # Browsers read Latin-1 as Windows-1252.
    legacy = "cp1252" if declared in (None, "latin_1", "ascii", "utf_8") else str(declared)
    markup = re.sub(r";base64,[\w+/=]+", "", content.decode(encoding_of(content, legacy)))
    require_within(len(markup), limit, name)
    return shown_text(parsed(markup)), ""


def parsed(markup: str) -> Any:
    parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    root = etree.fromstring(with_plain_newlines(markup).encode(errors="replace") or b" ", parser)
    for error in parser.error_log.filter_from_fatals():  # The parser has then dropped the rest.
        raise ValueError(error.message)
    return etree.Element("html") if root is None else root


def shown_text(root: Any) -> str:
    page = _Page()
    keeps_spaces = [False]
    walk = etree.iterwalk(root, events=("start", "end"))
    for event, element in walk:
        style = element.get("style", "")
        is_unseen = element.tag in UNSEEN or "hidden" in element.attrib or _HIDDEN.search(style)
        if not is_unseen:
            page.end_line(2 if element.tag in PARAGRAPHS else int(element.tag in LINES))
        if event == "end":
            keeps_spaces.pop()
            page.write(" " if element.tag in ("td", "th") else "", keeps_spaces=False)
            page.write(element.tail or "", keeps_spaces[-1])
            continue
        keeps_spaces.append(keeps_spaces[-1] or element.tag == "pre" or bool(_PREFORMATTED.search(style)))
        if is_unseen:
            walk.skip_subtree()
        elif element.tag == "br":
            page.num_breaks += 1
        else:
            page.write(element.text or "", keeps_spaces[-1])
    return "".join(page.pieces).strip()


class _Page:
    """Breaks wait for the next words, so that those of nested blocks don't add up."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.num_breaks = 0
        self.needs_space = False

    def end_line(self, num_breaks: int) -> None:
        self.num_breaks = max(self.num_breaks, num_breaks)

    def write(self, text: str, keeps_spaces: bool) -> None:
        words = text if keeps_spaces else " ".join(text.split())
        if words:
            is_spaced = self.needs_space or (text[0].isspace() and not keeps_spaces)
            self.pieces += ["\n" * min(self.num_breaks, 2) or " " * is_spaced, words]
            self.num_breaks = 0
        if text:
            self.needs_space = text[-1].isspace() and not keeps_spaces
