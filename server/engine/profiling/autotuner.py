"""Finds the fastest `RuntimeParams` by timing an agent workload, one parameter at a time."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ferrule.server.engine.backend.interface import Backend, BackendError, BatchEntry, time_decode
from ferrule.server.engine.backend.loader import load_generation_model
from ferrule.server.engine.backend.runtime_params import (
    RuntimeParams,
    build_profile_key,
    get_default_params,
)
from ferrule.server.engine.params import EngineConfig
from ferrule.server.engine.profiling.profile_cache import save_profile
from ferrule.server.errors import SetupError

# The target prefill duration. It determines the prompt length, so that a GPU is saturated too.
_PREFILL_SECONDS = 8
_PROMPT_LENGTHS = (256, 512, 1024, 2048, 4096)
# The number of idle cached prompts, whose KV cells slow down non-flash attention.
_NUM_IDLE_PROMPTS = 3
# One turn prefills a tool result and then decodes a call with draft tokens.
_TOOL_RESULT_TOKENS = 32
_DECODE_BATCH_SIZES = (8, 4, 1, 1, 4, 8, 1, 4, 1, 4)
_TURNS_PER_PROMPT = 8
# A change is accepted only above this speedup, which exceeds timing noise. A `kv_type` change
# lowers precision, so it has a higher threshold.
_MIN_SPEEDUP = 1.05
_MIN_SPEEDUP_FOR_LOWER_PRECISION = 1.2


class TuningTrial(NamedTuple):
    # The parameters that differ from the best previous trial. Empty for the defaults.
    change: dict[str, object]
    # None if the model or device does not support the change.
    seconds: float | None
    best_params: RuntimeParams


def tune_runtime_params(config: EngineConfig) -> Iterator[TuningTrial]:
    """Yield each trial as it ends, then save the best parameters for later loads of the model."""
    best_params = get_default_params()
    prompt_length = _choose_prompt_length(config, best_params)
    best_seconds = _time_workload(config, best_params, prompt_length)
    yield TuningTrial({}, best_seconds, best_params)
    for change in _list_param_changes(best_params, prompt_length):
        candidate = replace(best_params, **change)
        try:
            seconds = _time_workload(config, candidate, prompt_length)
        except (SetupError, BackendError):
            yield TuningTrial(change, None, best_params)
            continue
        min_speedup = _MIN_SPEEDUP_FOR_LOWER_PRECISION if "kv_type" in change else _MIN_SPEEDUP
        if seconds * min_speedup < best_seconds:
            best_params, best_seconds = candidate, seconds
        yield TuningTrial(change, seconds, best_params)
    try:
        save_profile(build_profile_key(config), best_params)
    except OSError as error:
        raise SetupError(f"cannot save the tuned parameters: {error}") from None


def _list_param_changes(defaults: RuntimeParams, prompt_length: int) -> Iterator[dict[str, object]]:
    # Fewer threads are faster on slow cores, or when an operation is too small to divide.
    thread_counts = {defaults.n_threads * quarters // 4 for quarters in (3, 2, 1)} - {0}
    for n_threads in sorted(thread_counts, reverse=True):
        yield {"n_threads": n_threads}
    yield {"repack_weights": True}
    yield {"repack_weights": False}
    yield {"flash_attention": True}
    yield {"flash_attention": False}
    yield {"kv_type": "q8_0"}
    yield {"n_batch": 128}
    if prompt_length > defaults.n_batch:
        yield {"n_batch": 2048}


def _choose_prompt_length(config: EngineConfig, params: RuntimeParams) -> int:
    with load_generation_model(replace(config, n_ctx=_PROMPT_LENGTHS[0]), params) as model:
        max_length = _PREFILL_SECONDS * 64 / _time_batch(model.backend, 0, 64)
    return max((n for n in _PROMPT_LENGTHS if n <= max_length), default=_PROMPT_LENGTHS[0])


def _time_workload(config: EngineConfig, params: RuntimeParams, prompt_length: int) -> float:
    """Return the seconds for one prefill of `prompt_length` and `_TURNS_PER_PROMPT` turns."""
    n_ctx = (prompt_length + 128) * (1 + _NUM_IDLE_PROMPTS)
    with load_generation_model(replace(config, n_ctx=n_ctx), params) as model:
        backend = model.backend
        prefill_seconds = sum(
            _time_batch(backend, start, min(backend.n_batch, prompt_length - start))
            for start in range(0, prompt_length, backend.n_batch)
        )
        state = backend.save_sequence(0, max_bytes=2**63)
        for seq_id in range(1, 1 + _NUM_IDLE_PROMPTS):
            if not (state and backend.restore_sequence(seq_id, state, prompt_length)):
                raise SetupError("llama.cpp could not save and restore this model's KV cache")
        turn_seconds = _time_batch(backend, prompt_length, _TOOL_RESULT_TOKENS)
        position = prompt_length + _TOOL_RESULT_TOKENS
        for size in _DECODE_BATCH_SIZES:
            turn_seconds += _time_batch(backend, position, size, num_logit_rows=size)
            position += size
    return prefill_seconds + _TURNS_PER_PROMPT * turn_seconds


def _time_batch(backend: Backend, position: int, num_tokens: int, num_logit_rows: int = 1) -> float:
    token_ids = [index % 100 for index in range(position, position + num_tokens)]
    return time_decode(backend, [BatchEntry(0, position, token_ids, num_logit_rows)])[0]
