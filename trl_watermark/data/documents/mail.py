"""An e-mail: what its sender wrote, without the earlier messages that it quotes."""

import email
import email.policy
import re
from typing import Any

from trl_watermark.data.decoding import encoding_of, with_plain_newlines
from trl_watermark.data.documents import require_within
from trl_watermark.data.documents.lines import Line, unwrapped
from trl_watermark.data.documents.web import parsed, shown_text

WRAP_WIDTHS = range(60, 81)

_EARLIER_MESSAGE = re.compile(
    r"^(-{2,20} ?(Original Message|Forwarded message) ?-{2,20}|Begin forwarded message:"
    r"|(_{10,80}\n+)?\*?(From|Von|De):.*\n\*?(Sent|Date|Gesendet|Envoyé|Enviado) ?:)",
    re.IGNORECASE | re.MULTILINE,
)
_QUOTATION = re.compile(r"^(On .{1,200}(\n.{0,200})?wrote:\n{1,3})?(>.*\n?)+", re.MULTILINE)


def read_eml(content: bytes, name: str, limit: int) -> tuple[str, str]:
    message = email.message_from_bytes(content.removeprefix(b"\xef\xbb\xbf"), policy=email.policy.default)
    if not message.keys():
        raise ValueError("it has no headers")
    bodies = filter(None, (message.get_body(preferencelist=(kind,)) for kind in ("plain", "html")))
    whole = next(filter(str.strip, (_text(body, name, limit) for body in bodies)), "")
    own = _QUOTATION.sub("", _EARLIER_MESSAGE.split(whole, maxsplit=1)[0])
    notes = ["The messages that it quotes weren't read."] * (own != whole)
    if attached := [part.get_filename() or "one with no name" for part in message.iter_attachments()]:
        notes.append(f"Its attachments weren't read: {', '.join(attached)}.")
    return _unwrapped(own.strip()), " ".join(notes)


def _text(body: Any, name: str, limit: int) -> str:
    payload = body.get_payload(decode=True)
    require_within(len(payload), limit, name)
    declared = body.get_content_charset()
    is_vague = declared in (None, "us-ascii", "iso-8859-1")
    text = with_plain_newlines(payload.decode(encoding_of(payload) if is_vague else declared, "replace"))
    if body.get_content_subtype() == "html":
        root = parsed(text)
        for quotation in root.xpath("//blockquote[@type='cite'] | //*[contains(@class, 'gmail_quote')]"):
            quotation.clear(keep_tail=True)
            quotation.tag, quotation.text = "p", ">"
        return shown_text(root)
    if str(body.get_param("format")).lower() == "flowed":
        return re.sub(r"(?m)(?<!^--) \n(?![>\n]) ?", "" if str(body.get_param("delsp")).lower() == "yes" else " ", text)
    return text


def _unwrapped(text: str) -> str:
    lines = [line.rstrip() for line in text.split("\n")]
    if max((len(line) for line in lines if " " in line), default=0) not in WRAP_WIDTHS:
        return text
    return unwrapped([Line(line, index > 0 and not lines[index - 1]) for index, line in enumerate(lines) if line])
