import json

from tests.support.benchmark_reports import run_benchmark


def test_sessions_benchmark_on_small_model_reuses_only_session_history(small_model, tmp_path):
    options = "--servers ferrule --threads 1 --n-ctx 1024 --repeats 1 --sessions 1 2 --turns 2"
    sizes = "--prefill-words 200 --context-words 100 --turn-words 10 --tokens 4"
    rows = run_benchmark(
        "sessions", "--model", small_model, "--output", tmp_path, *f"{options} {sizes}".split()
    )
    token_counts = {row[0]: [int(cell) for cell in row[3:]] for row in rows}
    assert list(json.loads((tmp_path / "sessions.json").read_text())["runs"]) == list(token_counts)

    prompt_tokens, cached_tokens, generated_tokens = token_counts.pop("prefill")
    assert prompt_tokens - cached_tokens >= 200
    assert generated_tokens == 1
    for session_count in (1, 2):
        prompt_tokens, cached_tokens, generated_tokens = token_counts[f"sessions-{session_count}"]
        assert generated_tokens == session_count * 2 * 4
        # The context is prefilled in the first turn, and is a cache hit in the second.
        assert min(cached_tokens, prompt_tokens - cached_tokens) >= session_count * 100
