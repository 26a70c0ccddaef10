"""The tool call syntaxes. A model family's format is a syntax with the family's tags."""

from ferrule.parsers.shapes.bare_json import BareJson
from ferrule.parsers.shapes.common.delimited import Either
from ferrule.parsers.shapes.gemma import NamedGemma
from ferrule.parsers.shapes.harmony import Harmony
from ferrule.parsers.shapes.json_envelope import JsonEnvelope
from ferrule.parsers.shapes.name_header import NamedJson
from ferrule.parsers.shapes.nested_tags import NestedTags
from ferrule.parsers.shapes.pythonic import Pythonic
from ferrule.parsers.shapes.tagged_parameters import Tagged
from ferrule.parsers.shapes.untagged_fallback import OrUntagged

__all__ = [
    "BareJson",
    "Either",
    "Harmony",
    "JsonEnvelope",
    "NamedGemma",
    "NamedJson",
    "NestedTags",
    "OrUntagged",
    "Pythonic",
    "Tagged",
]
