"""Streaming parsers that split model output into reasoning, content and tool call events.

A format (`families`) is a call syntax (`shapes`) with one model family's tags, and provides the
parser, the grammar and the serializer for past calls:

    parser = create_parser("hermes", tools)
    events = parser.feed(text) + parser.finish()
"""

from ferrule.parsers.events import CallArguments, CallEnded, CallStarted, Content, Event, Reasoning
from ferrule.parsers.format import Call, Format, ReasoningMarkers, Tool
from ferrule.parsers.parser import Parser
from ferrule.parsers.registry import create_parser, get_format, get_reasoning_markers, list_formats

__all__ = [
    "Call",
    "CallArguments",
    "CallEnded",
    "CallStarted",
    "Content",
    "Event",
    "Format",
    "Parser",
    "Reasoning",
    "ReasoningMarkers",
    "Tool",
    "create_parser",
    "get_format",
    "get_reasoning_markers",
    "list_formats",
]
