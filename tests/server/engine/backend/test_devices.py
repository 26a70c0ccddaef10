"""Layer offload to two simulated GPUs, with llama.cpp's own allocation and graph splitting."""

import numpy as np
import pytest

from ferrule.server.engine.backend.interface import BatchEntry
from ferrule.server.engine.backend.loader import load_generation_model
from ferrule.server.engine.params import EngineConfig
from tests.support.random_models import write_random_model
from tests.support.rpc_devices import run_rpc_devices


@pytest.fixture(scope="module")
def executor(tmp_path_factory):
    with run_rpc_devices(tmp_path_factory.mktemp("rpc"), num_devices=2) as executor:
        yield executor


def compute_logits(path, settings):
    """Return the logits of a fixed batch, and the start-up log line with the offload plan."""
    with load_generation_model(EngineConfig(str(path), n_threads=1, **settings)) as model:
        logits = model.backend.decode_batch([BatchEntry(0, 0, range(3, 60), num_logit_rows=4)])
        return logits.copy(), model.startup_log_lines[0]


@pytest.mark.parametrize(
    ("architecture", "settings", "expected_placement"),
    [
        ("llama", {}, "5 on RPC0 ("),
        ("llama", {"n_gpu_layers": 0}, "5 on CPU ("),
        ("gemma3", {"devices": ["RPC1"], "n_gpu_layers": 2}, "3 on CPU, 2 on RPC1 ("),
        ("lfm2", {"tensor_split": [3, 2]}, "3 on RPC0, 2 on RPC1 ("),
        ("mamba", {"devices": ["RPC1", "RPC0"], "tensor_split": [1, 4]}, "1 on RPC1, 4 on RPC0 ("),
        ("qwen3moe", {"n_cpu_moe": 3}, "5 on RPC0, with the experts of the first 3 in RAM ("),
    ],
)
def test_loader_with_offload_settings_assigns_layers_and_keeps_logits(
    executor, tmp_path, architecture, settings, expected_placement
):
    path = write_random_model(tmp_path / "model.gguf", architecture)
    logits, log_line = executor.submit(compute_logits, path, settings).result()
    assert log_line.startswith(f"layers: {expected_placement}")
    np.testing.assert_allclose(logits, compute_logits(path, {})[0], atol=0.01)
