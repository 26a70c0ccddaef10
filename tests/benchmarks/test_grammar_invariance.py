import pytest

from benchmarks.client import ChatResponse
from benchmarks.grammar_invariance import (
    InvarianceOutcome,
    classify_response,
    format_report,
    is_valid_response,
)
from tests.support.vocabularies import GrammarVocabulary

GRAMMAR = 'start: ("x" | "y") "abc" /[0-9]/'
PIECES = [*(bytes([byte]) for byte in range(256)), b"abc", b"<end>"]
MERGED_TOKEN, EOG_TOKEN = 256, 257


def tokenize_bytes(text):
    """Tokenize `text` into byte tokens, except that "abc" becomes `MERGED_TOKEN`."""
    return [MERGED_TOKEN if byte == 0 else byte for byte in text.replace(b"abc", b"\0")]


@pytest.mark.parametrize(
    ("tokens", "is_changed", "expected"),
    [
        (tokenize_bytes(b"xabc1"), False, InvarianceOutcome.UNCHANGED),
        (tokenize_bytes(b"xabc1"), True, InvarianceOutcome.ROUNDING),
        (list(b"xabc1"), True, InvarianceOutcome.RETOKENIZED),
        (list(b"xabc1"), False, InvarianceOutcome.UNCHANGED),
        (tokenize_bytes(b"zabc1"), True, InvarianceOutcome.REJECTED),
        (tokenize_bytes(b"xabc"), False, InvarianceOutcome.REJECTED),
    ],
)
def test_classify_response_with_replayed_tokens_returns_expected_outcome(
    tokens, is_changed, expected
):
    compiler = GrammarVocabulary(PIECES, frozenset({EOG_TOKEN}), tokenize_bytes).compiler
    outcome = classify_response(compiler, GRAMMAR, [*tokens, EOG_TOKEN], is_changed=is_changed)
    assert outcome is expected


def test_format_report_with_one_change_lists_only_changed_response():
    records = [
        {"id": "same_0", "outcome": "unchanged", "text": "a"},
        {"id": "other_1", "outcome": "changed by rounding", "text": "b", "with_grammar": "c"},
    ]
    report = format_report(records)
    assert "same_0" not in report
    assert '- other_1, changed by rounding\n  without the grammar: "b"' in report


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (ChatResponse("The <call> tag opens a call.", finish_reason="stop"), True),
        (ChatResponse(finish_reason="tool_calls"), True),
        (ChatResponse('<call>{"arguments": {}}', finish_reason="stop"), False),
        (ChatResponse("The", finish_reason="length"), False),
        (ChatResponse(error={"code": "tool_call_invalid"}), False),
    ],
)
def test_is_valid_response_for_malformed_or_truncated_output_is_false(response, expected):
    assert is_valid_response(response, ("<call>",)) == expected
