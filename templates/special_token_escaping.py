"""Prevents request text from being tokenized as special tokens.

A rendered prompt does not record the origin of each character, so the request is tainted before it
is rendered. The taint marker is a long random number, which passes unchanged through `tojson`,
`repr`, `trim` and `upper`. A taint marker flags the preceding character as untrusted, and is
inserted

- after each character that can open a special token. The rest of the token need not follow yet:
  a template may join two strings, or delete the middle of a string;
- after the first word of a name, key or value if a special token has the same first word, since
  templates put brackets around such strings: `<` + key + `>`.

A taint marker also stops a template from matching a word: see `directives` and `mask_word`.

After rendering, the taint markers are removed, and the prompt is split inside each special token
that holds an untrusted character. No other split is made, so ordinary text tokenizes unchanged.
"""

import re
import secrets
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from ferrule.parsers import Call

from .conversation import Conversation, Message
from .directives import DirectiveMatcher
from .errors import PromptTooLongError
from .interpreter import TaintedString

MAX_PROMPT_CHARACTERS = 8_000_000
# The limit on taint markers per conversation. A taint marker adds 24 characters.
MAX_MARKS = 250_000

_TAINT_MARKER = str(10**23 + secrets.randbelow(9 * 10**23))
_FIRST_WORD = re.compile(r"\W*+(\w+)")

# Templates use these words as keys and in comparisons, so they must not be tainted.
_SCHEMA_WORDS = frozenset(
    {"function", "name", "description", "parameters", "type", "properties", "required", "items"}
    | {"enum", "default", "title", "format", "examples", "nullable", "anyOf", "oneOf", "allOf"}
    | {"object", "array", "string", "number", "integer", "boolean", "null"}
)


def remove_taint_markers(text: str) -> str:
    return text.replace(_TAINT_MARKER, "")


def mask_word(word: str) -> str:
    """Return a string that renders as `word` but does not equal it inside a template."""
    return TaintedString(word + _TAINT_MARKER, _TAINT_MARKER)


def truncate_tainted_text(text: str, max_characters: int) -> str:
    """Return the first `max_characters` characters of `text`, with their taint markers."""
    prefix = re.match(f"(?:.(?:{_TAINT_MARKER})*){{0,{max_characters}}}", text, re.DOTALL)
    return prefix[0] if prefix else ""


def _map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Copy JSON data, with `transform` applied to every key and string."""
    if isinstance(value, str):
        return transform(value)
    if isinstance(value, Mapping):
        return {_map_strings(k, transform): _map_strings(v, transform) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, transform) for item in value]
    return value


def _compile_alternation(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts))) or "(?!)")


class SpecialTokenEscaper:
    def __init__(self, special_tokens: Collection[str], directives: DirectiveMatcher) -> None:
        self._directives = directives
        # A single character cannot be split, and some vocabularies list whitespace runs as special.
        self._tokens = {token for token in special_tokens if len(token) > 1 and token.strip()}
        self._lengths: dict[str, set[int]] = defaultdict(set)
        for token in self._tokens:
            self._lengths[token[:2]].add(len(token))
        self._first_characters = _compile_alternation({token[0] for token in self._tokens})
        # A token that starts with a word character or whitespace is matched whole: a taint marker
        # after every "s" would break the template's comparisons with `"string"`.
        self._token_starts = _compile_alternation(
            {token if re.match(r"[\w\s]", token) else token[0] for token in self._tokens}
        )
        self._words = {word[1] for token in self._tokens if (word := _FIRST_WORD.match(token))}

    def taint_conversation(self, conversation: Conversation) -> Conversation:
        return _ConversationTainter(
            self._token_starts, self._words, self._directives
        ).taint_conversation(conversation)

    def split_prompt(self, rendered: str) -> tuple[str, ...]:
        """Remove the taint markers, and split inside each special token that is tainted."""
        *tainted_runs, _ = rendered.split(_TAINT_MARKER)
        marker_offsets = list(accumulate(map(len, tainted_runs)))
        text = remove_taint_markers(rendered)
        split_offsets = []
        for token_start in self._first_characters.finditer(text):
            start = token_start.start()
            next_marker_index = bisect_right(marker_offsets, start)
            if next_marker_index == len(marker_offsets):
                break
            if marker_offsets[next_marker_index] <= self._find_token_end(text, start):
                split_offsets.append(start + 1)
        return tuple(text[start:end] for start, end in pairwise([0, *split_offsets, len(text)]))

    def _find_token_end(self, text: str, start: int) -> int:
        """Return the end offset of the longest special token at `start`, or else `start`."""
        ends = (start + length for length in self._lengths.get(text[start : start + 2], ()))
        return max((end for end in ends if text[start:end] in self._tokens), default=start)


class _ConversationTainter:
    """Taints one conversation. Raises `PromptTooLongError` as soon as it exceeds a limit."""

    def __init__(
        self, token_starts: re.Pattern[str], words: Collection[str], directives: DirectiveMatcher
    ) -> None:
        self._directives = directives
        self._token_starts = token_starts
        self._words = words
        self._remaining_characters = MAX_PROMPT_CHARACTERS
        self._remaining_taint_markers = MAX_MARKS

    def taint_conversation(self, conversation: Conversation) -> Conversation:
        return replace(
            conversation,
            messages=[self._taint_message(message) for message in conversation.messages],
            tools=_map_strings(conversation.tools, self._taint_json_string),
            response_schema=_map_strings(conversation.response_schema, self._taint_json_string),
            template_args=_map_strings(conversation.template_args, self._taint_text),
        )

    def _taint_message(self, message: Message) -> Message:
        allows_directives = message.role in ("system", "user")
        # Ids need no taint marker: they only pair results with calls, and the prompt uses new ids.
        return replace(
            message,
            content=self._taint_text(message.content, keep_directives=allows_directives),
            reasoning=self._taint_text(message.reasoning),
            name=self._taint_json_string(message.name),
            calls=tuple(
                Call(
                    self._taint_json_string(call.name),
                    _map_strings(call.arguments, self._taint_json_string),
                    call.id,
                )
                for call in message.calls
            ),
        )

    def _taint_text(self, text: str, *, keep_directives: bool = False) -> str:
        self._remaining_characters -= len(text)
        if self._remaining_characters < 0:
            raise _build_length_error(f"{MAX_PROMPT_CHARACTERS:,} characters")
        slashes = self._directives.embedded_slash if keep_directives else self._directives.any_slash
        return self._insert_taint_markers(
            slashes, self._insert_taint_markers(self._token_starts, text)
        )

    def _insert_taint_markers(self, pattern: re.Pattern[str], text: str) -> str:
        tainted, count = pattern.subn(_insert_taint_marker, text, self._remaining_taint_markers + 1)
        self._remaining_taint_markers -= count
        if self._remaining_taint_markers < 0:
            raise _build_length_error(f"{MAX_MARKS:,} characters that could open a special token")
        return tainted

    def _taint_json_string(self, text: str) -> str:
        if isinstance(text, TaintedString):
            return TaintedString(self._taint_text(text), _TAINT_MARKER)
        word = _FIRST_WORD.match(text, endpos=MAX_PROMPT_CHARACTERS)
        if not word or word[1] not in self._words or text in _SCHEMA_WORDS:
            return self._taint_text(text)
        head, rest = text[: word.end()], text[word.end() :]
        return TaintedString(
            self._taint_text(head) + _TAINT_MARKER + self._taint_text(rest), _TAINT_MARKER
        )


def _insert_taint_marker(token_start: re.Match[str]) -> str:
    return token_start[0] + _TAINT_MARKER


def _build_length_error(limit: str) -> PromptTooLongError:
    # Clients detect an overflow by "prompt is too long" or "exceeds the context window".
    return PromptTooLongError(
        f"prompt is too long: over the limit of {limit}; the input exceeds the context window"
    )
