"""Logprobs and the thinking budget, on the fake backend."""

import numpy as np
import pytest

from ferrule.parsers import create_parser, get_format
from ferrule.parsers.grammar import build_grammar
from ferrule.server.engine.grammar import MAX_FAST_FORWARD_BYTES, GrammarCompiler
from ferrule.server.engine.params import (
    DraftHints,
    Logprob,
    SamplingParams,
    ThinkingBudget,
    TokenLogprobs,
)
from ferrule.server.engine.sampling.request_sampler import RequestSampler
from ferrule.server.engine.sampling.thinking_budget import ThinkingBudgetState
from ferrule.server.errors import ErrorType
from tests.support.chat_requests import CLOCK_TOOL
from tests.support.fake_backend import (
    EOG,
    GREEDY,
    N_VOCAB,
    VOCABULARY,
    FakeBackend,
    build_core,
    build_request,
    compute_logits,
    generate_reference_text,
    join_texts,
    run_until_idle,
)

PROMPT = list(b"a prompt that is longer than one draft can be, and then some more")
GRAMMARS = GrammarCompiler(VOCABULARY.token_bytes, VOCABULARY.eog_token_ids, list)


def run_request(request, *, drafts=True):
    core = build_core(FakeBackend(), 4, "gpu" if drafts else None)
    core.scheduler.add_request(request)
    return run_until_idle(core)[request.request_id]


def build_grammar_options(grammar, **options):
    return {"matcher": GRAMMARS.compile_grammar(grammar), **options}


def assert_raw_logprobs(context, token_logprobs):
    context = list(context)
    for token in token_logprobs:
        logits = compute_logits(context)
        expected = logits - np.log(np.exp(logits).sum())
        context += token.chosen.token
        assert token.chosen.value == pytest.approx(expected[context[-1]], abs=1e-5)
        assert [top.token[0] for top in token.top] == list(np.argsort(-expected)[:3])


def test_request_logprobs_with_bias_grammar_and_drafts_are_raw_values():
    outputs = run_request(
        build_request(
            0,
            PROMPT,
            40,
            SamplingParams(temperature=0.3, seed=1, logit_bias={ord("q"): 5}),
            sampler_options=build_grammar_options(
                'start: "forced text " /[a-z]{5}/', top_logprobs=3
            ),
            draft_hints=DraftHints([b"forced text qq"]),
        )
    )
    token_logprobs = [token for output in outputs for token in output.logprobs]
    assert b"".join(token.chosen.token for token in token_logprobs).decode() == join_texts(outputs)
    assert_raw_logprobs(PROMPT, token_logprobs)
    assert outputs[-1].forced_tokens == 0 < outputs[-1].accepted_tokens


def test_fast_forward_without_logprobs_takes_one_step():
    outputs = run_request(
        build_request(0, PROMPT, 40, sampler_options=build_grammar_options('start: "forced text"'))
    )
    assert [(output.forced_tokens, output.logprobs) for output in outputs] == [(10, ())]


@pytest.mark.parametrize("drafts", [True, False])
@pytest.mark.parametrize("prompt", [PROMPT, PROMPT[:2]])
def test_request_with_prompt_logprobs_generates_unchanged_output(prompt, drafts):
    request = build_request(0, prompt, 8, sampler_options={"top_logprobs": 3})
    request.prompt_logprobs = [TokenLogprobs(Logprob(bytes(prompt[:1]), None), [])]
    outputs = run_request(request, drafts=drafts)
    [[first, *token_logprobs]] = [
        output.prompt_logprobs for output in outputs if output.prompt_logprobs
    ]
    assert (first.chosen.value, len(token_logprobs)) == (None, len(prompt) - 1)
    assert_raw_logprobs(prompt[:1], token_logprobs)
    assert join_texts(outputs) == generate_reference_text(prompt, 8)
    assert len(outputs) <= 8


def generate_target_text(target_text, budget, *, is_open=False, grammar=None):
    """Sample `target_text` until it ends or a forced token diverges from it, then sample EOG."""
    state = ThinkingBudgetState(ThinkingBudget(budget, "<think>", "</think>", is_open), list)
    matcher = grammar and GRAMMARS.compile_grammar(grammar)
    sampler = RequestSampler(GREEDY, PROMPT, VOCABULARY, matcher=matcher, thinking_budget=state)
    text = ""
    while True:
        logits = np.zeros(N_VOCAB, np.float32)
        logits[list(b" \t\n\r")] = -1
        logits[
            ord(target_text[len(text)])
            if target_text.startswith(text) and target_text != text
            else EOG
        ] = 1
        output = sampler.sample_tokens([logits], (), 1000 - len(text))
        text += bytes(output.token_ids).decode()
        if output.finish_reason:
            return text


@pytest.mark.parametrize(
    ("target_text", "budget", "is_open", "expected"),
    [
        ("<think>abcdefgh", 11, False, "<think>abc...\n</think>"),
        ("<think>ab. cdefgh", 11, False, "<think>ab.\n</think>"),
        ("\n<think>abcdefgh", 0, False, "\n<think>\n</think>"),
        ("abcdefgh", 0, True, "\n</think>"),
        ("a</think>a long answer", 12, True, "a</think>a long answer"),
        ("<think>a `</think>` tag is", 24, False, "<think>a `</think>` tag...\n</think>"),
        ("An answer about <think> tags", 2, False, "An answer about <think> tags"),
    ],
)
def test_thinking_budget_when_exhausted_closes_only_open_reasoning(
    target_text, budget, is_open, expected
):
    assert generate_target_text(target_text, budget, is_open=is_open) == expected


def test_thinking_budget_required_call_follows_closed_reasoning():
    grammar = build_grammar(
        get_format("hermes"), tools=[CLOCK_TOOL], choice="required", parallel=False
    )
    text = generate_target_text("<think>" + "hm" * 99, 12, grammar=grammar)
    parser = create_parser("hermes", [CLOCK_TOOL])
    reasoning, started, arguments, _ = parser.feed(text) + parser.finish()
    assert reasoning.text == "hmhm..."
    assert (started.name, arguments.text) == ("get_time", "{}")


def test_sampler_stop_token_ends_output_without_its_text():
    text = generate_reference_text(PROMPT, 20)
    stop_token = ord(text[5])
    outputs = run_request(
        build_request(0, PROMPT, 20, SamplingParams(temperature=0, stop_token_ids=[stop_token]))
    )
    assert (join_texts(outputs), outputs[-1].finish_reason) == (text.partition(text[5])[0], "stop")


def test_sampler_stop_token_inside_forced_text_ends_output():
    sampling = SamplingParams(temperature=0, stop_token_ids=[ord(" ")])
    options = build_grammar_options('start: "forced text"')
    assert (
        join_texts(run_request(build_request(0, PROMPT, 20, sampling, sampler_options=options)))
        == "forced"
    )


@pytest.mark.parametrize(("ignore_eos", "expected"), [(False, (1, "stop")), (True, (9, "length"))])
def test_sampler_ignore_eos_runs_to_max_tokens(ignore_eos, expected):
    sampling = SamplingParams(temperature=0, logit_bias={EOG: 100}, ignore_eos=ignore_eos)
    last_output = run_request(build_request(0, PROMPT, 9, sampling))[-1]
    assert (last_output.completion_tokens, last_output.finish_reason) == expected


@pytest.mark.parametrize(
    "grammar",
    [
        "start: /(a{9000}){9000}/",
        'start: item{9000}\nitem: part{9000}\npart: "aaaaaaaaaa"',
        "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(40)) + 'r40: "a"',
    ],
    ids=["pattern", "rule_counts", "doubling_rules"],
)
def test_fast_forward_huge_forced_text_stops_at_max_tokens(grammar):
    outputs = run_request(
        build_request(0, PROMPT, 2000, sampler_options=build_grammar_options(grammar))
    )
    assert (join_texts(outputs), outputs[-1].finish_reason) == ("a" * 2000, "length")
    assert max(len(output.texts) for output in outputs) <= 1 + MAX_FAST_FORWARD_BYTES


def test_grammar_forced_character_without_token_fails_as_invalid_request():
    failure = run_request(
        build_request(0, PROMPT, 20, sampler_options=build_grammar_options('start: "ab\U00050000"'))
    )[-1]
    assert (failure.error_type, failure.code) == (ErrorType.INVALID_REQUEST, "invalid_schema")
    assert "no token of this model" in failure.message
