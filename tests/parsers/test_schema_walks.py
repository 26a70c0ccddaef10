"""Random schemas and outputs: the grammar, the validator and jsonschema must agree."""

import json
import random

import jsonschema
import pytest

from ferrule.parsers.schema import GrammarBuilder, SchemaError, find_violation, read_schema
from ferrule.server.errors import RequestError
from ferrule.server.pipeline.output_validation import validate_response
from tests.support.vocabularies import get_byte_vocabulary

NAMES = ["a", "ab", "城市", 'q"', "type"]
CONSTANTS = ["", "a", "é\n", 0, 1, 2.5, -3, True, None, [1, "a"], {"a": {}}]
PATTERNS = ["^[a-c]+$", "[0-9]{2}", r"^a|\.$", '^["\\\\/]{1,3}$']
INVALID_VALUES = [
    None,
    True,
    -1,
    2.5,
    10**30,
    "",
    "(",
    "#",
    "dict",
    [],
    [None],
    ["a"],
    {},
    {"a": 1},
]
KEYWORDS = """type enum const minimum exclusiveMaximum multipleOf minLength maxLength pattern format
    items prefixItems minItems maxItems uniqueItems contains properties required minProperties
    maxProperties additionalProperties patternProperties propertyNames dependencies nullable $ref
    allOf anyOf oneOf not if then unevaluatedProperties unevaluatedItems $id $schema""".split()  # noqa: SIM905


def sample_keywords(rng, **keywords):
    return {keyword: value for keyword, value in keywords.items() if rng.random() < 0.4}


def generate_schema(rng, depth=3):
    def generate_subschema():
        return generate_schema(rng, depth - 1)

    low = rng.randint(0, 2)
    high = low + rng.randint(0, 3)
    match rng.randrange(10 if depth else 4):
        case 0:
            limits = sample_keywords(
                rng, minLength=low, maxLength=high, pattern=rng.choice(PATTERNS)
            )
            return {"type": rng.choice(["string", ["string", "null"]]), **limits}
        case 1:
            start = rng.choice([-250, -1.5, -0.25, 0, 0.001, 7, 99.9])
            end = start + rng.choice([0.5, 1, 30, 12345])
            lower = rng.choice(["minimum", "exclusiveMinimum"])
            upper = rng.choice(["maximum", "exclusiveMaximum"])
            limits = sample_keywords(
                rng, **{lower: start, upper: end}, multipleOf=rng.choice([3, 0.5])
            )
            return {"type": rng.choice(["integer", "number"]), **limits}
        case 2:
            return {"enum": rng.sample(CONSTANTS, 3)}
        case 3:
            return {"type": "boolean"}
        case 4:
            limits = sample_keywords(
                rng,
                minItems=low,
                maxItems=high,
                prefixItems=[generate_subschema(), generate_subschema()],
            )
            return {"type": "array", "items": generate_subschema(), **limits}
        case 5:
            return {
                rng.choice(["anyOf", "anyOf", "oneOf", "allOf"]): [
                    generate_subschema(),
                    generate_subschema(),
                ]
            }
        case 6:
            return {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}}]}
    names = rng.sample(NAMES, rng.randint(1, 4))
    return {
        "type": "object",
        "properties": {name: generate_subschema() for name in names},
        "required": names[: rng.randint(0, 2)],
        **sample_keywords(rng, additionalProperties=rng.choice([False, generate_subschema()])),
        **sample_keywords(rng, **rng.choice([{"minProperties": low}, {"maxProperties": high}])),
    }


def corrupt_schema(rng, schema):
    """Assign invalid values or misplaced subschemas to random keywords at every level."""
    if isinstance(schema, list):
        return [corrupt_schema(rng, item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    extra = {rng.choice(KEYWORDS): rng.choice([*INVALID_VALUES, generate_schema(rng, 1)])}
    return {key: corrupt_schema(rng, value) for key, value in schema.items()} | sample_keywords(
        rng, **extra
    )


def generate_outputs(schema, rng, *, strict):
    rules = GrammarBuilder()
    grammar = rules.render_grammar(rules.add_json_rule(schema, strict=strict))
    return filter(
        None,
        [get_byte_vocabulary().generate_random_text(grammar, rng, limit=400) for _ in range(4)],
    )


def has_duplicate_keys(text):
    repeats = []
    json.loads(text, object_pairs_hook=lambda pairs: repeats.append(len(dict(pairs)) < len(pairs)))
    return any(repeats)


@pytest.mark.parametrize("seed", range(4))
def test_strict_grammar_random_schema_accepts_only_valid_values(seed):
    rng = random.Random(seed)
    checked = 0
    for _ in range(60):
        schema = generate_schema(rng)
        try:
            texts = list(generate_outputs(schema, rng, strict=True))
        except SchemaError:
            continue
        # A grammar cannot enforce that the keys of a map are distinct.
        for text in (text for text in texts if not has_duplicate_keys(text)):
            validate_response(schema, text)
            jsonschema.validate(json.loads(text), schema)
            checked += 1
    assert checked > 120


@pytest.mark.parametrize("seed", range(4))
def test_grammar_schema_with_invalid_keywords_is_rejected_or_yields_json(seed):
    rng = random.Random(seed)
    passed = 0
    for _ in range(240):
        schema = corrupt_schema(rng, generate_schema(rng))
        for value in CONSTANTS:
            assert isinstance(find_violation(schema, value), str | None)
        try:
            read_schema(schema)
        except SchemaError:
            continue
        for text in generate_outputs(schema, rng, strict=False):
            json.loads(text)
            try:
                validate_response(schema, text)
            except RequestError:
                continue
            passed += 1
    assert passed > 120
