"""Tool schemas that are typical of clients, and the mutation of each of their keywords."""

from copy import deepcopy
from itertools import pairwise


def build_object(required=(), /, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def build_tool(parameters):
    function = {"name": "find_shops", "description": "Find shops.", "parameters": parameters}
    return {"type": "function", "function": function}


NULL = {"type": "null"}
AREA = build_object(
    ["postcode"],
    postcode={"type": "string", "description": "Five digits", "pattern": "^[0-9]{5}$"},
    radius_km={"type": "integer", "minimum": 0, "default": 5},
)
UNIT = {"type": "string", "enum": ["metric", "imperial"], "description": "A system of units"}
KEYWORD_NAMES = ["description", "type", "properties", "required", "nullable", "items", "enum"]
KEYWORD_ARGUMENTS = {
    name: {"type": "string", "description": f"The {name} argument"} for name in KEYWORD_NAMES
}

SCHEMAS = {
    "reference": {
        "$defs": {"Area": AREA},
        **build_object(["where"], where={"$ref": "#/$defs/Area", "description": "Search here"}),
    },
    "root reference": {"$ref": "#/definitions/Area", "definitions": {"Area": AREA}},
    "recursive reference": {
        "$defs": {"Node": build_object(label=UNIT, child={"$ref": "#/$defs/Node"})},
        **build_object(tree={"$ref": "#/$defs/Node"}),
    },
    "anchor": {
        "$defs": {"Area": {"$anchor": "area", **AREA}},
        **build_object(where={"$ref": "#area"}),
    },
    "optional enums": {
        "$defs": {"Unit": UNIT},
        **build_object(
            first={"anyOf": [{"$ref": "#/$defs/Unit"}, NULL], "default": None},
            second={"type": ["string", "null"], "enum": ["near", "far", None]},
            third={"enum": ["open", "closed"], "default": "open"},
            fourth={"type": "integer", "enum": [10, 20], "default": 10},
        ),
    },
    "nested objects": build_object(
        outer=build_object(["middle"], middle=build_object(inner=build_object(area=AREA))),
        scores={"type": "object", "additionalProperties": {"type": "integer", "maximum": 9}},
    ),
    "arrays": build_object(
        areas={"type": "array", "items": AREA, "minItems": 1, "uniqueItems": True},
        units={"type": "array", "items": UNIT},
        grid={"type": "array", "items": {"type": "array", "items": AREA}},
        pair={"type": "array", "prefixItems": [UNIT, {"type": "boolean"}]},
    ),
    "unions": build_object(
        one={"oneOf": [AREA, build_object(kind={"const": "online"})]},
        any={"anyOf": [UNIT, {"type": "array", "items": {"type": "boolean"}}]},
        all={"allOf": [AREA], "description": "Wrapped"},
        scalar={"type": ["string", "boolean"]},
    ),
    "root union": {"type": "object", "oneOf": [AREA, build_object(["unit"], unit=UNIT)]},
    "constraints": {
        **build_object(
            day={"type": "string", "format": "date", "maxLength": 10, "examples": ["2026-01-31"]},
            price={"type": "number", "exclusiveMinimum": 0, "multipleOf": 0.25, "title": "In EUR"},
            sort={"type": "boolean", "default": False, "deprecated": True},
        ),
        "description": "All filters apply",
        "dependentRequired": {"price": ["day"]},
    },
    "keyword names": build_object(
        ["type"], **KEYWORD_ARGUMENTS, nested=build_object(["type"], **KEYWORD_ARGUMENTS)
    ),
}


def generate_mutations(schema):
    """Yield `(path, changed copy of schema)` for each significant scalar in `schema`."""
    for path, value in _walk_scalars(schema):
        # The type "object" is implied by the keywords beside it.
        if path[-1] == "$ref" or (path[-1], value) == ("type", "object"):
            continue
        mutated = parent = deepcopy(schema)
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = _mutate_scalar(path, value)
        yield path, mutated


def list_property_names(schema):
    paths = [path for path, _ in _walk_scalars(schema)]
    return {name for path in paths for key, name in pairwise(path[:-1]) if key == "properties"}


def _walk_scalars(value, path=()):
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk_scalars(child, (*path, key))
    else:
        yield path, value


def _mutate_scalar(path, value):
    if "type" in path[-2:] and value in ("string", "integer", "number", "boolean", "array", "null"):
        return "integer" if value == "boolean" else "boolean"
    if isinstance(value, bool):
        return not value
    return value + 1 if isinstance(value, int | float) else f"{value}x"
