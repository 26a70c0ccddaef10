from collections import Counter

import numpy as np
import pytest

from ferrule.server.engine.grammar import GrammarCompiler
from ferrule.server.engine.params import SamplingParams
from ferrule.server.engine.sampling.detokenizer import IncrementalDetokenizer
from ferrule.server.engine.sampling.request_sampler import RequestSampler
from ferrule.server.engine.sampling.sampler import Sampler, SamplingError
from tests.support.fake_backend import GREEDY, N_VOCAB, VOCABULARY


def compute_reference_distribution(logits, params):
    """Return the probability of each token under `params`, computed with a full sort."""
    probabilities = np.exp((logits - logits.max()).astype(float) / params.temperature)
    ranked = [t for t in np.argsort(-probabilities) if probabilities[t] >= params.min_p]
    ranked = ranked[: params.top_k if params.top_k > 0 else None]
    nucleus, target_mass, mass = [], params.top_p * probabilities[ranked].sum(), 0
    for token in ranked:
        nucleus.append(token)
        if (mass := mass + probabilities[token]) >= target_mass:
            break
    return {int(token): probabilities[token] / mass for token in nucleus}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 1e-30},
        {"top_k": -1},
        {"top_k": 3},
        {"top_k": 5},
        {"top_k": 3000},
        {"top_p": 0.8},
        {"top_p": 0},
        {"min_p": 0.1},
        {"temperature": 1.5, "top_k": 12, "top_p": 0.9, "min_p": 0.02},
    ],
)
def test_sampler_any_parameters_follow_defined_distribution(fields):
    logits = np.random.default_rng(1).normal(0, 4, 5000).astype(np.float32)
    logits[-1] = logits.max() - 0.5
    params = SamplingParams(seed=7, **fields)
    sampler, draws = Sampler(params, []), 3000
    counts = Counter(sampler.sample_token(logits) for _ in range(draws))
    expected = compute_reference_distribution(logits, params)
    assert set(counts) <= set(expected)
    assert all(abs(counts[token] / draws - p) < 0.03 for token, p in expected.items())


def test_apply_penalties_with_bias_penalties_and_bans_modifies_logits():
    params = SamplingParams(
        repeat_penalty=2, frequency_penalty=0.5, presence_penalty=1, logit_bias={3: 10, 4: 100}
    )
    sampler = Sampler(params, prompt=[0, 1], banned_token_ids=[4])
    for token in (2, 2):
        sampler.record_token(token)
    logits = np.array([4, -4, 8, 0, 0, 3], np.float32)
    sampler.apply_penalties(logits)
    assert logits.tolist() == [2, -8, 8 / 2 - 2 * 0.5 - 1, 10, -np.inf, 3]


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_sampler_non_finite_logits_raise(value):
    with pytest.raises(SamplingError):
        Sampler(SamplingParams(), []).sample_token(np.full(8, value, np.float32))


def test_detokenizer_split_character_is_emitted_when_complete():
    detokenizer = IncrementalDetokenizer([bytes([byte]) for byte in range(256)])
    texts = detokenizer.decode_tokens("杭🙂州".encode()[:8])
    assert texts == ["", "", "杭", "", "", "", "🙂", ""]


@pytest.mark.parametrize(("stop_on_rejected_token", "expected"), [(True, "c"), (False, "cc")])
def test_request_sampler_rejected_token_stops_only_if_enabled(stop_on_rejected_token, expected):
    compiler = GrammarCompiler(VOCABULARY.token_bytes, VOCABULARY.eog_token_ids, list)
    matcher = compiler.compile_grammar('start: "c"+')
    sampler = RequestSampler(
        GREEDY, [1], VOCABULARY, matcher=matcher, stop_on_rejected_token=stop_on_rejected_token
    )
    rows = np.zeros((1, N_VOCAB), np.float32)
    rows[0, list(b"ct")] = 1, 2  # "t" is the most probable, then "c", then the EOG token.
    outputs = [bytes(sampler.sample_tokens(rows.copy(), (), 2).token_ids) for _ in range(2)]
    assert b"".join(outputs).decode() == expected
