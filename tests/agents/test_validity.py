"""Forced tool calls from SmolLM2-135M at temperature 1: each is valid, or a documented error.

Requests are seeded and sent sequentially, so every run on one machine samples the same tokens.
"""

import json
import math
from collections import Counter

import jsonschema
import pytest

from benchmarks import bfcl
from benchmarks.client import build_case_request, send_chat_request
from tests.support.deterministic_server import start_deterministic_server

MAX_TOKENS = 200
SAMPLING = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
# With parallel calls allowed, this model repeats calls until it reaches `max_tokens`.
ONE_REQUIRED_CALL = {"tool_choice": "required", "parallel_tool_calls": False}
# Output validation rejects what the grammar cannot enforce, such as a repeated key in a map.
MAX_ERROR_RATES = {"tool_call_invalid": 0.01, "tool_call_truncated": 0.05}


@pytest.fixture(scope="module")
def sample_call(small_model):
    with start_deterministic_server(small_model, n_ctx=2048) as server:

        def send_case(case, seed):
            request = build_case_request(case, MAX_TOKENS) | SAMPLING | ONE_REQUIRED_CALL
            return send_chat_request(server.http, request | {"seed": seed})

        yield send_case


def check_response(case, response):
    """Check `response` against its finish reason or error code, and return that outcome."""
    [function] = [tool["function"] for tool in case.tools]
    outcome = response.error.get("code") if response.error else response.finish_reason
    if outcome == "tool_calls":
        [call] = response.calls
        assert call["name"] == function["name"], response
        jsonschema.validate(json.loads(call["arguments"]), function["parameters"])
    elif outcome == "tool_call_truncated":
        assert (response.finish_reason, response.completion_tokens) == ("length", MAX_TOKENS)
    else:
        assert (outcome, response.finish_reason) == ("tool_call_invalid", None), response
        assert function["name"] in response.error["message"]
    return outcome


@pytest.mark.parametrize(
    "case_count", [6, pytest.param(300, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])]
)
def test_chat_required_call_at_temperature_one_has_bounded_error_rate(sample_call, case_count):
    cases = bfcl.sample_distinct_tool_cases(case_count, seed=0)
    outcomes = Counter(
        check_response(case, sample_call(case, seed)) for seed, case in enumerate(cases)
    )
    print(outcomes)
    assert outcomes.total() == case_count
    for code, max_rate in MAX_ERROR_RATES.items():
        assert outcomes[code] <= math.ceil(max_rate * case_count), outcomes


def test_chat_required_call_with_same_seed_is_identical(sample_call):
    [case] = bfcl.sample_distinct_tool_cases(1, seed=0)
    first, other, repeated = (sample_call(case, seed).calls for seed in (1, 2, 1))
    assert first == repeated != other
