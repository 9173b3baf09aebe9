"""Turning bytes into text."""

__lazy_modules__ = ["charset_normalizer"]

import codecs
import json

from charset_normalizer import from_bytes

HEAD_BYTES = 16 * 2**20  # A file's encoding is told from this much of it.


def encoding_of(head: bytes, legacy: str = "cp1252") -> str:
    """Unicode, or else `legacy` if that reads as a language: the 8-bit encodings can't be told from each other."""
    encoding = json.detect_encoding(head)
    try:
        codecs.getincrementaldecoder(encoding)().decode(head, final=len(head) < HEAD_BYTES)
    except UnicodeDecodeError:
        damaged = head.decode(errors="replace")
        is_mostly_utf8 = len(damaged) - len(damaged.encode("ascii", "ignore")) >= 2 * damaged.count("\ufffd")
        if is_mostly_utf8 or not from_bytes(head, cp_isolation=[legacy], enable_fallback=False):
            raise
        return legacy
    return encoding


def with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
