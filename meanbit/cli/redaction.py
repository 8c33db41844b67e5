"""The last guard on output: no key or password, and no terminal codes from users' text."""

import os
import re
from typing import Any, TextIO

_URL_PASSWORD = re.compile(r"(?<=://)[^\s/:@]*(?::\S{0,512})?@(?=[\w\[])")
_URL_KEY = re.compile(r"([?&][\w-]{0,40}(?:key|token|secret|password)=)[^\s&'\")]+", re.IGNORECASE)
_SECRET_NAME = re.compile(r"API_?KEY|(?:^|_)TOKEN$|PASSWORD|SECRET|CREDENTIALS$", re.IGNORECASE)
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_OPTION = re.compile(
    r"`(alias|allow_pickle|changes|code_bytes|codec|collection|copies|index|rescore|scores|to|vector)(?:=([^`]+))?`"
)
# Hiding a shorter value would blank out ordinary words and numbers.
_SHORTEST_SECRET = 8


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and _SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return _URL_KEY.sub(r"\1***", _URL_PASSWORD.sub("***@", text))


def with_flags(text: str) -> str:
    """Adapters name an option as `code_bytes=8`, which here is --code-bytes 8."""
    return _OPTION.sub(
        lambda found: f"--{found[1].replace('_', '-')} {found[2] or ''}".rstrip(), text
    )


def printable(text: str) -> str:
    """Redacted text, with flags for options, and control characters spelled out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], with_flags(redact(text)))


class RedactedStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact(text) if isinstance(text, str) else text)
        return len(text)

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":
            raise AttributeError("bytes would pass unredacted")
        return getattr(self._stream, name)
