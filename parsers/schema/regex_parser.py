r"""Parses an ECMAScript regular expression, with the semantics of the `u` flag.

Syntax that the `u` flag rejects is accepted where it has one unambiguous meaning, because schemas
are generated from many languages: an escaped punctuation mark, a literal brace or bracket and
`[\w-.]` as in ECMAScript's Annex B; `(?i)`, `(?P<name>`, `\A`, `\Z`, `{,n}`, `[[:digit:]]` and
atomic groups as in Python and PCRE.

`regress` parses ECMAScript too, but exposes no syntax tree to build a grammar from, and its
matcher has no timeout and holds the GIL. The tests use it as the reference.
"""

import functools
import re
from dataclasses import replace

from . import character_sets as sets
from .character_sets import CharacterSet
from .regex_ast import (
    Alternation,
    AtomicGroup,
    Backreference,
    CaptureGroup,
    Concatenation,
    Lookaround,
    RegexAnchor,
    RegexNode,
    Repetition,
)
from .time_budget import SchemaError, get_remaining_seconds

MAX_GROUP_DEPTH = 32
# A backreference by name expands to one backreference per group of that name.
_MAX_GROUPS_PER_NAME = 8
# Both regex engines count in 32 bits, and no context window holds this many characters.
_UNBOUNDED_COUNT = 10**9

_QUANTIFIER = r"[*+?]|\{(?P<min>[0-9]+|(?=,[0-9]))(?P<comma>,(?P<max>[0-9]*))?\}"
_GROUP_NAME = r"(?P<name>(?!\d)[\w$]+)"
_HEX = "[0-9A-Fa-f]"
_SURROGATE_PAIR = rf"u([Dd][89ABab]{_HEX}{{2}})\\u([Dd][C-Fc-f]{_HEX}{{2}})"
_HEX_ESCAPE = rf"x({_HEX}{{2}})|u({_HEX}{{4}})|U({_HEX}{{8}})|[ux]\{{({_HEX}+)\}}"
_SIMPLE_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_CONTROL_ESCAPES = {"t": "\t", "n": "\n", "v": "\v", "f": "\f", "r": "\r", "b": "\b"}
_CLASS_ESCAPES = {"d": sets.DIGITS, "w": sets.WORD_CHARACTERS, "s": sets.WHITESPACE}
_NOT_LINE_TERMINATOR = CharacterSet(sets.LINE_TERMINATORS, is_negated=True)


class PatternError(SchemaError):
    """A regular expression is invalid or over a limit."""


class RegexParser:
    """A recursive-descent parser for one pattern. Raises `PatternError` for invalid syntax."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._offset = 0
        self._flags: frozenset[str] = frozenset()
        self._depth = 0
        self._group_names: list[str | None] = []
        self._referenced_groups: list[int | str] = []

    def parse_pattern(self) -> RegexNode:
        if match := self._consume_token(r"\(\?([imsu]+)\)"):
            self._flags = frozenset(match[1])
        root = self._parse_alternation()
        if self._offset < len(self._pattern):
            raise self._create_error("unmatched `)`")
        groups = {*self._group_names, *range(1, len(self._group_names) + 1)}
        for group in self._referenced_groups:
            if group not in groups:
                raise PatternError(f"backreference to the undefined group {group!r}")
        return root

    def _peek_token(self, token: str) -> re.Match[str] | None:
        return _compile_token(token).match(self._pattern, self._offset)

    def _consume_token(self, token: str) -> re.Match[str] | None:
        if match := self._peek_token(token):
            self._offset = match.end()
        return match

    def _create_error(self, problem: str) -> PatternError:
        return PatternError(f"{problem} at offset {self._offset}")

    def _parse_alternation(self) -> RegexNode:
        branches = [self._parse_concatenation()]
        while self._consume_token(r"\|"):
            branches.append(self._parse_concatenation())
        return branches[0] if len(branches) == 1 else Alternation(tuple(branches))

    def _parse_concatenation(self) -> RegexNode:
        items = []
        while self._peek_token("[^|)]"):
            get_remaining_seconds()
            items.append(self._parse_assertion() or self._parse_quantifier(self._parse_atom()))
        return items[0] if len(items) == 1 else Concatenation(tuple(items))

    def _parse_assertion(self) -> RegexNode | None:
        if not (match := self._consume_token(r"[$^]|\\[AZzbB]")):
            return None
        token = match[0]
        if token in (r"\b", r"\B"):
            return self._create_word_boundary(token)
        if token in "^$" and "m" in self._flags:
            return Lookaround(_NOT_LINE_TERMINATOR, token == "^", True, f"multiline `{token}`")
        return RegexAnchor.START if token in ("^", r"\A") else RegexAnchor.END

    def _create_word_boundary(self, token: str) -> RegexNode:
        word = self._apply_case_flag(CharacterSet(sets.WORD_CHARACTERS))
        construct = f"the word boundary `{token}`"
        branches = (
            (
                Lookaround(word, True, not follows_word, construct),
                Lookaround(word, False, follows_word == (token == r"\b"), construct),
            )
            for follows_word in (True, False)
        )
        return Alternation(tuple(map(Concatenation, branches)))

    def _parse_quantifier(self, body: RegexNode) -> RegexNode:
        if not (match := self._consume_token(_QUANTIFIER)):
            return body
        if match[0] in _SIMPLE_QUANTIFIERS:
            min_count, max_count = _SIMPLE_QUANTIFIERS[match[0]]
        else:
            min_count = max_count = int(match["min"] or 0)
            if match["comma"]:
                max_count = int(match["max"]) if match["max"] else None
        if max_count is not None and max_count < min_count:
            raise self._create_error("reversed repetition counts")
        if max_count is not None and max_count >= _UNBOUNDED_COUNT:
            max_count = None
        if self._consume_token(r"\+"):
            return AtomicGroup(Repetition(body, min_count, max_count))
        return Repetition(body, min_count, max_count, is_lazy=bool(self._consume_token(r"\?")))

    def _parse_atom(self) -> RegexNode:
        if self._peek_token(_QUANTIFIER):
            raise self._create_error("quantifier with nothing to repeat")
        if self._consume_token(r"\("):
            return self._parse_group()
        if self._consume_token(r"\."):
            return sets.ANY_CHARACTER if "s" in self._flags else _NOT_LINE_TERMINATOR
        if self._consume_token(r"\["):
            return self._apply_case_flag(self._parse_class())
        if match := self._consume_token(r"\\([1-9][0-9]*)"):
            return self._create_backreference(int(match[1]))
        if match := self._consume_token(rf"\\k<{_GROUP_NAME}>"):
            return self._create_backreference(match["name"])
        return self._apply_case_flag(_convert_to_character_set(self._parse_character()))

    def _create_backreference(self, group: int | str) -> Backreference:
        self._referenced_groups.append(group)
        return Backreference(group, ignores_case="i" in self._flags)

    def _parse_group(self) -> RegexNode:
        if match := self._consume_token(r"\?([ims]*)(?:-([ims]+))?:"):
            return self._parse_group_body(self._flags.union(match[1]).difference(match[2] or ""))
        if match := self._consume_token(r"\?(<?)([=!])"):
            construct = f"the {'lookbehind' if match[1] else 'lookahead'} `({match[0]}`"
            body = self._parse_group_body(self._flags)
            return Lookaround(body, bool(match[1]), match[2] == "!", construct)
        if self._consume_token(r"\?>"):
            return AtomicGroup(self._parse_group_body(self._flags))
        if match := self._consume_token(rf"\?P={_GROUP_NAME}\)"):
            return self._create_backreference(match["name"])
        match = self._consume_token(rf"\?P?<{_GROUP_NAME}>")
        if not match and (unknown := self._peek_token(r"\?.?")):
            raise self._create_error(f"unsupported group `({unknown[0]}`")
        name = match["name"] if match else None
        if name and self._group_names.count(name) >= _MAX_GROUPS_PER_NAME:
            raise self._create_error(f"more than {_MAX_GROUPS_PER_NAME} groups named {name!r}")
        self._group_names.append(name)
        index = len(self._group_names)
        return CaptureGroup(self._parse_group_body(self._flags), index, name)

    def _parse_group_body(self, flags: frozenset[str]) -> RegexNode:
        if self._depth >= MAX_GROUP_DEPTH:
            raise self._create_error(f"groups nested past the limit of {MAX_GROUP_DEPTH} levels")
        outer_flags, self._flags = self._flags, flags
        self._depth += 1
        body = self._parse_alternation()
        self._depth -= 1
        self._flags = outer_flags
        if not self._consume_token(r"\)"):
            raise self._create_error("unterminated group")
        return body

    def _parse_class(self) -> CharacterSet:
        is_negated = bool(self._consume_token(r"\^"))
        members: list[CharacterSet] = []
        while not self._consume_token(r"\]"):
            first = self._parse_class_member()
            if not self._consume_token(r"-(?!\])"):
                members.append(_convert_to_character_set(first))
                continue
            last = self._parse_class_member()
            if not (isinstance(first, int) and isinstance(last, int)):
                members += map(_convert_to_character_set, (first, ord("-"), last))
            elif first <= last:
                members.append(CharacterSet(((first, last),)))
            else:
                raise self._create_error("reversed character range")
        ranges = sets.merge_ranges(pair for member in members for pair in member.ranges)
        properties = dict.fromkeys(name for member in members for name in member.properties)
        return CharacterSet(ranges, tuple(properties), is_negated)

    def _parse_class_member(self) -> int | CharacterSet:
        if match := self._consume_token(rf"\[:({'|'.join(sets.POSIX_CLASSES)}):\](?=.*\])"):
            return CharacterSet(sets.POSIX_CLASSES[match[1]])
        return self._parse_character()

    def _parse_character(self) -> int | CharacterSet:
        """Return a code point, or the set that a class escape denotes."""
        if not (match := self._consume_token(".")):
            raise self._create_error("unterminated character class")
        if match[0] != "\\":
            return ord(match[0])
        return self._parse_class_escape() or self._parse_character_escape()

    def _parse_class_escape(self) -> CharacterSet | None:
        if match := self._consume_token("[dwsDWS]"):
            ranges = self._apply_case_flag(CharacterSet(_CLASS_ESCAPES[match[0].lower()])).ranges
            return CharacterSet(sets.complement_ranges(ranges) if match[0].isupper() else ranges)
        if match := self._consume_token(r"([pP])(?:\{([A-Za-z][A-Za-z0-9_=]*)\}|([A-Z]))"):
            escape = rf"\{match[1]}{{{match[2] or match[3]}}}"
            if not sets.is_known_property(escape):
                raise self._create_error(f"unknown Unicode property `{escape}`")
            return CharacterSet(properties=(escape,))
        return None

    def _parse_character_escape(self) -> int:
        if match := self._consume_token(_SURROGATE_PAIR):
            return ord(bytes.fromhex(match[1] + match[2]).decode("utf-16-be"))
        if match := self._consume_token(_HEX_ESCAPE):
            if (code_point := int("".join(match.groups("")), 16)) > 0x10FFFF:
                raise self._create_error("code point above U+10FFFF")
            return code_point
        if match := self._consume_token("c([A-Za-z])"):
            return ord(match[1]) % 32
        # Outside a class, `\1` to `\9` have already been consumed as backreferences.
        if match := self._consume_token("[0-3][0-7]{0,2}|[4-7][0-7]?"):
            return int(match[0], 8)
        if match := self._consume_token("[tnvfrb]|[^A-Za-z0-9]"):
            return ord(_CONTROL_ESCAPES.get(match[0], match[0]))
        escape = self._pattern[self._offset - 1 : self._offset + 1]
        raise self._create_error(f"unsupported escape `{escape}`")

    def _apply_case_flag(self, characters: CharacterSet) -> CharacterSet:
        if "i" not in self._flags:
            return characters
        ranges = replace(characters, is_negated=False).resolve_ranges()
        return CharacterSet(sets.add_case_variants(ranges), is_negated=characters.is_negated)


@functools.cache
def _compile_token(token: str) -> re.Pattern[str]:
    return re.compile(token, re.DOTALL)


def _convert_to_character_set(member: int | CharacterSet) -> CharacterSet:
    return CharacterSet(((member, member),)) if isinstance(member, int) else member
