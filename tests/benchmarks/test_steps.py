from tests.support.benchmark_reports import run_benchmark


def test_step_benchmark_with_other_attention_kernels_has_low_divergence(small_model):
    rows = run_benchmark("steps", "--model", small_model, "--depths", 700)
    assert [row[:3] for row in rows] == [["700", "0", "true"], ["700", "0", "auto"]]
    assert float(rows[0][-1]) == 0
    assert float(rows[1][-1]) < 0.01
