"""Read how sentence-transformers turns a model's token states into one vector."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from gguf import PoolingType

from ferrule.server.models.checkpoint import POOLING_FILE, build_unsupported_error, read_json
from ferrule.server.models.converter.transformer_config import Count

# Older releases write a flag for each mode, and newer ones write the mode's name.
_POOLINGS = {
    **dict.fromkeys(["mean", "pooling_mode_mean_tokens"], PoolingType.MEAN),
    **dict.fromkeys(["cls", "pooling_mode_cls_token"], PoolingType.CLS),
    **dict.fromkeys(["lasttoken", "pooling_mode_lasttoken"], PoolingType.LAST),
}


class _ModuleConfig(msgspec.Struct):
    type: str
    path: str


class _EncoderConfig(msgspec.Struct):
    max_seq_length: Count | None = None
    do_lower_case: bool = False


class _PromptConfig(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


@dataclass(frozen=True)
class SentenceTransformersConfig:
    pooling: PoolingType
    normalize: bool
    max_length: int | None
    lowercase: bool


def read_sentence_transformers_config(directory: Path) -> SentenceTransformersConfig:
    if not (directory / "modules.json").exists():
        raise build_unsupported_error(
            "it has no modules.json, so it is not a sentence-transformers model"
        )
    modules = read_json(directory / "modules.json", list[_ModuleConfig])
    names = [module.type.rpartition(".")[2] for module in modules]
    if names[:2] != ["Transformer", "Pooling"] or names[2:] not in ([], ["Normalize"]):
        raise build_unsupported_error(f"its modules are {', '.join(names)}")
    if modules[0].path or f"{modules[1].path}/config.json" != POOLING_FILE:
        raise build_unsupported_error("its modules are not in their default directories")

    if (path := directory / "config_sentence_transformers.json").exists():
        prompts = read_json(path, _PromptConfig)
        if prompts.prompts.get(prompts.default_prompt_name or ""):
            raise build_unsupported_error("it puts a default prompt before every text")

    options = read_json(directory / POOLING_FILE, dict[str, Any])
    flags = [name for name, on in options.items() if name.startswith("pooling_mode_") and on]
    mode = str(options.get("pooling_mode") or " and ".join(flags))
    if mode not in _POOLINGS:
        raise build_unsupported_error(f"its pooling is {mode!r}")
    encoder = read_json(directory / "sentence_bert_config.json", _EncoderConfig)
    return SentenceTransformersConfig(
        _POOLINGS[mode], "Normalize" in names, encoder.max_seq_length, encoder.do_lower_case
    )
