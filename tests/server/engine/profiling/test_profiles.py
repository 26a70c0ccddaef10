import pytest

from ferrule.server.engine.backend import loader
from ferrule.server.engine.backend.interface import AttentionSpan
from ferrule.server.engine.backend.loader import load_generation_model
from ferrule.server.engine.backend.runtime_params import (
    RuntimeParams,
    build_profile_key,
    get_default_params,
    resolve_runtime_params,
)
from ferrule.server.engine.params import EngineConfig
from ferrule.server.engine.profiling.autotuner import tune_runtime_params
from ferrule.server.engine.profiling.profile_cache import save_profile


@pytest.fixture
def config(small_model, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "ferrule.server.engine.profiling.profile_cache.user_cache_path", lambda _: tmp_path
    )
    return EngineConfig(str(small_model), n_ctx=256)


def test_resolve_runtime_params_explicit_setting_overrides_tuned_profile(config):
    assert resolve_runtime_params(config) == (get_default_params(), False)
    measured = RuntimeParams(n_threads=1, n_batch=128, flash_attention=False)
    save_profile(build_profile_key(config), measured)
    assert resolve_runtime_params(config) == (measured, True)
    overridden = EngineConfig(config.path, n_threads=3, kv_type="q8_0")
    assert resolve_runtime_params(overridden)[0] == RuntimeParams(
        n_threads=3, n_batch=128, kv_type="q8_0"
    )


@pytest.mark.parametrize("content", [b"", b"\xff{", b'{"n_threads": 0}', b'[{"1": 0.1}]'])
def test_profile_cache_corrupt_file_is_ignored(config, tmp_path, content):
    with load_generation_model(config) as model:
        save_profile(build_profile_key(config), RuntimeParams(n_threads=7))
        save_profile(f"steps of {model.profile_key}", [])
        for path in tmp_path.glob("*/*.json"):
            path.write_bytes(content)
        assert resolve_runtime_params(config) == (get_default_params(), False)
        assert model.build_cost_model()[0].predict_seconds(1, AttentionSpan(0, 0)) > 0


def test_build_cost_model_called_five_times_measures_latencies_three_times(config, monkeypatch):
    timed = []
    curve = dict.fromkeys(loader.MEASURED_BATCH_SIZES, 0.1)
    monkeypatch.setattr(loader, "measure_latencies", lambda backend: timed.append(backend) or curve)
    with load_generation_model(config) as model:
        for _ in range(5):
            model.build_cost_model()
    assert len(timed) == 3


def test_kv_state_fingerprint_with_different_cache_layout_differs(config):
    fingerprints = set()
    for change in ({}, {"kv_type": "q8_0"}, {"flash_attention": False}):
        with load_generation_model(EngineConfig(config.path, n_ctx=256, **change)) as model:
            fingerprints.add(model.kv_state_fingerprint)
    assert len(fingerprints) == 3
    # Disk cache file names derive from the fingerprint, so changing this suffix invalidates
    # existing caches.
    default = " unified, f16, full window, automatic flash attention"
    assert any(fingerprint.endswith(default) for fingerprint in fingerprints)


@pytest.mark.slow
def test_tune_runtime_params_after_trials_saves_fastest_params(config):
    trials = list(tune_runtime_params(config))
    tried = {name for trial in trials if trial.seconds for name in trial.change}
    assert tried >= {"repack_weights", "flash_attention", "n_batch"}
    assert resolve_runtime_params(config) == (trials[-1].best_params, True)
