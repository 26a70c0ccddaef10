"""Queries llama.cpp for this machine's devices and for model metadata, without loading weights.

The query runs in a child process, because a GPU driver retains memory until its process exits, and
because llama.cpp may abort.
"""

import asyncio
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from ferrule.server.errors import SetupError
from ferrule.server.hardware.host_resources import build_engine_environment
from ferrule.server.hardware.memory_estimator import Gpu, MemoryFootprint, ModelSize
from ferrule.server.hardware.offload_planner import OffloadOptions, OffloadPlan, OffloadPlanner

_PROBE_MODULE = "ferrule.server.engine.backend.probe_main"
_TIMEOUT_SECONDS = 120


class HardwareInfo(msgspec.Struct, frozen=True):
    backends: list[str]
    cpu_features: list[str]
    gpus: list[Gpu]
    free_ram: int

    @property
    def available_memory(self) -> MemoryFootprint:
        return MemoryFootprint(self.free_ram, sum(gpu.free_bytes for gpu in self.gpus))

    def plan_offload(self, size: ModelSize, options: OffloadOptions) -> OffloadPlan:
        """Return the offload plan for a model of `size`, assuming that no other model is loaded."""
        gpus = options.select_gpus(self.gpus)
        return OffloadPlanner(size, gpus, self.free_ram, options).plan_offload()


class ModelMetadata(msgspec.Struct, frozen=True):
    size: ModelSize
    num_parameters: int


async def probe_hardware(paths: Sequence[Path]) -> tuple[HardwareInfo, list[ModelMetadata | None]]:
    """Return the hardware, and the metadata for each of `paths` (None for an unreadable file)."""
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", _PROBE_MODULE, *map(str, paths)),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        env=build_engine_environment(),
    )
    try:
        stdout, stderr = await asyncio.wait_for(child.communicate(), _TIMEOUT_SECONDS)
    except TimeoutError:
        raise SetupError(f"llama.cpp did not start in {_TIMEOUT_SECONDS} s") from None
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()
    if not stdout:
        reason = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise SetupError(f"llama.cpp cannot start (status {child.returncode}). {reason}")
    hardware_line, *model_lines = stdout.splitlines()
    hardware = msgspec.json.decode(hardware_line, type=HardwareInfo)
    models = [msgspec.json.decode(line, type=ModelMetadata | None) for line in model_lines]
    if len(models) < len(paths):
        models.append(None)
    # If a model aborted the child, a new child probes the remaining paths.
    if remaining_paths := paths[len(models) :]:
        models += (await probe_hardware(remaining_paths))[1]
    return hardware, models
