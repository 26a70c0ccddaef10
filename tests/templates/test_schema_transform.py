"""Every part of a tool's schema reaches the prompt, on every real template."""

import json
from os.path import commonprefix
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.templates import ChatTemplate, Conversation, load_template
from ferrule.templates.schema_simplification import MAX_INLINED_SIZE_RATIO, simplify_schema
from ferrule.templates.schema_transform import ToolSchemaTransform
from tests.support.template_families import EXPECTED_FORMATS
from tests.support.template_schemas import (
    AREA,
    NULL,
    SCHEMAS,
    UNIT,
    build_object,
    build_tool,
    generate_mutations,
    list_property_names,
)
from tests.support.templates import (
    AGENT_LOOP,
    QUESTION,
    SYSTEM,
    TOOLS,
    load_real_template,
    render_prompt_text,
)

GEMMA, GPT_OSS, SEED = "google-gemma-4-31B-it", "openai-gpt-oss-120b", "ByteDance-Seed-OSS"
LOSSY_TEMPLATES = [
    GEMMA,
    GPT_OSS,
    SEED,
    "llm-jp-llm-jp-4.1-8b-thinking",
    "meetkai-functionary-medium-v3.2",
]
# These templates render a schema whole, but omit a schema without top-level `properties`.
HERMES_TEMPLATES = [name for name in EXPECTED_FORMATS if name.startswith("NousResearch-Hermes")]
ALL_TEMPLATES = [*EXPECTED_FORMATS, "SmolLM2", "SmolLM3"]


def render_schema(name, schema):
    return render_prompt_text(load_real_template(name), [QUESTION], [build_tool(schema)])


def render_without_transform(name, tools):
    with patch.object(ToolSchemaTransform, "transform_tools", lambda _, tools: tools):
        return render_prompt_text(load_real_template(name), [QUESTION], tools)


@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_render_any_schema_includes_every_property_name(name):
    for label, schema in SCHEMAS.items():
        text = render_schema(name, schema)
        assert {each for each in list_property_names(schema) if each not in text} == set(), label


@pytest.mark.parametrize(
    "name",
    [
        name if name in LOSSY_TEMPLATES else pytest.param(name, marks=pytest.mark.slow)
        for name in ALL_TEMPLATES
    ],
)
def test_render_mutated_schema_value_changes_prompt(name):
    for label, schema in SCHEMAS.items():
        text = render_schema(name, schema)
        lost_paths = [
            path
            for path, mutated in generate_mutations(schema)
            if render_schema(name, mutated) == text
        ]
        assert lost_paths == [], label


@pytest.mark.parametrize("name", ALL_TEMPLATES)
def test_render_lossless_template_prompt_is_unchanged(name):
    template = load_real_template(name)
    is_lossy = name in LOSSY_TEMPLATES
    assert (
        any("schema keywords" in description for description in template.transform_descriptions)
        == is_lossy
    )
    schemas = [] if is_lossy else list(SCHEMAS.values())
    if name in HERMES_TEMPLATES:
        schemas = [schema for schema in schemas if "properties" in schema]
    for tool in [*TOOLS, build_tool(build_object()), *map(build_tool, schemas)]:
        assert render_prompt_text(template, [QUESTION], [tool]) == render_without_transform(
            name, [tool]
        )


@pytest.mark.parametrize("name", LOSSY_TEMPLATES)
def test_render_transformed_schema_is_stable_across_turns(name):
    tools = [*TOOLS, build_tool(SCHEMAS["arrays"]), build_tool(SCHEMAS["keyword names"])]
    original_json = json.dumps(tools)
    first, second = (
        render_prompt_text(load_real_template(name), m, tools) for m in (AGENT_LOOP[:2], AGENT_LOOP)
    )
    assert QUESTION.content in commonprefix([first, second])  # noqa: RUF071 (these are not paths)
    assert first == render_prompt_text(load_real_template(name), [SYSTEM, QUESTION], tools)
    assert json.dumps(tools) == original_json


@pytest.mark.parametrize(
    ("name", "label", "expected"),
    [
        (GEMMA, "reference", 'where:{description:<|"|>Search here<|"|>,properties:{postcode:{'),
        (GEMMA, "reference", 'Five digits JSON Schema: {"pattern": "^[0-9]{5}$"}<|"|>'),
        (GEMMA, "optional enums", 'enum:[<|"|>metric<|"|>,<|"|>imperial<|"|>],nullable:true'),
        (GEMMA, "keyword names", '{description:{description:<|"|>The description argument<|"|>'),
        (GPT_OSS, "optional enums", 'first?: "metric" | "imperial",\n'),
        (GPT_OSS, "arrays", '// JSON Schema: {"items": ' + json.dumps(AREA)[:-1]),
        (SEED, "root reference", "def find_shops(postcode: str,radius_km: int):"),
    ],
)
def test_render_transformed_schema_uses_template_notation(name, label, expected):
    assert expected in render_schema(name, SCHEMAS[label])


@pytest.mark.parametrize("name", LOSSY_TEMPLATES)
def test_render_redundant_keywords_are_not_appended_to_description(name):
    schema = build_object(["max_count"], max_count={"type": "integer", "title": "Max Count"})
    schema |= {"additionalProperties": False, "$schema": "http://json-schema.org/draft-07/schema#"}
    assert "JSON Schema:" not in render_schema(name, schema)


def test_render_template_with_property_names_only_appends_schema_to_description():
    listing = (
        "{% for t in tools %}{{ t.function.description }}"
        " ({{ t.function.parameters.properties | join(', ') }}){% endfor %}"
    )
    template = ChatTemplate(listing + load_template("chatml"))
    text = render_prompt_text(template, [QUESTION], [build_tool(build_object(["unit"], unit=UNIT))])
    expected = {"properties": {"unit": UNIT}, "required": ["unit"]}
    assert text.startswith(f"Find shops. JSON Schema: {json.dumps(expected)} (unit)")


def test_render_special_token_in_appended_keyword_is_split():
    tool = build_tool(build_object(code={"type": "string", "pattern": "a<turn|>b"}))
    prompt = load_real_template(GEMMA).render_prompt(Conversation([QUESTION], [tool]))
    assert "a<turn|>b" in prompt.text
    assert not any("a<turn|>b" in segment for segment in prompt.segments)


SCHEMA_KEYWORDS = st.sampled_from(
    [
        *("type", "properties", "items", "required", "enum", "description", "title", "default"),
        *("anyOf", "oneOf", "allOf", "$ref", "$defs", "$id", "nullable"),
    ]
)
MALFORMED_VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "object", "array", "null", "#", "#/$defs", "#/items"]),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(SCHEMA_KEYWORDS, children),
    max_leaves=12,
)


@pytest.mark.parametrize("name", [GEMMA, GPT_OSS, SEED])
@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.dictionaries(SCHEMA_KEYWORDS, MALFORMED_VALUES))
def test_render_malformed_schema_includes_tool(name, schema):
    assert "find_shops" in render_schema(name, schema)
    assert "zq_argument" in render_schema(name, build_object(zq_argument=schema))


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"anyOf": [UNIT, NULL]}, UNIT | {"nullable": True}),
        ({"type": ["null", "integer"]}, {"type": "integer", "nullable": True}),
        ({"enum": ["a", None]}, {"type": "string", "enum": ["a"], "nullable": True}),
        (
            {"allOf": [UNIT], "description": "Output"},
            UNIT | {"description": "Output (A system of units)"},
        ),
        ({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": UNIT}}, UNIT),
    ],
)
def test_simplify_schema_reducible_schema_has_one_type(schema, expected):
    assert simplify_schema(schema) == expected


@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [UNIT, AREA]},
        {"$ref": "#/$defs/count", "minimum": 1, "$defs": {"count": {"minimum": 2}}},
        {"$ref": "#/$defs/missing", "$defs": {"unit": UNIT}},
        {"items": {"$id": "other.json", "$ref": "#/$defs/unit"}, "$defs": {"unit": UNIT}},
        build_object(child={"$ref": "#"}),
    ],
)
def test_simplify_schema_irreducible_schema_is_unchanged(schema):
    assert simplify_schema(schema) == schema


def test_simplify_schema_exponential_references_size_is_bounded():
    definitions = {
        f"level{depth}": build_object(
            **{f"key{index}": {"$ref": f"#/$defs/level{depth + 1}"} for index in range(30)}
        )
        for depth in range(30)
    }
    schema = {"$ref": "#/$defs/level0", "$defs": definitions}
    simplified = simplify_schema(schema)
    assert simplified["$defs"] == definitions
    assert len(json.dumps(simplified)) < (MAX_INLINED_SIZE_RATIO + 2) * len(json.dumps(schema))
