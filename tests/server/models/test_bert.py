"""Converted BERT models produce the token ids and vectors of their source checkpoints."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from tokenizers import Tokenizer

from ferrule.server.engine.backend.embedding_context import load_embedding_model
from ferrule.server.engine.params import EngineConfig
from ferrule.server.errors import SetupError
from ferrule.server.models import SHORT_NAMES, read_model_type, resolve_model
from ferrule.server.models.conversion_cache import validate_conversion
from ferrule.server.models.converter.convert import convert_checkpoint
from tests.support.checkpoints import download_checkpoint, edit_json, write_json
from tests.support.model_runtime import load_vocabulary
from tests.support.reference_models import compute_reference_embedding
from tests.support.sample_texts import SAMPLES, generate_mixed_texts

[REPO] = SHORT_NAMES["all-minilm"]
# The path of a Python interpreter that has sentence-transformers installed.
REFERENCE_PYTHON = os.environ.get("REFERENCE_PYTHON")
EDGE_CASE_TEXTS = [
    "nul\x00 bell\x07 tab\tvertical\x0btab form\x0cfeed next\x85line",
    "soft\xadhyphen zero\u200bwidth",
    "İSTANBUL ΟΔΥΣΣΕΥΣ Straße ǅ ﬁne Ａｂｃ \ufffd \ue000 \U0010ffff",
    "pneumono" * 13,
    " ",
]


@pytest.fixture(scope="module")
def checkpoint():
    return download_checkpoint(REPO, weights=True)


@pytest.fixture(scope="module")
def converted_path(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("bert") / "model.gguf"
    convert_checkpoint(checkpoint, path, "minilm", "F16")
    return path


@pytest.fixture(scope="module")
def embedding_context(converted_path):
    return load_context(converted_path)


@pytest.fixture
def directory(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "copy")


def load_context(path):
    return load_embedding_model(EngineConfig(str(path), n_threads=1, n_ctx=4096))


def tokenize_with_special_tokens(embedding_context, text):
    tokenizer = embedding_context.tokenizer
    return (
        tokenizer.prefix_token_ids
        + tokenizer.tokenize_text(text.encode())
        + tokenizer.suffix_token_ids
    )


def test_bert_tokenizer_with_mixed_texts_matches_original_token_ids(embedding_context, checkpoint):
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json")).compile()
    for text in generate_mixed_texts() + EDGE_CASE_TEXTS:
        expected = tokenizer.encode(text, padding=None, truncation=None).ids
        assert tokenize_with_special_tokens(embedding_context, text) == list(expected), text


def test_bert_special_token_text_is_escaped(embedding_context):
    assert tokenize_with_special_tokens(
        embedding_context, "a [SEP] b [CLS]"
    ) == tokenize_with_special_tokens(embedding_context, "a [ sep ] b [ cls ]")


def test_bert_gguf_loaded_by_llama_cpp_returns_same_token_ids(embedding_context, converted_path):
    text = SAMPLES[0] + SAMPLES[3]
    assert load_vocabulary(converted_path).tokenize(text.encode()) == tokenize_with_special_tokens(
        embedding_context, text
    )


def test_bert_batched_vectors_match_reference(embedding_context, checkpoint):
    texts = [tokenize_with_special_tokens(embedding_context, text) for text in SAMPLES[:5]]
    for tokens, vector in zip(texts, embedding_context.embed_texts(texts), strict=True):
        assert vector @ compute_reference_embedding(checkpoint, tokens) > 0.9999
    assert embedding_context.n_ctx == 256


def test_bert_conversion_with_edited_config_applies_pooling_length_and_case(directory, tmp_path):
    write_json(directory / "1_Pooling/config.json", {"pooling_mode": "cls"})
    write_json(directory / "modules.json", json.loads((directory / "modules.json").read_text())[:2])
    write_json(directory / "sentence_bert_config.json", {})
    edit_json(directory / "tokenizer_config.json", model_max_length=300, do_lower_case=False)
    convert_checkpoint(directory, tmp_path / "out", "changed", "F32")
    embedding_context = load_context(tmp_path / "out")
    assert embedding_context.n_ctx == 300
    assert tokenize_with_special_tokens(embedding_context, "Fox") != tokenize_with_special_tokens(
        embedding_context, "fox"
    )
    tokens = tokenize_with_special_tokens(embedding_context, SAMPLES[0])
    [vector] = embedding_context.embed_texts([tokens])
    np.testing.assert_allclose(vector, compute_reference_embedding(directory, tokens), atol=0.01)


def test_bert_default_quant_is_unquantized_and_cached(directory):
    other = resolve_model(f"{directory}:Q4_K_M").path
    model = resolve_model(str(directory))
    assert (model.path.name, read_model_type(model.path)) == ("copy-F16.gguf", "embedding")
    other.touch()
    (directory / "model.safetensors").unlink()
    assert resolve_model(str(directory)) == model


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"hidden_act": "relu"}, "activation"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "mean_tokens and.*max_tokens"),
        ("tokenizer.json", {"normalizer": None}, "not BERT's WordPiece"),
        (
            "config_sentence_transformers.json",
            {"prompts": {"query": "query: "}, "default_prompt_name": "query"},
            "default prompt",
        ),
    ],
)
def test_bert_unsupported_config_is_rejected(file, change, message, directory):
    edit_json(directory / file, **change)
    with pytest.raises(SetupError, match=message):
        validate_conversion(directory, None)


def test_bert_additional_module_is_rejected(directory):
    modules = json.loads((directory / "modules.json").read_text())
    modules.insert(2, {"type": "sentence_transformers.models.Dense", "path": "2_Dense"})
    write_json(directory / "modules.json", modules)
    with pytest.raises(SetupError, match="Pooling, Dense, Normalize"):
        validate_conversion(directory, None)


@pytest.mark.slow
@pytest.mark.skipif(not REFERENCE_PYTHON, reason="REFERENCE_PYTHON is not set")
def test_bert_vectors_for_mixed_texts_match_sentence_transformers(embedding_context, checkpoint):
    script = (
        "import json, sys; from sentence_transformers import SentenceTransformer as Model;"
        "print(json.dumps(Model(sys.argv[1]).encode(json.load(sys.stdin)).tolist()))"
    )
    texts = generate_mixed_texts() + EDGE_CASE_TEXTS
    command = [REFERENCE_PYTHON, "-I", "-c", script, checkpoint]
    expected = json.loads(subprocess.check_output(command, input=json.dumps(texts), text=True))
    for text, reference in zip(texts, expected, strict=True):
        assert (
            embedding_context.embed_texts([tokenize_with_special_tokens(embedding_context, text)])[
                0
            ]
            @ reference
            > 0.999
        ), text
