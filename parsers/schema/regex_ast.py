"""The syntax tree of a regular expression. The parser has already applied flags to its nodes."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass

from .character_sets import CharacterSet


class RegexAnchor(enum.Enum):
    START = enum.auto()
    END = enum.auto()


@dataclass(frozen=True)
class Concatenation:
    items: tuple["RegexNode", ...]


@dataclass(frozen=True)
class Alternation:
    items: tuple["RegexNode", ...]


@dataclass(frozen=True)
class Repetition:
    body: "RegexNode"
    min_count: int
    max_count: int | None
    is_lazy: bool = False


@dataclass(frozen=True)
class CaptureGroup:
    body: "RegexNode"
    index: int
    name: str | None


@dataclass(frozen=True)
class AtomicGroup:
    body: "RegexNode"


@dataclass(frozen=True)
class Lookaround:
    body: "RegexNode"
    is_behind: bool
    is_negated: bool
    # The source construct, for error messages: `\b` and multiline anchors become lookarounds.
    construct: str


@dataclass(frozen=True)
class Backreference:
    # A group's index or name.
    group: int | str
    ignores_case: bool


RegexNode = (
    CharacterSet
    | RegexAnchor
    | Concatenation
    | Alternation
    | Repetition
    | CaptureGroup
    | AtomicGroup
    | Lookaround
    | Backreference
)


def get_children(node: RegexNode) -> tuple[RegexNode, ...]:
    match node:
        case Concatenation(items) | Alternation(items):
            return items
        case Repetition(body) | CaptureGroup(body) | AtomicGroup(body) | Lookaround(body):
            return (body,)
    return ()


def walk_tree(root: RegexNode) -> Iterator[RegexNode]:
    """Yield `root` and all its descendants."""
    pending = [root]
    while pending:
        yield (node := pending.pop())
        pending += get_children(node)
