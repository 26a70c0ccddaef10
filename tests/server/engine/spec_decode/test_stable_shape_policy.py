import itertools
import random

import pytest

from ferrule.server.engine.backend.interface import AttentionSpan
from ferrule.server.engine.spec_decode.draft_policy import BatchSummary
from ferrule.server.engine.spec_decode.stable_shape_policy import StableShapePolicy
from tests.support.fake_backend import (
    GPU_LATENCY_CURVE,
    GREEDY_WITHOUT_EOG,
    FakeBackend,
    build_core,
    build_request,
    generate_reference_text,
    join_texts,
    run_until_idle,
)


def build_draft(probability, length=15):
    return [probability**n for n in range(1, length + 1)]


def build_summary(num_tokens, *, has_prefill=False):
    return BatchSummary(num_tokens, 64, has_prefill, AttentionSpan(0, 0))


def plan_step(policy, drafts, num_tokens=None, **options):
    """Return the step's plan, or None if the policy skips the proposals."""
    batch = build_summary(num_tokens or len(drafts), **options)
    return policy.plan_drafts(drafts, batch) if policy.should_propose(len(drafts), batch) else None


@pytest.fixture
def policy():
    return StableShapePolicy(GPU_LATENCY_CURVE)


def test_stable_shape_policy_low_probability_drafts_keep_batch_size_one(policy):
    drafts = [build_draft(0.4 if step % 5 == 0 else 0.05) for step in range(200)]
    assert {plan_step(policy, [draft]).fixed_batch_size for draft in drafts} == {1}


def test_stable_shape_policy_high_probability_draft_increases_batch_size_immediately(policy):
    plan_step(policy, [[]])
    assert plan_step(policy, [build_draft(0.98)]) == ([15], 16)


def test_stable_shape_policy_varying_draft_and_token_counts_keep_one_shape(policy):
    rng = random.Random(0)
    plan_step(policy, [build_draft(0.98)])
    for _ in range(200):
        draft, num_tokens = build_draft(0.95, rng.randint(3, 15)), rng.randint(1, 6)
        plan = plan_step(policy, [draft], num_tokens)
        assert plan == ([min(len(draft), 16 - num_tokens)], 16)


def test_stable_shape_policy_without_drafts_returns_to_batch_size_one(policy):
    plan_step(policy, [build_draft(0.98)])
    sizes = [plan_step(policy, [[]]).fixed_batch_size for _ in range(10)]
    assert sizes[:3] == [16] * 3
    assert sizes[-1] == 1


def test_stable_shape_policy_prefill_step_is_not_padded(policy):
    plan_step(policy, [build_draft(0.98)])
    plan = plan_step(policy, [build_draft(0.98, 3)], 5, has_prefill=True)
    assert plan == ([3], None)


def test_stable_shape_policy_many_streams_skip_proposals_until_acceptance_is_high(policy):
    plans = [plan_step(policy, [[]] * 16) for _ in range(80)]
    assert sum(plan is not None for plan in plans) == 10
    plans = [plan_step(policy, [build_draft(0.98)] * 16) for _ in range(24)]
    assert plans[-4:] == [([3] * 16, 64)] * 4


def test_engine_predicted_output_keeps_batch_shape_and_text():
    backend = FakeBackend()
    core = build_core(backend, 4, "gpu")
    prompt = [5, 6, 7, 8]
    for request_id in range(2):
        backend.batches.clear()
        core.scheduler.add_request(build_request(request_id, prompt, 400, GREEDY_WITHOUT_EOG))
        text = join_texts(run_until_idle(core)[request_id])
        assert text == generate_reference_text(prompt, 400, GREEDY_WITHOUT_EOG)
    shapes = [(len(entry.token_ids), entry.num_logit_rows) for (entry,) in backend.batches]
    assert len(shapes) < 50
    assert len(list(itertools.groupby(shapes))) <= 4
