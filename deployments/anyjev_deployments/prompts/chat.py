"""A model's chat template and tokenizer, used so that callers' text can only ever be text."""

import json
from datetime import date
from typing import Any

from tokenizers import Tokenizer

from anyjev_core.errors import SetupError

Tokens = tuple[int, ...]

_SLOT = "ANYJEVMESSAGE"
_THINKING_BLOCKS = {"<think>": "</think>", "<seed:think>": "</seed:think>", "[THINK]": "[/THINK]"}
# Some templates print today's date, which would change every reading overnight.
_TEMPLATE_DATE = date(2025, 1, 1)


class Chat:
    """One user turn and the start of the reply: `opening`, the message, `closing`.

    The template is rendered once, around a placeholder, so it never sees what a caller wrote.
    """

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise SetupError("the model has no chat template; use an instruction-tuned one")
        rendered = tokenizer.apply_chat_template(
            [{"role": "user", "content": _SLOT}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            strftime_now=_TEMPLATE_DATE.strftime,
        )
        if rendered.count(_SLOT) != 1:
            raise SetupError("the model's chat template does not show the user's message exactly once")
        self.opening, closing = rendered.split(_SLOT)
        self.closing = _without_open_thought(closing)

        spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        self._full = Tokenizer.from_str(json.dumps(spec))
        # Markers such as <think> are added tokens without being special ones, so all of them go. Runs of
        # white space, which some vocabularies add in the same way, are ordinary text.
        markers = [token for token in spec["added_tokens"] if token["content"].strip(" \t\n▁")]
        self._markers = {token["id"]: token["content"] for token in markers}
        self._markers.pop(tokenizer.unk_token_id if spec["model"]["type"] == "Unigram" else None, None)
        spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] not in self._markers]
        self._plain = Tokenizer.from_str(json.dumps(spec))

    def trusted(self, text: str) -> Tokens:
        """Our own text, in which the template's markers count."""
        return _encode(self._full, text)

    def ending(self, text: str) -> Tokens:
        """Our own text, as it is split in the middle of a prompt."""
        return _in_context(self._full, ".", text, "")

    def plain(self, text: str) -> Tokens:
        """Lines that hold a caller's text, split as they are in the middle of a prompt."""
        tokens = _in_context(self._plain, "\n", text, "A" if text.endswith("\n") else "")
        if self._markers.keys().isdisjoint(tokens):
            return tokens
        # A vocabulary can also hold a marker as an ordinary piece.
        return tuple(piece for token in tokens for piece in self._spelt_out(token))

    def next_token(self, ending: str, word: str) -> int | None:
        """The id of `word` if it is one token after a prompt that ends in `ending`."""
        before, after = self.ending(ending), self.ending(ending + word)
        if after[:-1] != before or after[-1] in self._markers:
            return None
        return after[-1] if word.strip() in (self._full.id_to_token(after[-1]) or "") else None

    def _spelt_out(self, token: int) -> list[int]:
        if token not in self._markers:
            return [token]
        pieces = (_in_context(self._plain, "\n", character, "") for character in self._markers[token])
        return [piece for tokens in pieces for piece in tokens if piece not in self._markers]


def _encode(tokenizer: Tokenizer, text: str) -> Tokens:
    return tuple(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _in_context(tokenizer: Tokenizer, before: str, text: str, after: str) -> Tokens:
    """The tokens of `text` between two neighbours.

    On its own, a piece of text gains a leading space from SentencePiece, and byte-level BPE joins its
    trailing line breaks.
    """
    lead = _encode(tokenizer, before)
    trail = _encode(tokenizer, before + after)[len(lead) :]
    tokens = _encode(tokenizer, before + text + after)
    end = len(tokens) - len(trail)
    if tokens[: len(lead)] == lead and tokens[end:] == trail:
        return tokens[len(lead) : end]
    return _encode(tokenizer, text)


def _without_open_thought(closing: str) -> str:
    """Close a thinking block that the template opens whatever it is told."""
    for start, end in _THINKING_BLOCKS.items():
        if closing.rfind(start) > closing.rfind(end):
            return f"{closing.rstrip()}\n\n{end}\n\n"
    return closing
