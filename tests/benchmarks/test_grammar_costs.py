from unittest.mock import Mock

import pytest

from benchmarks.grammar import time_token_matching
from tests.support.benchmark_reports import run_benchmark
from tests.support.vocabularies import get_byte_vocabulary


@pytest.mark.parametrize("compute_masks", [False, True])
def test_time_token_matching_with_rejected_token_counts_only_the_prefix(compute_masks):
    matcher = Mock(wraps=get_byte_vocabulary().compiler.compile_grammar('start: "abcd"'))
    _, accepted_count = time_token_matching(matcher, list(b"abxc"), compute_masks=compute_masks)
    assert accepted_count == 2
    assert matcher.compute_token_mask.call_count == (3 if compute_masks else 0)


def test_grammar_benchmark_with_valid_calls_matches_every_token(small_model):
    rows = run_benchmark("grammar", "--model", small_model, "--tools", 4)
    assert [row[0] for row in rows] == ["hermes", "qwen3_coder", "pythonic"]
    for format_name, *_, token_counts in rows:
        accepted_count, total_count = map(int, token_counts.split("/"))
        assert accepted_count == total_count > 0, format_name
