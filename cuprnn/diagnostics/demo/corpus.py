"""The text to learn, as numbers."""

from collections import Counter
from pathlib import Path

import numpy as np

_LEAST_CHARACTERS = 2_000
_MOST_CHARACTERS = 10_000_000  # more than the demo gets through
_MOST_SYMBOLS = 512  # the input is one-hot, so a step's cost grows with the alphabet
_MOST_HELD_OUT = 20_000
_PROSE = 0.6  # a paragraph with a smaller share of letters is a table or a grammar
_UNKNOWN = "\N{REPLACEMENT CHARACTER}"


def python_topics() -> str:
    """The prose behind `help()`, which comes with Python."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ValueError("this Python comes without its documentation topics; pass --text FILE") from None
    # Topics repeat whole sections of each other, which would put training text among the held-out.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    return "\n\n".join(text for text in paragraphs if sum(map(str.isalpha, text)) > _PROSE * len(text))


def read_text(path: Path, encoding: str = "utf-8") -> str:
    """The start of a file."""
    try:
        with path.open(encoding=encoding) as file:
            text = file.read(_MOST_CHARACTERS)
    except LookupError:
        raise ValueError(f"there is no text encoding {encoding!r}; try utf-8, utf-16 or cp1252") from None
    except UnicodeError:
        raise ValueError(
            f"{path} is not a text file in {encoding}; pass --encoding utf-16, cp1252 or whichever it has"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} is not a text file in {encoding}; if it is UTF-16, pass --encoding utf-16")
    return text.removeprefix("\N{BYTE ORDER MARK}")


class Corpus:
    """`training` and `held_out` are indices into `alphabet`. The held-out part is the end of the text."""

    def __init__(self, text: str) -> None:
        if len(text) < _LEAST_CHARACTERS:
            raise ValueError(f"the text has {len(text):,} characters; the demo needs {_LEAST_CHARACTERS:,}")
        self.alphabet = [symbol for symbol, _ in Counter(text).most_common()]
        if len(self.alphabet) > _MOST_SYMBOLS:
            self.alphabet[_MOST_SYMBOLS - 1 :] = [_UNKNOWN]
        index = {symbol: position for position, symbol in enumerate(self.alphabet)}
        ids = np.array([index.get(symbol, _MOST_SYMBOLS - 1) for symbol in text], np.int32)
        self.training, self.held_out = np.split(ids, [-min(len(ids) // 10, _MOST_HELD_OUT)])

    def frequencies(self) -> np.ndarray:
        """Each symbol's share of the training text, and never zero."""
        counts = np.bincount(self.training, minlength=len(self.alphabet)) + 1
        return counts / counts.sum()

    def baseline(self) -> float:
        """The held-out loss, in bits per character, of knowing only how common each one is."""
        return float(-np.log2(self.frequencies()[self.held_out]).mean())


def columns(ids: np.ndarray, count: int) -> np.ndarray:
    """(T, count): the text cut into pieces that are read side by side."""
    return np.ascontiguousarray(ids[: len(ids) // count * count].reshape(count, -1).T)
