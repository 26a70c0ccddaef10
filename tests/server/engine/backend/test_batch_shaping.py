import pytest

from ferrule.server.engine.backend.cpu.batch_shaping import CpuBatchShaper
from ferrule.server.engine.backend.interface import AttentionSpan
from ferrule.server.engine.profiling.latency_curve import LatencyCurve
from ferrule.server.engine.spec_decode.draft_policy import BatchSummary, DraftPolicy
from tests.support.fake_backend import (
    FLAT_LATENCIES,
    GREEDY_WITHOUT_EOG,
    STEEP_LATENCIES,
    FakeBackend,
    build_core,
    build_request,
)

LONG_CONTEXT, SHORT_CONTEXT = AttentionSpan(1000, 1000), AttentionSpan(10, 10)
UNRELATED_STREAMS = AttentionSpan(1000, 32_000)


def build_slow_attention_shaper():
    shaper = CpuBatchShaper(STEEP_LATENCIES)
    shaper.record_step(16, LONG_CONTEXT, STEEP_LATENCIES[16] + 16 * 20)
    return shaper


def count_draft_tokens(cost_model, probabilities, span):
    batch = BatchSummary(len(probabilities), max_draft_tokens=64, has_prefill=False, span=span)
    return sum(DraftPolicy(cost_model).plan_drafts(probabilities, batch).draft_lengths)


@pytest.mark.parametrize(
    ("cost_model", "streams", "probability", "expected"),
    [
        (CpuBatchShaper(STEEP_LATENCIES), 1, 0.2, 0),
        (CpuBatchShaper(STEEP_LATENCIES), 1, 0.7, 3),
        (CpuBatchShaper(STEEP_LATENCIES), 1, 0.98, 15),
        (CpuBatchShaper(STEEP_LATENCIES), 16, 0.5, 0),
        (CpuBatchShaper(FLAT_LATENCIES), 1, 0.2, 3),
        (LatencyCurve(FLAT_LATENCIES, 0), 1, 0.2, 3),
        (LatencyCurve(FLAT_LATENCIES, 0), 16, 0.5, 48),
    ],
)
def test_draft_policy_for_each_latency_curve_allocates_expected_token_count(
    cost_model, streams, probability, expected
):
    drafts = [[probability**n for n in range(1, 16)]] * streams
    assert count_draft_tokens(cost_model, drafts, AttentionSpan(0, 0)) == expected


@pytest.mark.parametrize(
    ("latencies", "size", "padding"),
    [(STEEP_LATENCIES, 3, 1), (STEEP_LATENCIES, 1, 0), (FLAT_LATENCIES, 1, 0)],
)
def test_shaper_short_context_pads_only_to_faster_size(latencies, size, padding):
    assert CpuBatchShaper(latencies).get_padding(size, SHORT_CONTEXT) == padding


def test_shaper_long_context_pads_to_tile_only_if_measured_faster():
    shaper = build_slow_attention_shaper()
    assert (shaper.get_padding(48, LONG_CONTEXT), shaper.get_padding(48, SHORT_CONTEXT)) == (16, 0)
    shaper.record_step(64, LONG_CONTEXT, 2 * STEEP_LATENCIES[32] + 64 * 20)
    assert shaper.get_padding(48, LONG_CONTEXT) == 0


def test_shaper_unrelated_streams_avoid_tiled_kernel():
    shaper, probabilities = build_slow_attention_shaper(), [[0.99] * 4] * 32
    assert shaper.get_padding(48, UNRELATED_STREAMS) == 0
    assert 32 + count_draft_tokens(shaper, probabilities, UNRELATED_STREAMS) < 64
    assert 32 + count_draft_tokens(shaper, probabilities, AttentionSpan(1000, 1500)) >= 64
    assert [shaper.choose_batch_size(128, span) for span in (UNRELATED_STREAMS, LONG_CONTEXT)] == [
        60,
        128,
    ]


def test_shaper_flat_latencies_keep_large_batches():
    shaper = CpuBatchShaper(FLAT_LATENCIES)
    shaper.record_step(32, UNRELATED_STREAMS, FLAT_LATENCIES[32] + 5)
    assert shaper.choose_batch_size(512, UNRELATED_STREAMS) == 512


def test_shaper_slow_sample_expires():
    shaper = CpuBatchShaper(STEEP_LATENCIES)
    shaper.record_step(42, AttentionSpan(0, 0), 100_000)
    assert shaper.get_padding(32, LONG_CONTEXT) == 0
    shaper.record_step(64, LONG_CONTEXT, 100_000)
    for _ in range(32):
        shaper.record_step(16, LONG_CONTEXT, STEEP_LATENCIES[16] + 16 * 20)
    assert shaper.get_padding(48, LONG_CONTEXT) == 16


def test_scheduler_prefill_beside_unrelated_streams_is_untiled(monkeypatch):
    backend, shaper = FakeBackend(n_ctx=8192), build_slow_attention_shaper()
    # Disable `record_step`: `FakeBackend`'s near-zero step times would overwrite the slow attention
    # measurement in `shaper`.
    monkeypatch.setattr(shaper, "record_step", lambda *_: None)
    core = build_core(backend, 9, shaper)
    for stream in range(8):
        core.scheduler.add_request(
            build_request(stream, [stream + 1] * 600, 500, GREEDY_WITHOUT_EOG)
        )
    while any(len(backend.sequences[seq_id]) < 600 for seq_id in range(8)):
        core.step()
    core.scheduler.add_request(build_request(8, [100] * 600, 1))
    core.step()
    assert sum(len(entry.token_ids) for entry in backend.batches[-1]) == 60
