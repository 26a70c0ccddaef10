import numpy as np
import pytest

from ferrule.server.engine.sampling.block_maxima import (
    BlockMaximaReducer,
    compute_block_maxima,
    find_argmax_token,
    find_candidate_tokens,
)


@pytest.mark.parametrize("n_vocab", [7, 1024, 1025, 49_152, 128_256])
@pytest.mark.parametrize("seed", range(5))
def test_block_search_any_vocabulary_size_equals_full_scan(n_vocab, seed):
    logits = np.random.default_rng(seed).normal(size=n_vocab).astype(np.float32)
    # Put the maximum in the last block, which may be partial. An even `seed` makes it a tie, which
    # must resolve to the lower token id.
    logits[-1] = logits.max() + seed % 2
    maxima = compute_block_maxima(logits)
    assert find_argmax_token(logits, maxima) == logits.argmax()
    for min_logit in np.sort(logits)[[-1, -3, 0]]:
        expected = np.flatnonzero(logits >= min_logit)
        assert find_candidate_tokens(logits, maxima, min_logit).tolist() == expected.tolist()


@pytest.mark.parametrize("num_rows", [0, 1, 8, 37])
def test_reducer_any_row_count_equals_scan_of_each_row(num_rows):
    logits = np.random.default_rng(0).normal(size=(num_rows, 5000)).astype(np.float32)
    maxima = BlockMaximaReducer(num_cores=4).reduce_logits(logits, num_requests=32)
    assert maxima.tolist() == [compute_block_maxima(row).tolist() for row in logits]
