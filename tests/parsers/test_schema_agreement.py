"""Transformed schemas, references and notations: grammar and validator accept the same texts."""

import itertools
import json

import pytest

from ferrule.parsers import get_format
from ferrule.parsers.grammar import build_grammar
from ferrule.parsers.schema import GrammarBuilder, SchemaError, find_violation, read_schema
from tests.support.vocabularies import get_byte_vocabulary

accepts = get_byte_vocabulary().accepts_text

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def build_value_grammar(schema, *, strict=False):
    rules = GrammarBuilder()
    return rules.render_grammar(rules.add_json_rule(schema, strict=strict))


def assert_accepts_only(schema, valid_texts, invalid_texts):
    texts = valid_texts + invalid_texts
    assert [text for text in texts if not find_violation(schema, json.loads(text))] == valid_texts
    grammar = build_value_grammar(schema)
    assert [text for text in texts if accepts(grammar, text)] == valid_texts


# name: (schema, valid texts, invalid texts)
TRANSFORMABLE_SCHEMAS = {
    "quoted integers": ({**INTEGER, "enum": ["1", "2", "dontcare"]}, ["1", "2"], ["99", '"1"']),
    "partly quoted integers": ({**INTEGER, "enum": ["1", 2]}, ["1", "2"], ["3", '"1"']),
    "partly unquoted strings": ({**STRING, "enum": ["1", 2]}, ['"1"', '"2"'], ["1", "2"]),
    "quoted booleans": ({"type": "boolean", "enum": ["True"]}, ["true"], ["false", '"True"']),
    "unquoted strings": ({**STRING, "enum": [1, True]}, ['"1"', '"true"'], ["1", '"a"']),
    "nullable enum": ({**INTEGER, "nullable": True, "enum": ["1", None]}, ["1", "null"], ["2"]),
    "quoted constant": ({"type": "number", "const": "2.5"}, ["2.5"], ["3"]),
    "enum of items": ({"type": "array", "items": STRING, "enum": ["a"]}, ['["a"]'], ['["b"]']),
    "enum of another type": ({**INTEGER, "enum": ["Group A"]}, ['"Group A"'], ["99", '"B"']),
    "quoted bounds": ({**INTEGER, "minimum": "3", "maximum": "4"}, ["3"], ["2", "5"]),
    "quoted flag": ({"type": "object", "additionalProperties": "false"}, ["{}"], ['{"a":1}']),
    "required flags": (
        {"properties": {"a": {**INTEGER, "required": True}, "b": {"required": False}}},
        ['{"a":1}'],
        ['{"b":1}'],
    ),
    "required name": ({"properties": {"ab": INTEGER}, "required": "ab"}, ['{"ab":1}'], ["{}"]),
    "misplaced required": ({"properties": {"a": INTEGER, "required": ["a"]}}, ['{"a":1}'], ["{}"]),
    "swapped containers": ({"type": "object", "properties": [], "required": {}}, ["{}"], ["1"]),
    "description shorthand": ({"properties": {"a": "The name"}}, ['{"a":"x"}'], []),
    "empty type": ({"type": "", "minimum": 1}, ['"a"', "1"], ["0"]),
    "optional suffix": ({"type": "str, optional"}, ['"a"'], ["1"]),
    "generic type": ({"type": "Optional[List[int]]"}, ["null", "[1]"], ['["a"]', "1"]),
    "union type": ({"type": "string[] | number"}, ['["a"]', "1.5"], ["[1]"]),
    "map type": ({"type": "Dict[str, float]"}, ['{"a":1}'], ['{"a":""}']),
    "tuple type": ({"type": "tuple[int, str]"}, ['[1,""]'], ["[1]", '["",1]']),
    "draft 3 multiple": ({**INTEGER, "divisibleBy": 2}, ["4"], ["3"]),
}

LIST_OF_ITEMS = {
    "$id": "list",
    "items": {"$dynamicRef": "#item"},
    "$defs": {"any": {"$dynamicAnchor": "item"}},
}
REFERENCE_SCHEMAS = {
    "relative to $id": (
        {
            "$id": "https://example.com/a/root.json",
            "$ref": "../b/count.json",
            "$defs": {"count": {"$id": "https://example.com/b/count.json", **INTEGER}},
        },
        ["1"],
        ['"a"'],
    ),
    "pointer inside a resource": (
        {
            "items": {"$id": "urn:example:item", "$ref": "#/$defs/t", "$defs": {"t": INTEGER}},
            "$defs": {"t": STRING},
        },
        ["[1]"],
        ['["a"]'],
    ),
    "dynamic scope": (
        {
            "properties": {"integers": {"$ref": "integers"}, "strings": {"$ref": "strings"}},
            "$defs": {
                "list": LIST_OF_ITEMS,
                **{
                    name: {
                        "$id": name,
                        "$ref": "list",
                        "$defs": {"item": {"$dynamicAnchor": "item", **item}},
                    }
                    for name, item in (("integers", INTEGER), ("strings", STRING))
                },
            },
        },
        ['{"integers":[1],"strings":["a"]}'],
        ['{"integers":["a"]}', '{"strings":[1]}'],
    ),
    "draft 2019-09 recursion": (
        {
            "$recursiveAnchor": True,
            "$ref": "tree",
            "maxItems": 1,
            "$defs": {
                "tree": {"$id": "tree", "$recursiveAnchor": True, "items": {"$recursiveRef": "#"}}
            },
        },
        ["[[[]]]"],
        ["[[[],[]]]"],
    ),
    "nested without rewriting": (
        {"items": {"$ref": "#/$defs/t", "$defs": {"t": INTEGER}}},
        ["[1]"],
        ['["a"]'],
    ),
}

NUMBER_SCHEMAS = {
    "integer": (INTEGER, ["5.0", "-0", "1e3", "12E+02", "1.00e2"], ["1.5", "1e-1"]),
    "bounded integer": ({**INTEGER, "minimum": 0, "maximum": 2000}, ["-0", "2e3"], ["3e3"]),
    "non-negative": ({"type": "number", "minimum": 0}, ["15e3", "0.5E-2", "-0.0"], ["-1e-9"]),
    "upper bound": ({"type": "number", "maximum": 1}, ["1e0", "1e-300", "-1e300"], ["1.1e0"]),
    "cents": ({"type": "number", "multipleOf": 0.01}, ["1.500", "1e1", "0.07"], ["1.505"]),
    "quarters": ({"type": "number", "multipleOf": 0.25}, ["1.5", "5.0", "0.750"], ["1.2"]),
    "fives": ({"type": "number", "multipleOf": 5}, ["5.0", "-15.00"], ["6.0", "5.5"]),
    "three halves": ({"type": "number", "multipleOf": 1.5}, ["3", "3.00", "4.50"], []),
    "constants": ({"enum": [2, 0.5, 1000, 1e-5]}, ["2.0", "0.50", "1e3", "0.00001"], ["2.5"]),
}


@pytest.mark.parametrize("name", TRANSFORMABLE_SCHEMAS)
def test_grammar_and_validator_unambiguous_malformed_schema_is_enforced(name):
    assert_accepts_only(*TRANSFORMABLE_SCHEMAS[name])


@pytest.mark.parametrize("name", REFERENCE_SCHEMAS)
def test_grammar_and_validator_local_reference_enforces_target(name):
    assert_accepts_only(*REFERENCE_SCHEMAS[name])


def test_read_schema_reference_to_ambiguous_nested_definition_raises():
    items = [{"$ref": "#/$defs/t", "$defs": {"t": target}} for target in (INTEGER, STRING)]
    with pytest.raises(SchemaError, match=r"`\$ref` at \$\.\* is invalid"):
        read_schema({"prefixItems": items})


def test_read_schema_dynamic_scopes_over_limit_raises():
    names = [f"r{index}" for index in range(20)]
    properties = {name: {"$ref": name} for name in names}
    definitions = {
        name: {"$id": name, "$dynamicAnchor": name, "properties": properties} for name in names
    }
    with pytest.raises(SchemaError, match="limit of 64 scopes"):
        read_schema({"properties": properties, "$defs": definitions})


@pytest.mark.parametrize("name", NUMBER_SCHEMAS)
def test_grammar_and_validator_number_in_alternative_notation_is_accepted(name):
    assert_accepts_only(*NUMBER_SCHEMAS[name])


@pytest.mark.parametrize(
    "keywords", [("minimum", "maximum"), ("exclusiveMinimum", "exclusiveMaximum")]
)
def test_grammar_range_in_scientific_notation_is_exact(keywords):
    texts = [
        f"{sign}{mantissa}e{exponent}"
        for sign in ("", "-")
        for mantissa in ("1", "1.05", "2.5", "9.99")
        for exponent in range(-3, 4)
    ]
    for bounds in itertools.combinations([None, -250, -0.01, 0, 0.025, 1, 1.05, 999, None], 2):
        schema = {"type": "number", **dict(zip(keywords, bounds, strict=True))}
        grammar = build_value_grammar(schema)
        expected = [text for text in texts if not find_violation(schema, float(text))]
        assert [text for text in texts if accepts(grammar, text)] == expected, schema


def test_grammar_integer_with_fraction_is_not_completed_by_exponent():
    assert not accepts(build_value_grammar(INTEGER), "2.5e1")


def test_grammar_whitespace_around_separators_is_accepted():
    schema = {"properties": {"a": {"items": INTEGER}, "b": STRING}}
    assert_accepts_only(schema, ['{ "a" : [1 , 2]\r\n, "b":\n  "" }'], [])


def test_grammar_unevaluated_properties_allowed_opens_object():
    schema = {"properties": {"a": INTEGER}, "unevaluatedProperties": STRING}
    assert_accepts_only(schema, ['{"b":"","a":1}'], ['{"a":""}'])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("time", "07:30:00"),
        ("time", "7:30"),
        ("date-time", "2027-01-08 09:00"),
        ("uuid", "123e4567e89b12d3a456426614174000"),
        ("uri", "https://example.com/杭州"),
        ("email", "root@localhost"),
    ],
)
def test_grammar_format_constrains_value_only_if_strict(name, text):
    schema = {**STRING, "format": name}
    assert_accepts_only(schema, [json.dumps(text)], [])
    assert not accepts(build_value_grammar(schema, strict=True), json.dumps(text))


@pytest.mark.parametrize(
    ("parser", "output"),
    [
        (
            "hermes",
            '<tool_call>\n{"name": "set_alarm", "arguments": {"at": "07:30:00"}}\n</tool_call>',
        ),
        (
            "qwen3_coder",
            "<tool_call>\n<function=set_alarm>\n<parameter=at>\n07:30:00\n</parameter>\n"
            "</function>\n</tool_call>",
        ),
    ],
)
def test_call_grammar_time_without_offset_is_accepted(parser, output):
    parameters = {"properties": {"at": {**STRING, "format": "time"}}, "required": ["at"]}
    tools = [{"type": "function", "function": {"name": "set_alarm", "parameters": parameters}}]
    grammar = build_grammar(get_format(parser), tools=tools, choice="required", parallel=False)
    assert accepts(grammar, output)


@pytest.mark.parametrize(
    ("schema", "valid_texts", "invalid_texts"),
    [
        (
            {**STRING, "pattern": r"^[\u{4e00}-\u{9fff}]+$"},
            [r'"\u676d\u5DDE"', r'"\u4e00州\u9FFF"'],
            [r'"\u4dff"', r'"\ua000"'],
        ),
        ({**STRING, "pattern": "^A/\t$"}, [r'"\u0041\/\t"', r'"A\u002F\u0009"'], [r'"A\/\n"']),
        (
            {**STRING, "pattern": r"^[\u{1F3FE}-\u{1F401}]+$", "maxLength": 2},
            [r'"\ud83c\udffe\uD83D\uDC01"'],
            [r'"\ud83c\udffd"', r'"\ud83d\udc02"', r'"\ud83c\udffe🐀🐀"'],
        ),
        ({**STRING, "pattern": r"^\p{Lu}$"}, [r'"\u00C9"', r'"\ud801\udc00"'], [r'"\u00e9"']),
        ({"enum": ["a/b <é>."]}, [r'"a\/b \u003c\u00E9>."'], [r'"a\/b <e>."', '"a/b <é>x"']),
        ({"properties": {"城市": INTEGER}, "required": ["城市"]}, [r'{"\u57CE市":1}'], ["{}"]),
    ],
)
def test_grammar_constrained_string_with_escapes_is_accepted(schema, valid_texts, invalid_texts):
    assert_accepts_only(schema, valid_texts, invalid_texts)


def test_validator_integer_with_fractional_mantissa_is_valid():
    assert find_violation(INTEGER, json.loads("2.5e3")) is None
