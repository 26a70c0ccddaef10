import json
from collections import Counter

import pytest
from jsonschema import Draft202012Validator

from benchmarks import bfcl
from benchmarks.bfcl import ExpectedCall, matches_expected_calls

TRIP = ExpectedCall(
    "plan",
    {
        "city": ["New York, NY", "NYC"],
        "days": [1],
        "pets": ["", False],
        "stops": ["", [{"at": ["Erie"], "hours": ["", 2.0]}, {"at": ["Troy"]}]],
    },
)


def build_call(name="plan", **arguments):
    return {"name": name, "arguments": json.dumps(arguments)}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"city": "new-york  ny."}, True),
        ({"city": "York"}, False),
        ({"days": 1.0}, True),
        ({"days": "1"}, False),
        ({"days": True}, False),
        ({"pets": False}, True),
        ({"pets": 0}, False),
        ({"pets": None}, False),
        ({"invented": 1}, False),
        ({"name": "other"}, False),
        ({"stops": [{"at": "erie", "hours": 2}, {"at": "Troy"}]}, True),
        ({"stops": [{"at": "Erie"}, {"at": "Troy"}]}, True),
        ({"stops": [{"at": "Troy"}, {"at": "Erie"}]}, False),
        ({"stops": [{"hours": 2}, {"at": "Troy"}]}, False),
        ({"stops": [{"at": "Erie"}]}, False),
    ],
)
def test_matches_expected_calls_with_changed_argument_requires_accepted_value(changes, expected):
    assert (
        matches_expected_calls([TRIP], [build_call(**{"city": "NYC", "days": 1, **changes})])
        is expected
    )


def test_matches_expected_calls_without_required_argument_is_false():
    assert not matches_expected_calls([TRIP], [build_call(city="NYC")])


def test_matches_expected_calls_with_different_operator_is_false():
    expected_calls = [ExpectedCall("plan", {"rule": ["x**2 > 1"]})]
    assert matches_expected_calls(expected_calls, [build_call(rule="x^2>1")])
    assert not matches_expected_calls(expected_calls, [build_call(rule="x^2<1")])


def test_matches_expected_calls_with_reordered_calls_is_true():
    expected_calls = [ExpectedCall("plan", {"days": [1, 2]}), ExpectedCall("plan", {"days": [1]})]
    assert matches_expected_calls(expected_calls, [build_call(days=1), build_call(days=2)])
    assert matches_expected_calls(expected_calls, [build_call(days=2), build_call(days=1)])
    assert not matches_expected_calls(expected_calls, [build_call(days=2), build_call(days=2)])
    assert not matches_expected_calls(expected_calls, [build_call(days=1)])


def test_matches_expected_calls_without_expected_calls_rejects_any_call():
    assert matches_expected_calls([], [])
    assert not matches_expected_calls([], [build_call()])


@pytest.mark.parametrize("arguments", ['{"city": "NY', "[]", ""])
def test_matches_expected_calls_with_malformed_arguments_is_false(arguments):
    assert not matches_expected_calls([TRIP], [{"name": "plan", "arguments": arguments}])


def test_convert_tool_with_python_types_and_dotted_name_returns_openai_tool():
    properties = {"type": {"type": "tuple", "items": {"type": "float"}}, "data": {"type": "any"}}
    tool = bfcl.convert_tool(
        {"name": "a.b", "parameters": {"type": "dict", "properties": properties}}
    )
    converted = {"type": {"type": "array", "items": {"type": "number"}}, "data": {}}
    assert tool["function"] == {
        "name": "a_b",
        "parameters": {"type": "object", "properties": converted},
    }


def test_sample_cases_with_same_seed_is_balanced_and_prefix_stable():
    cases = bfcl.sample_cases(60, seed=1)
    assert cases[:12] == bfcl.sample_cases(12, seed=1) != bfcl.sample_cases(12, seed=2)
    assert Counter(case.category for case in cases[:12]) == dict.fromkeys(bfcl.CATEGORIES, 2)
    for case in cases:
        available_tools = {tool["function"]["name"] for tool in case.tools}
        assert {expected.name for expected in case.expected_calls} <= available_tools
        assert bool(case.expected_calls) == (case.category != "irrelevance")


def test_sample_distinct_tool_cases_with_300_cases_returns_unique_valid_schemas():
    schemas = [
        tool["function"]["parameters"]
        for c in bfcl.sample_distinct_tool_cases(300, 0)
        for tool in c.tools
    ]
    assert len(schemas) == len(set(map(json.dumps, schemas))) == 300
    for schema in schemas:
        Draft202012Validator.check_schema(schema)
