"""The child process of `hardware.device_probe`. Prints a JSON line for the host and each model."""

import sys
from contextlib import closing
from pathlib import Path

import msgspec

from ferrule.server.engine.backend import devices, runtime
from ferrule.server.engine.backend.loader import measure_generation_model
from ferrule.server.engine.backend.model import LlamaModel
from ferrule.server.engine.backend.runtime_params import get_default_params
from ferrule.server.engine.params import EngineConfig
from ferrule.server.errors import SetupError
from ferrule.server.hardware.device_probe import HardwareInfo, ModelMetadata
from ferrule.server.hardware.host_resources import get_available_memory


def main() -> None:
    backends, cpu_features = runtime.list_backends(), runtime.list_cpu_features()
    gpus = devices.list_gpus()
    _print_json(HardwareInfo(backends, cpu_features, gpus, get_available_memory()))
    for path in sys.argv[1:]:
        try:
            with closing(LlamaModel.load_metadata(Path(path), gpus)) as model:
                size = measure_generation_model(model, EngineConfig(path), get_default_params())
                _print_json(ModelMetadata(size, model.num_parameters))
        except SetupError:
            _print_json(None)


def _print_json(record: HardwareInfo | ModelMetadata | None) -> None:
    print(msgspec.json.encode(record).decode(), flush=True)


if __name__ == "__main__":
    main()
