import pytest

from benchmarks import bfcl
from benchmarks.accuracy import ResultStore, format_regressions, format_score_table
from benchmarks.bfcl import BfclCase
from benchmarks.client import ChatResponse
from benchmarks.speed import BenchmarkRun, WorkloadTiming, format_seconds_table
from benchmarks.workloads import WORKLOAD_NAMES, build_workloads
from tests.support.benchmark_reports import parse_table_rows


def index_rows(markdown):
    return {label: cells for label, *cells in parse_table_rows(markdown)}


def build_run(**seconds):
    return BenchmarkRun(
        0, 0, {name: WorkloadTiming(value, 1, [ChatResponse()]) for name, value in seconds.items()}
    )


def test_speed_report_with_repeats_uses_medians_and_best_baseline():
    runs = {
        "ferrule": [
            build_run(warm=1, chat=1),
            build_run(warm=2, chat=1),
            build_run(warm=60, chat=1),
        ],
        "defaults": [build_run(warm=16, chat=2)],
        "one-slot": [build_run(warm=4, chat=3)],
    }
    table = index_rows(format_seconds_table(runs))
    assert table["warm"] == ["2.00", "16.00", "4.00", "8.00x", "2.00x"]
    assert table["geometric mean"][-2:] == ["4.00x", "2.00x"]


@pytest.mark.parametrize("names", [WORKLOAD_NAMES, ["warm", "steady"], ["chat", "restart"]])
def test_build_workloads_for_any_selection_repeats_no_case_and_adds_warmup(names):
    toolsets = bfcl.group_cases_by_toolset()
    workloads = build_workloads(names, toolsets[0], toolsets[3])
    case_ids = [
        case.id for workload in workloads for case in (*workload.warmup_cases, *workload.cases)
    ]
    assert len(case_ids) == len(set(case_ids))
    first = next(workload for workload in workloads if workload.cases[0] in toolsets[0])
    assert bool(first.warmup_cases) == (first.name != "fanout")


def test_accuracy_report_after_resume_uses_saved_results(tmp_path):
    cases = [BfclCase(f"irrelevance_{number}", [{"content": "Hi"}], [], []) for number in range(3)]
    for name, failures in {"a": [True, False, False], "b": [False, True, True]}.items():
        results = ResultStore(tmp_path / name, {"model": "m"})
        for case, failed in zip(cases, failures, strict=True):
            results.add_response(case, ChatResponse(error={"message": "no"} if failed else None))

    resumed = {name: ResultStore(tmp_path / name, {"model": "m"}) for name in "ab"}
    assert index_rows(format_score_table(resumed, cases))["all"] == ["2/3", "1/3", "-1 +2"]
    assert "Incorrect in a, correct in b: irrelevance_0\n" in format_regressions(resumed, cases)
    with pytest.raises(SystemExit, match="was measured with"):
        ResultStore(tmp_path / "a", {"model": "another"})
