"""Vocabularies for grammar tests: llama.cpp's real vocabularies, and a byte vocabulary."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.external_data import fetch_llama_cpp_models
from ferrule.server.engine.backend.tokenizer import LlamaTokenizer
from ferrule.server.engine.grammar import GrammarCompiler

REAL_VOCABULARIES = {
    "qwen": "ggml-vocab-qwen35.gguf",
    "llama3": "ggml-vocab-llama-bpe.gguf",
    "llama2": "ggml-vocab-llama-spm.gguf",
    "gemma": "ggml-vocab-gemma-4.gguf",
}

# Sampling favors these bytes; otherwise a random string or number would rarely terminate.
_CLOSING_BYTES = b'",]}'


@dataclass
class GrammarVocabulary:
    token_bytes: list[bytes]
    eog_token_ids: frozenset[int]
    tokenize: Callable[[bytes], list[int]]

    @functools.cached_property
    def compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self.token_bytes, self.eog_token_ids, self.tokenize)

    def decode_tokens(self, tokens) -> str:
        return b"".join(self.token_bytes[token] for token in tokens).decode()

    def accepts_text(self, grammar: str, text: str) -> bool:
        """Return whether `grammar` accepts the tokens of `text` followed by an EOG token."""
        matcher = self.compiler.compile_grammar(grammar)
        return all(
            map(matcher.try_consume_token, [*self.tokenize(text.encode()), min(self.eog_token_ids)])
        )

    def generate_random_text(
        self, grammar: str, rng: random.Random, limit: int = 2000
    ) -> str | None:
        """Return a random text that `grammar` accepts, or None if it exceeds `limit` samples."""
        matcher = self.compiler.compile_grammar(grammar)
        closing_tokens = [self.tokenize(bytes([byte]))[-1] for byte in _CLOSING_BYTES]
        tokens = []
        for _ in range(limit):
            tokens += matcher.consume_forced_tokens()
            mask = matcher.compute_token_mask()
            preferred = [token for token in [*closing_tokens, *self.eog_token_ids] if mask[token]]
            use_preferred = preferred and rng.random() < 0.3
            token = int(rng.choice(preferred if use_preferred else np.flatnonzero(mask)))
            matcher.consume_token(token)
            if token in self.eog_token_ids:
                return self.decode_tokens(tokens)
            tokens.append(token)
        return None


@functools.cache
def load_vocabulary(name: str) -> GrammarVocabulary:
    """Load the vocabulary `name`, a key of `REAL_VOCABULARIES`."""
    vocabulary = LlamaTokenizer.from_file(fetch_llama_cpp_models() / REAL_VOCABULARIES[name])
    return GrammarVocabulary(
        vocabulary.token_bytes, vocabulary.eog_token_ids, vocabulary.tokenize_continuation
    )


@functools.cache
def get_byte_vocabulary() -> GrammarVocabulary:
    """Return a vocabulary of 256 byte tokens and one EOG token, which is fast to load and mask."""
    return GrammarVocabulary(
        [*(bytes([byte]) for byte in range(256)), b"<end>"], frozenset({256}), list
    )
