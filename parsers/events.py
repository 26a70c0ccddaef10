"""The events that a parser emits. The stream is append-only: no event is ever retracted."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class CallStarted:
    index: int
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """The next chunk of the JSON text of a call's arguments."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class CallEnded:
    """The call is syntactically complete. The parser does not validate the arguments."""

    index: int


Event = Reasoning | Content | CallStarted | CallArguments | CallEnded
