"""A draft policy that minimizes changes of the batch shape between steps.

llama.cpp reuses its compute graph, and CUDA replays it, only while the numbers of tokens, logit
rows and sequences are unchanged. On a fast GPU a reshape takes longer than a step, so drafts of
varying length are slower than no drafts.

The policy maintains a width, in tokens per request. The batch is filled with the most probable
draft tokens and then padded. For every other width the policy accumulates the estimated time
saving, and it changes the width once that saving exceeds the cost of the reshapes.
"""

from typing import NamedTuple

from ferrule.server.engine.backend.interface import StepCostModel
from ferrule.server.engine.spec_decode.draft_policy import (
    MAX_DRAFT_TOKENS_PER_STEP,
    BatchSummary,
    DraftPlan,
    DraftPolicy,
    DraftProbabilities,
    RankedDraftTokens,
)

_WIDTHS = (1, 2, 4, 16, 32)
# A change of width is usually reverted later, which is a second reshape.
_RESHAPES_PER_WIDTH_CHANGE = 2
# Scales the expected number of accepted tokens, because selecting the maximum of many estimates is
# biased upward.
_ACCEPTANCE_DISCOUNT = 0.75
# At width 1, drafts are proposed but not verified, for this many requests per step on average.
_UNVERIFIED_PROPOSALS_PER_STEP = 2


class _StepEstimate(NamedTuple):
    seconds: float
    num_output_tokens: float


class StableShapePolicy(DraftPolicy):
    def __init__(self, cost_model: StepCostModel) -> None:
        super().__init__(cost_model)
        self._reshape_seconds = cost_model.reshape_seconds
        self._width = 1
        # The number of requests in the last step if that step used `_width`, and otherwise 0.
        self._num_requests = 0
        self._saved_seconds = dict.fromkeys(_WIDTHS, 0.0)
        self._steps_since_proposal = 0

    def should_propose(self, num_requests: int, batch: BatchSummary) -> bool:
        self._steps_since_proposal += 1
        is_plain_decode = self._width == 1 and batch.num_tokens == num_requests
        interval = num_requests // _UNVERIFIED_PROPOSALS_PER_STEP if is_plain_decode else 1
        return self._steps_since_proposal >= interval

    def plan_drafts(self, probabilities: DraftProbabilities, batch: BatchSummary) -> DraftPlan:
        ranked = RankedDraftTokens(probabilities)
        num_requests = ranked.num_drafts
        num_steps, self._steps_since_proposal = self._steps_since_proposal, 0
        if not batch.has_prefill:
            self._update_width(ranked, batch, num_steps)
        num_free_tokens = self._width * num_requests - batch.num_tokens
        if batch.has_prefill or not 0 <= num_free_tokens <= batch.max_draft_tokens:
            self._num_requests = 0
            return super().plan_drafts(probabilities, batch)
        self._num_requests = num_requests
        return DraftPlan(ranked.count_tokens_by_draft(num_free_tokens), self._width * num_requests)

    def _update_width(self, ranked: RankedDraftTokens, batch: BatchSummary, num_steps: int) -> None:
        """Accumulate each width's time saving over the `num_steps` since the last proposal."""
        estimates = {
            width: self._estimate_step(width * ranked.num_drafts, ranked, batch)
            for width in _WIDTHS
            if (width - 1) * ranked.num_drafts <= MAX_DRAFT_TOKENS_PER_STEP
        }
        if self._width not in estimates:
            self._set_width(max(estimates))
        current = estimates[self._width]
        is_reshaped = ranked.num_drafts != self._num_requests
        width_change_seconds = (_RESHAPES_PER_WIDTH_CHANGE - is_reshaped) * self._reshape_seconds
        profitable_widths = []
        for width, estimate in estimates.items():
            output_ratio = estimate.num_output_tokens / current.num_output_tokens
            # Drafts that the current width does not verify are proposed again in the next step, so
            # the saving is accumulated only for the output tokens of the current width.
            saving = current.seconds - estimate.seconds / output_ratio
            if self._saved_seconds[width] + saving * output_ratio > width_change_seconds:
                profitable_widths.append(width)
            self._saved_seconds[width] = max(self._saved_seconds[width] + num_steps * saving, 0.0)
        if profitable_widths:
            self._set_width(max(profitable_widths, key=self._saved_seconds.__getitem__))

    def _estimate_step(
        self, batch_size: int, ranked: RankedDraftTokens, batch: BatchSummary
    ) -> _StepEstimate:
        seconds = self._predict_seconds(max(batch_size, batch.num_tokens), batch.span)
        num_draft_tokens = batch_size - batch.num_tokens
        if num_draft_tokens < 0:
            # Fast-forward tokens overflow the batch, and the next step restores its shape.
            seconds += _RESHAPES_PER_WIDTH_CHANGE * self._reshape_seconds
        num_accepted = _ACCEPTANCE_DISCOUNT * sum(ranked.probabilities[: max(num_draft_tokens, 0)])
        return _StepEstimate(seconds, ranked.num_drafts + num_accepted)

    def _set_width(self, width: int) -> None:
        self._width = width
        self._saved_seconds = dict.fromkeys(_WIDTHS, 0.0)
