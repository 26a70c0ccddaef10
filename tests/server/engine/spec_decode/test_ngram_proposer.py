import pytest

from ferrule.server.engine.params import DraftHints, SamplingParams
from ferrule.server.engine.spec_decode.ngram_lookup import DraftHistory, NgramLookup
from ferrule.server.engine.spec_decode.ngram_proposer import NgramProposer
from tests.support.fake_backend import (
    EOG,
    FakeBackend,
    build_core,
    build_request,
    generate_reference_text,
    join_texts,
    run_until_idle,
)


def propose_text(lookup, limit=5):
    return bytes(lookup.propose_draft(limit).token_ids)


def test_lookup_prompt_repeat_drafts_longest_match():
    assert (
        propose_text(
            NgramLookup(b"the cat sat. a bat flew. Say: the cat", DraftHints(), DraftHistory())
        )
        == b" sat."
    )
    assert propose_text(NgramLookup(b"nothing recurZ", DraftHints(), DraftHistory())) == b""


def test_lookup_prefix_hint_drafts_start_of_output():
    assert propose_text(NgramLookup(b"prompt:", DraftHints([b"abc"]), DraftHistory())) == b"abc"


def test_lookup_fragment_hints_draft_after_first_token():
    lookup = NgramLookup(
        b"prompt:", DraftHints(fragments=[b"123"], argument_values=[b"xyz"]), DraftHistory()
    )
    assert propose_text(lookup) == b""
    lookup.append_tokens(b"x")
    assert propose_text(lookup) == b"yz"
    lookup.append_tokens(b"1")
    assert propose_text(lookup) == b"23"


def test_lookup_earlier_output_drafts_only_within_its_history():
    history = DraftHistory()
    earlier = NgramLookup(b"one question>>>>", DraftHints(), history)
    earlier.append_tokens(b"CALL(1)")
    earlier.save_output()
    assert propose_text(NgramLookup(b"another>>>>", DraftHints(), history), limit=3) == b"CAL"
    assert b"C" not in propose_text(NgramLookup(b"another>>>>", DraftHints(), DraftHistory()))


def test_lookup_after_accepted_or_rejected_drafts_updates_acceptance_probability():
    def measure_acceptance_probability(output):
        history = DraftHistory()
        for _ in range(20):
            lookup = NgramLookup(b"prompt:", DraftHints([b"abc"]), history)
            probability = lookup.propose_draft(1).acceptance_probabilities[0]
            lookup.append_tokens(output)
        return probability

    assert (
        measure_acceptance_probability(b"xyz") < 0.2 < 0.8 < measure_acceptance_probability(b"abc")
    )


@pytest.mark.parametrize("temperature", [0, 0.7, 2])
def test_engine_with_drafts_takes_fewer_steps_and_keeps_seeded_output(temperature):
    sampling = SamplingParams(
        temperature=temperature, seed=3, frequency_penalty=1, logit_bias={EOG: -99}
    )
    expected = generate_reference_text(list(b"prompt"), 200, sampling)
    corrupted_hint = bytes(
        1 if index % 25 == 24 else t for index, t in enumerate(expected.encode())
    )
    backend = FakeBackend()
    core = build_core(backend, 1, "gpu")
    core.scheduler.add_request(
        build_request(0, list(b"prompt"), 200, sampling, draft_hints=DraftHints([corrupted_hint]))
    )
    assert join_texts(run_until_idle(core)[0]) == expected
    assert len(backend.batches) < 70


def test_proposer_with_different_tenant_or_request_type_uses_separate_history():
    proposer, tool_hints = NgramProposer({EOG}), DraftHints([b"<call>"])

    def propose_draft(tenant_id, hints):
        request = build_request(0, b"Here:", 99, tenant_id=tenant_id, draft_hints=hints)
        return bytes(proposer.propose_drafts([request])[0].token_ids)

    for _ in range(3):
        earlier = build_request(0, b"Here:", 99, tenant_id="first", draft_hints=tool_hints)
        for token_id in b"<call>earlier</call>":
            proposer.propose_drafts([earlier])
            earlier.token_ids.append(token_id)
            earlier.num_output_tokens += 1
        proposer.finish_request(earlier)

    assert b"earlier" in propose_draft("first", tool_hints)
    assert b"earlier" not in propose_draft("second", tool_hints)
    assert propose_draft("first", DraftHints()) == b""


def test_proposer_hint_with_eog_token_ends_draft_before_eog():
    request = build_request(0, b"prompt", 200, draft_hints=DraftHints([[*b"ab", EOG, *b"cd"]]))
    [draft] = NgramProposer({EOG}).propose_drafts([request])
    assert (bytes(draft.token_ids), len(draft.acceptance_probabilities)) == (b"ab", 2)
