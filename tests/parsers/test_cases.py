"""The model-written cases in cases.jsonl, each with one type of defect, at every chunk split."""

import pytest

from tests.support.parsing import CASES, parse_at_every_split


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['id']}-{case['kind']}")
def test_parser_recorded_case_at_every_split_yields_expected_output(case):
    output = parse_at_every_split(
        case["parser"], case["text"], case["tools"], reasoning_open=case["reasoning_open"]
    )
    assert not output.in_call
    assert case["expect"] == {
        "reasoning": output.reasoning.strip() or None,
        "content": output.content.strip() or None,
        "tool_calls": [{"name": name, "arguments": arguments} for name, arguments in output.calls],
    }
