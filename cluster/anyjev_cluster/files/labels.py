"""From what a person wrote in the label column to an option."""

import json
import re
from typing import Any

from anyjev_cluster.files.states import folded
from anyjev_core.canonical import canonical
from anyjev_core.questions import Question
from anyjev_core.trace import UNLABELLED

_NOUL_SPELLINGS = (("false", "no", "n", "0"), ("true", "yes", "y", "1"))
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0+")


class LabelReader:
    def __init__(self, question: Question) -> None:
        form = canonical(question)
        spellings: list[tuple[str, ...]]
        if form.kind == "noul":
            spellings = list(_NOUL_SPELLINGS)
        elif form.kind == "choice":
            spellings = [(name,) for name in form.options]
        elif any(text.strip().isdecimal() for text in form.descriptions):
            spellings = [(text,) for text in form.descriptions]  # "1" is then a level's text, not its place.
        else:
            spellings = list(zip(form.descriptions, form.options, strict=True))
        self._names = [names[0] for names in spellings]
        self._by_spelling: dict[str, set[int]] = {}
        for option, names in enumerate(spellings):
            for name in names:
                self._by_spelling.setdefault(_loose(name), set()).add(option)

    def index(self, label: Any) -> int:
        """The option's index, or `UNLABELLED` for an empty cell. Raises `ValueError` if it names none or several."""
        text = label if isinstance(label, str) else json.dumps(label, ensure_ascii=False, sort_keys=True)
        if label is None or label != label or not text.strip():  # pandas writes a missing value as NaN.
            return UNLABELLED
        for exact in (text, text.strip()):
            if self._names.count(exact) == 1:
                return self._names.index(exact)
        found = self._by_spelling.get(_loose(text), set())
        if len(found) == 1:
            return min(found)
        names = ", ".join(map(repr, [self._names[option] for option in sorted(found)] or self._names))
        raise ValueError(f"the label {text!r} {'could be any' if found else 'is none'} of {names[:400]}")


def _loose(text: str) -> str:
    text = folded(text)
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(text)) else text
