import json
import random
from collections import defaultdict

import numpy as np
import pytest
from llguidance import LLParserLimits

from ferrule.parsers.schema import GrammarBuilder, literal
from ferrule.server.engine import grammar as grammar_module
from ferrule.server.engine.grammar import GrammarCompiler, GrammarError
from ferrule.server.pipeline.output_validation import validate_response
from tests.support.vocabularies import REAL_VOCABULARIES, get_byte_vocabulary, load_vocabulary

FREE_TEXT = "start: /(?s:.*)/"
SPECIAL_MARKERS = {
    "qwen": "<|im_start|>",
    "llama3": "<|start_header_id|>",
    "llama2": "<s>",
    "gemma": "<|tool_call>",
}
SCHEMA = {
    "type": "object",
    "properties": {
        "destination_city": {"type": "string", "maxLength": 12},
        "unit": {"enum": ["celsius", "华氏度"]},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 14}},
    },
    "required": ["destination_city", "unit"],
}


@pytest.fixture(params=REAL_VOCABULARIES)
def name(request):
    return request.param


@pytest.fixture
def vocabulary(name):
    return load_vocabulary(name)


def encode_as_byte_tokens(vocabulary, text):
    return [vocabulary.token_bytes.index(bytes([byte])) for byte in text.encode()]


def test_matcher_tag_as_one_token_or_as_bytes_is_accepted(name, vocabulary):
    marker = SPECIAL_MARKERS[name]
    [special] = vocabulary.tokenize(marker.encode())
    grammar = f"start: text /[0-9]/\ntext[lazy]: /(?s:.*)/ {literal(marker)}"
    letter, digit = encode_as_byte_tokens(vocabulary, "x7")
    for tokens in ([special], encode_as_byte_tokens(vocabulary, marker)):
        matcher = vocabulary.compiler.compile_grammar(grammar)
        for token in [letter, *tokens]:
            assert matcher.compute_token_mask()[token]
            matcher.consume_token(token)
        assert not matcher.try_consume_token(letter)
        assert not matcher.is_finished
        assert matcher.try_consume_token(digit)
        assert matcher.is_finished


def test_extend_token_fragment_of_forced_tag_returns_tag_token(name, vocabulary):
    marker = SPECIAL_MARKERS[name]
    [special] = vocabulary.tokenize(marker.encode())
    space, fragment, digit = encode_as_byte_tokens(vocabulary, " <7")
    matcher = vocabulary.compiler.compile_grammar(f"start: / +/? {literal(marker)} /[0-9]/")
    assert matcher.extend_token(space) == space
    assert matcher.extend_token(fragment) == special
    matcher.consume_token(special)
    # `digit` would finish the grammar, so `extend_token` must not change the matcher's state.
    assert matcher.extend_token(digit) == digit
    assert not matcher.is_finished
    matcher.consume_token(digit)
    assert matcher.is_finished


def test_matcher_eog_token_is_allowed_only_in_accepting_state(vocabulary):
    eog_token_ids = sorted(vocabulary.eog_token_ids)
    for end in eog_token_ids:
        matcher = vocabulary.compiler.compile_grammar('start: /[^"]*/ "\\"" /[0-9]*/')
        assert not matcher.compute_token_mask()[eog_token_ids].any()
        assert not matcher.try_consume_token(end)
        matcher.consume_token(*encode_as_byte_tokens(vocabulary, '"'))
        assert matcher.compute_token_mask()[eog_token_ids].all()
        assert not matcher.is_finished
        assert matcher.try_consume_token(end)
        assert matcher.is_finished
        assert not matcher.try_consume_token(*encode_as_byte_tokens(vocabulary, "1"))


def test_fast_forward_literal_text_returns_tokenizer_output(name, vocabulary):
    text = f'{SPECIAL_MARKERS[name]}\n{{"name": "get_current_weather", "城市": "杭州"}}'
    matcher = vocabulary.compiler.compile_grammar(f"start: {literal(text)}")
    marker, newline, rest = text.encode().partition(b"\n")
    assert matcher.consume_forced_tokens() == vocabulary.tokenize(marker) + vocabulary.tokenize(
        newline + rest
    )
    assert matcher.is_finished
    assert matcher.consume_forced_tokens() == []
    assert set(np.flatnonzero(matcher.compute_token_mask())) == vocabulary.eog_token_ids
    assert matcher.try_consume_token(max(vocabulary.eog_token_ids))


def test_fast_forward_suffix_that_can_merge_is_excluded(vocabulary):
    matcher = vocabulary.compiler.compile_grammar('start: "the weather in " /[A-Za-z]+/')
    assert vocabulary.decode_tokens(matcher.consume_forced_tokens()) == "the weather in"
    assert matcher.try_consume_token(*vocabulary.tokenize(b" Paris"))


def test_fast_forward_special_token_text_produces_no_special_token(vocabulary):
    end = vocabulary.decode_tokens([max(vocabulary.eog_token_ids)])
    for text in (f"say {end} now!", "a▁b!"):
        matcher = vocabulary.compiler.compile_grammar(f"start: {literal(text)}")
        forced = matcher.consume_forced_tokens()
        assert vocabulary.decode_tokens(forced) == text
        assert vocabulary.eog_token_ids.isdisjoint(forced)


@pytest.mark.parametrize("name", ["llama2", "gemma"])
def test_matcher_tokens_with_equal_text_are_equivalent(name):
    vocabulary = load_vocabulary(name)
    by_text = defaultdict(list)
    for token, text in enumerate(vocabulary.token_bytes):
        by_text[text].append(token)
    assert len(by_text[b"a"]) == 2
    mask = vocabulary.compiler.compile_grammar("start: /[a-m]+/").compute_token_mask()
    assert mask[by_text[b"a"]].all()
    assert not mask[by_text[b"z"]].any()
    for token in by_text[b"a"]:
        assert vocabulary.compiler.compile_grammar("start: /[a-m]+/").try_consume_token(token)


def test_matcher_random_masked_tokens_give_valid_json(vocabulary):
    rules = GrammarBuilder()
    grammar = rules.render_grammar(rules.add_json_rule(SCHEMA))
    rng = random.Random(0)
    for _ in range(10):
        validate_response(SCHEMA, vocabulary.generate_random_text(grammar, rng))


def test_matcher_rejected_token_keeps_state_and_agrees_with_mask(vocabulary):
    rules = GrammarBuilder()
    matcher = vocabulary.compiler.compile_grammar(rules.render_grammar(rules.add_json_rule(SCHEMA)))
    rng = random.Random(0)
    response_value = {"unit": "celsius", "days": [1, 14], "destination_city": "杭州 😀"}
    for token in vocabulary.tokenize(
        json.dumps(response_value, ensure_ascii=False, indent=2).encode()
    ):
        mask = matcher.compute_token_mask()
        assert mask.shape == (len(vocabulary.token_bytes),)
        assert mask[token]
        # For forced text, `mask` allows only the canonical tokenization, but the matcher also
        # accepts other tokenizations. Skip such small masks.
        for forbidden in rng.sample(range(len(mask)), 50) if mask.sum() > 20 else ():
            assert mask[forbidden] or not matcher.try_consume_token(forbidden)
        assert matcher.try_consume_token(token)
    assert matcher.is_finished


def test_matcher_empty_token_is_never_allowed():
    compiler = GrammarCompiler([b"a", b"", b"", b"b"], {2}, lambda text: [])
    matcher = compiler.compile_grammar(FREE_TEXT)
    assert matcher.compute_token_mask().tolist() == [True, False, True, True]
    assert not matcher.try_consume_token(1)


def test_compiler_matchers_of_one_grammar_are_independent():
    compiler = get_byte_vocabulary().compiler
    first = compiler.compile_grammar('start: "ab"')
    first.consume_token(ord("a"))
    second = compiler.compile_grammar('start: "ab"')
    assert second.consume_forced_tokens() == list(b"ab")
    assert first.consume_forced_tokens() == list(b"b")


def test_compiler_invalid_grammar_error_omits_grammar_text():
    compiler = get_byte_vocabulary().compiler
    with pytest.raises(GrammarError, match="does not compile") as error:
        compiler.compile_grammar('start: "private" missing')
    assert "private" not in str(error.value)
    with pytest.raises(GrammarError, match="forbids token 98"):
        compiler.compile_grammar('start: "a"').consume_token(ord("b"))


def test_matcher_exceeded_limit_raises_without_affecting_later_matchers(monkeypatch):
    monkeypatch.setattr(grammar_module, "_LIMITS", LLParserLimits(max_lexer_states=100))
    vocabulary = get_byte_vocabulary()
    grammar = 'start: /[ab]{0,1000}/ "!"'
    matcher = vocabulary.compiler.compile_grammar(grammar)
    matcher.compute_token_mask()
    with pytest.raises(GrammarError, match="matcher failed"):
        all(map(matcher.try_consume_token, b"a" * 1000))
    with pytest.raises(GrammarError):
        _ = matcher.is_finished
    assert vocabulary.accepts_text(grammar, "ab!")


def test_compiler_with_500_tools_accepts_only_valid_calls():
    rules = GrammarBuilder()
    calls = []
    for n in range(500):
        properties = {f"key_{n}_{k}": {"type": "integer", "maximum": n + k} for k in range(8)}
        tool = {"function": {"name": f"tool_{n}", "parameters": {"properties": properties}}}
        calls.append(f"{literal(f'tool_{n}:')} {rules.arguments(tool)}")
    grammar = rules.render_grammar(f"({' | '.join(calls)})+")
    vocabulary = load_vocabulary("qwen")
    assert vocabulary.accepts_text(grammar, 'tool_499:{"key_499_7": 506, "key_499_0": 1}tool_4:{}')
    assert not vocabulary.accepts_text(grammar, 'tool_499:{"key_499_7": 507}')
    assert vocabulary.generate_random_text(grammar, random.Random(0)).startswith("tool_")
