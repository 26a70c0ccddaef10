"""The model's raw log probabilities, before bias, penalties, temperature and grammar."""

from collections.abc import Sequence

import numpy as np

from ferrule.server.engine.backend.interface import Logits
from ferrule.server.engine.params import Logprob, TokenLogprobs

# OpenAI's value for a token of negligible probability. JSON cannot represent -inf.
_MIN_LOGPROB = -9999.0


def compute_log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum(dtype=np.float64))
    return shifted


def build_token_logprobs(
    logprobs: Logits, token_id: int, num_top: int, token_bytes: Sequence[bytes]
) -> TokenLogprobs:
    def build_logprob(index: int) -> Logprob:
        return Logprob(token_bytes[index], max(_MIN_LOGPROB, float(logprobs[index])))

    top_ids = np.argpartition(logprobs, -num_top)[-num_top:].tolist() if num_top else []
    top_ids.sort(key=lambda index: (-logprobs[index], index))
    return TokenLogprobs(build_logprob(token_id), list(map(build_logprob, top_ids)))
