import pytest

from ferrule.server.errors import ErrorType, RequestError
from ferrule.server.pipeline.output_validation import (
    check_schemas,
    validate_response,
    validate_tool_call,
)


def build_tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "pattern": r"^\p{L}+$"},
        "days": {"$ref": "#/$defs/days"},
        "tags": {"type": "array", "uniqueItems": True},
    },
    "required": ["city"],
    "$defs": {"days": {"type": "integer", "minimum": 1}},
}
TOOLS = [
    build_tool("now"),
    build_tool("ping", parameters={"properties": {}}),
    build_tool("weather", parameters=PARAMETERS),
]


def capture_error(check, *arguments):
    with pytest.raises(RequestError) as error:
        check(*arguments)
    return error.value


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("now", "{}"),
        ("ping", '{"undeclared": 1}'),
        ("weather", '{"days": 2, "city": "杭州"}'),
        ("weather", '{"city": "Oslo", "undeclared": "is valid JSON Schema"}'),
    ],
)
def test_validate_tool_call_valid_call_passes(name, text):
    assert validate_tool_call(TOOLS, name, text) is None


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("invented", "{}", "no tool of that name"),
        ("now", '{"zone": "UTC"}', "'zone' is not allowed"),
        ("now", "[]", "`type` fails at $"),
        ("weather", "", "not valid JSON"),
        ("weather", '{"city": "Oslo"', "not valid JSON"),
        ("weather", '{"city": "Oslo"} {}', "not valid JSON"),
        ("weather", '{"city": "Oslo", "x": NaN}', "NaN is not a finite number"),
        ("weather", '{"city": "Oslo", "x": 1e999}', "1e999 is not a finite number"),
        ("weather", '{"city": "Oslo", "x": {"a": 1, "a": 2}}', "'a' appears more than once"),
        ("weather", "{}", "`required` fails at $: 'city'"),
        ("weather", '{"city": "R2"}', "`pattern` fails at $.city"),
        ("weather", '{"city": "Oslo", "days": 0}', "`minimum` fails at $.days"),
        ("weather", '{"city": "Oslo", "tags": [1, 1]}', "`uniqueItems` fails at $.tags"),
    ],
)
def test_validate_tool_call_invalid_call_error_names_tool_and_keyword(name, text, reason):
    error = capture_error(validate_tool_call, TOOLS, name, text)
    assert (error.type, error.code) == (ErrorType.INVALID_OUTPUT, "tool_call_invalid")
    assert repr(name) in error.message
    assert reason in error.message


def test_validate_response_invalid_value_raises_response_invalid():
    error = capture_error(validate_response, PARAMETERS, "{}")
    assert (error.type, error.code) == (ErrorType.INVALID_OUTPUT, "response_invalid")
    assert "'city'" in error.message


@pytest.mark.parametrize(
    ("schema", "valid_json", "invalid_json"),
    [
        ({"type": "float", "minimum": "-2"}, "-1.5", "-3"),
        ({"type": "integer", "enum": ["1", "2"]}, "1", "99"),
        ({"$schema": "draft-04", "minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        ({"multipleOf": 0.1}, "0.3", "0.35"),
        ({"multipleOf": 0.5}, "1" + "0" * 400, "1000000000000000.25"),
        ({"pattern": r"^(?!x)(?<word>\w+)$"}, '"a_1"', '"xa"'),
        ({"pattern": r"^[\w-.]+$"}, '"a-b.c"', '"é"'),
        ({"pattern": "^[^]*$", "type": "string"}, '"a"', "1"),
        ({"pattern": "^[a[]$"}, '"["', '"b"'),
        (
            {"patternProperties": {r"\p{Lu}": {}}, "additionalProperties": False},
            '{"É":1}',
            '{"é":1}',
        ),
        ({"patternProperties": {r"\p{L}": False}, "unevaluatedProperties": False}, "{}", '{"é":1}'),
        ({"if": {"minimum": 5}, "then": {"multipleOf": 5}}, "3", "7"),
        ({"not": {"items": {"$ref": "#"}, "type": "array"}}, "1", "[]"),
    ],
)
def test_validate_response_unusual_schema_rejects_only_invalid_value(
    schema, valid_json, invalid_json
):
    validate_response(schema, valid_json)
    capture_error(validate_response, schema, invalid_json)


def test_validate_response_catastrophic_backtracking_exceeds_time_limit():
    error = capture_error(validate_response, {"pattern": "^(a|aa)+(?=b)"}, f'"{"a" * 100}"')
    assert "time limit" in error.message


@pytest.mark.parametrize("depth", [600, 100_000])
def test_validate_response_deeply_nested_value_is_rejected(depth):
    error = capture_error(validate_response, {"items": {"$ref": "#"}}, "[" * depth + "]" * depth)
    assert error.type == ErrorType.INVALID_OUTPUT


def test_validate_response_long_invalid_value_is_truncated_in_error():
    message = capture_error(validate_response, {"maxLength": 5}, f'"{"x" * 50_000}"').message
    assert len(message) < 500
    assert message.endswith("is too long")


def build_parameters_schema(schema):
    return {"type": "object", "properties": {"field": schema}}


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("type", {"type": "strng"}),
        ("type", {"type": "List[Widget]"}),
        ("pattern", {"pattern": "("}),
        ("pattern", {"pattern": 5}),
        ("patternProperties", {"patternProperties": {"[": {}}}),
        ("$ref", {"$ref": "other.json#/a"}),
        ("$ref", {"$ref": "#/$defs/missing"}),
        ("$ref", {"$ref": "#/type"}),
        ("$ref", {"$ref": "#/properties/field"}),
        ("$dynamicRef", {"$dynamicRef": "#missing"}),
        ("minimum", {"minimum": "zero"}),
        ("maximum", {"maximum": float("inf")}),
        ("maxLength", {"minLength": 3, "maxLength": 2}),
        ("maxItems", {"maxItems": -1}),
        ("multipleOf", {"multipleOf": 0}),
        ("enum", {"enum": "a"}),
        ("enum", {"enum": [float("nan")]}),
        ("required", {"required": [1]}),
        ("properties", {"properties": ["a"]}),
        ("dependencies", {"dependencies": ["a"]}),
        ("anyOf", {"anyOf": []}),
    ],
)
def test_check_schemas_malformed_keyword_raises_400_naming_keyword(keyword, schema):
    parameters = build_parameters_schema(schema)
    for label, arguments in (
        ("tool 'probe'", ([*TOOLS, build_tool("probe", parameters=parameters)], None)),
        ("the response schema", (TOOLS, parameters)),
    ):
        error = capture_error(check_schemas, *arguments)
        assert (error.type, error.code) == (ErrorType.INVALID_REQUEST, "invalid_schema")
        assert error.message.startswith(f"{label}: `{keyword}` at $.field is invalid: ")


@pytest.mark.parametrize("parameters", [{"type": "string"}, False])
def test_check_schemas_parameters_exclude_objects_raises_400(parameters):
    error = capture_error(check_schemas, [build_tool("probe", parameters=parameters)], None)
    assert error.type == ErrorType.INVALID_REQUEST
    assert "`type` at $ is invalid" in error.message
