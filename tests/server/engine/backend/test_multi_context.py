"""`MultiContextBackend` produces the same output as a single llama.cpp context."""

import random
import struct

import numpy as np
import pytest
from msgspec.structs import replace

from ferrule.server.engine.backend.cpu import auxiliary_contexts, context_policies, multi_context
from ferrule.server.engine.backend.cpu.context_policies import (
    MIN_CONTEXT_LENGTH,
    MmapWeightsPolicy,
    NonFlashAttentionPolicy,
    find_min_mmap_batch_size,
)
from ferrule.server.engine.backend.cpu.kv_state_layout import transpose_values
from ferrule.server.engine.backend.cpu.multi_context import MultiContextBackend
from ferrule.server.engine.backend.interface import BatchEntry
from ferrule.server.engine.backend.loader import load_generation_model
from ferrule.server.engine.params import EngineConfig
from ferrule.server.errors import SetupError
from ferrule.server.hardware import host_resources
from tests.support.fake_backend import (
    FakeBackend,
    build_core,
    build_request,
    generate_reference_text,
    join_texts,
    run_until_idle,
)
from tests.support.random_models import ARCHITECTURES, write_random_model


class FakeTransferBackend(FakeBackend):
    """Assigns new ids to appended KV cells, so duplicate transfers count against `n_ctx`."""

    num_received = 0
    is_closed = False

    def close(self):
        self.is_closed = True

    def export_cells(self, seq_id, start, end):
        assert start < end <= len(self.sequences[seq_id])
        return start, [token for _, token in self.sequences[seq_id][start:end]]

    def append_cells(self, seq_id, cells):
        start, tokens = cells
        assert start == len(self.sequences[seq_id])
        self.sequences[seq_id] += [(next(self._cell_ids), token) for token in tokens]
        self.num_received += len(tokens)
        assert self.num_used_cells <= self.n_ctx


class FakeContextFactory:
    def __init__(self, has_memory=lambda: True):
        self.opened = []
        self._has_memory = has_memory

    def __call__(self, size):
        assert all(context.is_closed for context in self.opened)
        if not self._has_memory():
            return None
        self.opened.append(FakeTransferBackend(n_ctx=size, n_batch=128))
        return self.opened[-1]


def build_non_flash_backend():
    main_context, non_flash = FakeTransferBackend(n_ctx=8192, n_batch=128), FakeContextFactory()
    return (
        MultiContextBackend(main_context, [NonFlashAttentionPolicy(non_flash)]),
        main_context,
        non_flash.opened,
    )


def generate_prompt(length, seed=0):
    return random.Random(seed).choices(range(1, 128), k=length)


def test_multi_context_preallocated_context_serves_first_long_decode():
    backend, _, non_flash_contexts = build_non_flash_backend()
    backend.create_auxiliary_contexts()
    core = build_core(backend, 1)
    core.scheduler.add_request(build_request(0, generate_prompt(MIN_CONTEXT_LENGTH + 1), 3))
    run_until_idle(core)
    [non_flash] = non_flash_contexts
    assert non_flash.batches


@pytest.mark.parametrize("seed", range(12))
def test_multi_context_random_requests_match_reference_text(seed, monkeypatch):
    monkeypatch.setattr(context_policies, "MIN_CONTEXT_LENGTH", 30)
    monkeypatch.setattr(multi_context, "_CELLS_PER_TRANSFER", 24)
    rng = random.Random(seed)
    main_context = FakeTransferBackend(n_ctx=400, n_batch=128)
    non_flash, mapped = (
        FakeContextFactory(has_memory=lambda: rng.random() < 0.8) for _ in range(2)
    )
    backend = MultiContextBackend(
        main_context,
        [NonFlashAttentionPolicy(non_flash), MmapWeightsPolicy(mapped, min_batch_tokens=8)],
    )
    core = build_core(backend, 6, "cpu", host_tier_bytes=1000)
    histories = [generate_prompt(200, seed) for seed in range(3)]
    for _ in range(15):
        expected = {}
        for number in range(rng.choice([1, 1, 4, 8])):
            prompt = rng.choice(histories[-3:])[: rng.choice([20, 60, 150, 250])]
            prompt += rng.choices(range(1, 128), k=rng.choice([0, 5, 70]))
            length = rng.choice([1, 8, 40])
            expected[number] = generate_reference_text(prompt, length)
            request = build_request(number, prompt, length)
            core.scheduler.add_request(request)
        assert {n: join_texts(outputs) for n, outputs in run_until_idle(core).items()} == expected
        histories.append(list(request.token_ids))
    assert main_context.num_received
    assert all(any(context.batches for context in policy.opened) for policy in (non_flash, mapped))


def test_multi_context_shared_prefix_is_transferred_once():
    backend, main_context, non_flash_contexts = build_non_flash_backend()
    core, tools = build_core(backend, 8), generate_prompt(2 * MIN_CONTEXT_LENGTH)
    for wave in range(3):
        for number in range(4):
            core.scheduler.add_request(build_request(number, [*tools, 1 + wave, 1 + number], 20))
        run_until_idle(core)
    [non_flash] = non_flash_contexts
    assert non_flash.num_received < len(tools) + 10
    assert len(non_flash.batches) > len(main_context.batches)
    assert non_flash.num_used_cells < len(tools) + 4 * 25


def test_multi_context_short_or_unrelated_sequences_stay_in_main_context():
    backend, _, non_flash_contexts = build_non_flash_backend()
    for seq_id, length in enumerate([MIN_CONTEXT_LENGTH] * 3 + [128]):
        for start in range(0, length, 128):
            backend.decode_batch([BatchEntry(seq_id, start, generate_prompt(128, seq_id), 0)])
    backend.decode_batch([BatchEntry(seq_id, MIN_CONTEXT_LENGTH, [1], 1) for seq_id in range(3)])
    backend.decode_batch([BatchEntry(3, 128, [1], 1)])
    assert not non_flash_contexts


def test_mmap_policy_large_batch_is_selected_unless_transfer_is_large():
    main_context, mapped = FakeTransferBackend(n_ctx=8192, n_batch=128), FakeContextFactory()
    backend = MultiContextBackend(main_context, [MmapWeightsPolicy(mapped, min_batch_tokens=128)])
    backend.decode_batch([BatchEntry(0, 0, generate_prompt(64), 0)])
    for start in range(64, 2624, 128):
        backend.decode_batch([BatchEntry(0, start, generate_prompt(128), 0)])
    assert len(main_context.batches) == 1
    backend.decode_batch([BatchEntry(1, 0, generate_prompt(128), 0)])
    backend.decode_batch([BatchEntry(0, 2624, generate_prompt(128), 0)])
    assert [entries[0].position for entries in main_context.batches] == [0, 2624]


@pytest.mark.parametrize(
    ("mapped", "n_batch", "expected"),
    [
        ({16: 330, 64: 690}, 512, 64),
        ({16: 400, 64: 800}, 512, 128),
        ({16: 400, 64: 800}, 64, None),
        ({16: 275, 64: 820}, 512, None),
        ({16: 100, 64: 700}, 512, None),
    ],
)
def test_find_min_mmap_batch_size_without_sufficient_speedup_returns_none(
    mapped, n_batch, expected
):
    assert find_min_mmap_batch_size({16: 275, 64: 830}, mapped, n_batch) == expected


@pytest.fixture
def prefer_mmap_weights(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "ferrule.server.engine.profiling.profile_cache.user_cache_path", lambda _: tmp_path
    )
    monkeypatch.setattr(auxiliary_contexts, "_has_tiled_kernel", lambda _: True)
    monkeypatch.setattr(context_policies, "find_min_mmap_batch_size", lambda *_: 64)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return {
        name: str(write_random_model(tmp_path_factory.mktemp("random") / "model.gguf", name))
        for name in ARCHITECTURES
    }


@pytest.mark.usefixtures("prefer_mmap_weights")
def test_multi_context_on_llama_cpp_matches_single_context(paths, monkeypatch):
    monkeypatch.setattr(context_policies, "MIN_CONTEXT_LENGTH", 30)
    tokens = generate_prompt(400)

    def run_batches(backend):
        def decode_entries(*parts):
            entries = [
                BatchEntry(seq_id, position, tokens[position + seq_id :][:count], count)
                for seq_id, position, count in parts
            ]
            return backend.decode_batch(entries).copy()

        yield decode_entries((0, 0, 100))
        yield decode_entries((0, 100, 5))
        backend.copy_sequence(0, 1, 103)
        yield decode_entries((0, 105, 3), (1, 103, 1))
        backend.truncate_sequence(0, 106)
        yield decode_entries((0, 106, 70), (1, 104, 2))
        yield decode_entries((1, 106, 4))
        assert backend.restore_sequence(2, backend.save_sequence(1, 2**30), 110)
        yield decode_entries((2, 110, 1))
        yield decode_entries((0, 176, 2))
        yield decode_entries((2, 111, 64))

    config = EngineConfig(paths["llama"], n_ctx=512, n_threads=1)
    fixed = replace(config, flash_attention=True, repack_weights=True)
    with load_generation_model(config) as multi, load_generation_model(fixed) as single:
        for actual, expected in zip(
            run_batches(multi.backend), run_batches(single.backend), strict=True
        ):
            np.testing.assert_allclose(actual, expected, atol=0.03)
        seq_ids = {
            type(policy): state.list_seq_ids() for policy, state in multi.backend._auxiliary.items()
        }
        assert seq_ids == {NonFlashAttentionPolicy: [0], MmapWeightsPolicy: [2]}
        assert not isinstance(single.backend, MultiContextBackend)


@pytest.mark.usefixtures("prefer_mmap_weights")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_loader_for_each_architecture_adds_auxiliary_contexts_only_to_full_attention(paths, name):
    with load_generation_model(EngineConfig(paths[name], n_ctx=1024, n_threads=1)) as model:
        assert isinstance(model.backend, MultiContextBackend) == (name in ("llama", "qwen3moe"))


@pytest.mark.usefixtures("prefer_mmap_weights")
@pytest.mark.parametrize(
    ("change", "policy_types"),
    [
        ({}, [NonFlashAttentionPolicy, MmapWeightsPolicy]),
        ({"flash_attention": True}, [MmapWeightsPolicy]),
        ({"repack_weights": True}, [NonFlashAttentionPolicy]),
        ({"repack_weights": False}, [NonFlashAttentionPolicy]),
        ({"use_mmap": False}, [NonFlashAttentionPolicy]),
        ({"flash_attention": False}, []),
        ({"kv_type": "q8_0"}, []),
        ({"n_ctx": 32}, []),
        ({"ram_headroom_bytes": 0}, []),
    ],
)
def test_loader_explicit_setting_disables_its_auxiliary_context(paths, change, policy_types):
    with load_generation_model(
        replace(EngineConfig(paths["llama"], n_ctx=1024, n_threads=1), **change)
    ) as model:
        assert list(map(type, getattr(model.backend, "_auxiliary", []))) == policy_types


@pytest.mark.usefixtures("prefer_mmap_weights")
def test_loader_failed_second_mmap_omits_mmap_context(paths, monkeypatch):
    def raise_load_error(*_, **__):
        raise SetupError("mmap failed")

    monkeypatch.setattr(auxiliary_contexts, "LlamaModel", raise_load_error)
    with load_generation_model(EngineConfig(paths["llama"], n_ctx=1024, n_threads=1)) as model:
        assert (
            model.startup_log_lines[-1] == "auxiliary contexts: non-flash attention below 64 tokens"
        )


@pytest.mark.usefixtures("prefer_mmap_weights")
def test_loader_low_memory_creates_no_auxiliary_context(paths, monkeypatch):
    monkeypatch.setattr(host_resources, "get_available_memory", lambda: 2**30)
    with load_generation_model(
        EngineConfig(paths["llama"], n_ctx=1024, n_batch=1024, n_threads=1)
    ) as model:
        model.backend.decode_batch([BatchEntry(0, 0, generate_prompt(MIN_CONTEXT_LENGTH), 0)])
        assert len(model.backend.decode_batch([BatchEntry(0, MIN_CONTEXT_LENGTH, [5], 1)])) == 1
        assert not model.backend._auxiliary


def test_transpose_values_other_state_layout_raises(paths):
    with load_generation_model(EngineConfig(paths["llama"], n_ctx=256, n_threads=1)) as model:
        model.backend.decode_batch([BatchEntry(0, 0, generate_prompt(9), 0)])
        state = model.backend.save_sequence(0, 2**30)
    transposed = bytearray(state)
    transpose_values(transposed)
    assert transposed != state
    transpose_values(transposed)
    assert transposed == state
    for other in (state + state[8:], state[:-2], state[:20]):
        with pytest.raises(ValueError, match="single f16 KV cache"):
            transpose_values(other)


def test_transpose_values_layer_without_attention_round_trips():
    empty = struct.pack("=iQ", 1, 0)
    state = bytearray(struct.pack("=8xII24xII8x", 1, 2, 0, 1) + empty * 2)
    transposed = bytearray(state)
    transpose_values(transposed)
    transpose_values(transposed)
    assert transposed == state
