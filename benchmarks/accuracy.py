"""Score tool calls on BFCL cases, at temperature 0 with thinking off.

Each variant's results are appended to its own JSONL file in the output directory, and a later run
sends only the missing cases. Delete a file to measure that variant again.
"""

import json
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from itertools import combinations
from pathlib import Path

from benchmarks import bfcl
from benchmarks.bfcl import BfclCase, Json
from benchmarks.client import ChatResponse, build_case_request, send_chat_request
from benchmarks.harness import (
    BenchmarkHarness,
    add_case_arguments,
    create_harness_parser,
    parse_positive_int,
)
from benchmarks.report import format_environment, format_table, log_progress
from benchmarks.servers import RunningServer
from benchmarks.workloads import add_system_prompt

# The extra request fields of each server variant.
VARIANT_FIELDS: dict[str, Json] = {
    "ferrule": {},
    "ferrule-no-grammar": {"grammar": False},
    "llama-server": {},
}


class ResultStore:
    """The records of one variant's completed cases, stored in a JSONL file."""

    def __init__(self, path: Path, settings: Json) -> None:
        self._path = path
        self._settings = settings
        self._lock = threading.Lock()
        records = map(json.loads, path.read_text().splitlines() if path.exists() else [])
        self.by_id: dict[str, Json] = {record["id"]: record for record in records}
        for record in self.by_id.values():
            if record["settings"] != settings:
                sys.exit(
                    f"{path} was measured with {record['settings']}, not {settings}. "
                    "Delete it or choose another --output."
                )

    def add_response(self, case: BfclCase, response: ChatResponse) -> None:
        record = {
            "id": case.id,
            "right": response.is_correct(case),
            "question": case.messages[-1]["content"],
            "expected": [asdict(expected) for expected in case.expected_calls],
            **asdict(response),
        }
        self.append_record(record)

    def append_record(self, record: Json) -> None:
        with self._lock, self._path.open("a") as file:
            file.write(json.dumps(record | {"settings": self._settings}) + "\n")
            self.by_id[record["id"]] = record

    def get_correct_ids(self, cases: Sequence[BfclCase]) -> set[str]:
        return {case.id for case in cases if self.by_id[case.id]["right"]}


def prefill_prompt(server: RunningServer, case: BfclCase) -> None:
    """Cache the prompt of `case`, so that all requests for it start from the same KV state.

    Otherwise only the first request prefills the prompt, and its logits differ by rounding.
    """
    send_chat_request(server.http, build_case_request(case, max_tokens=1))


def run_missing_cases(
    server: RunningServer,
    results: Mapping[str, ResultStore],
    cases: Sequence[BfclCase],
    *,
    max_tokens: int,
    concurrency: int,
) -> None:
    """Run each of `cases` for every variant in `results` that has no record of it.

    The variants of one case run consecutively, so its prompt is prefilled once.
    """
    stop_event = threading.Event()

    def run_case(case: BfclCase) -> None:
        if sum(case.id not in store.by_id for store in results.values()) > 1:
            prefill_prompt(server, case)
        for name, store in results.items():
            if case.id not in store.by_id:
                response = send_chat_request(
                    server.http, build_case_request(case, max_tokens) | VARIANT_FIELDS.get(name, {})
                )
                # SIGINT also stops the server; do not record the response that it aborts.
                if stop_event.is_set():
                    return
                store.add_response(case, response)
                score = "correct" if response.is_correct(case) else "incorrect"
                outcome = "error" if response.error else score
                log_progress(f"{name} {case.id}: {outcome}, {response.seconds:.1f} s")

    with ThreadPoolExecutor(concurrency) as pool:
        try:
            list(pool.map(run_case, cases))
        finally:
            stop_event.set()


def format_score_table(results: Mapping[str, ResultStore], cases: Sequence[BfclCase]) -> str:
    """Tabulate correct responses by category, and the differences between each variant pair."""
    groups = {name: [case for case in cases if case.category == name] for name in bfcl.CATEGORIES}
    pairs = list(combinations(results, 2))
    rows = []
    for category, group in {**groups, "all": cases}.items():
        if not group:
            continue
        correct_ids = {name: results[name].get_correct_ids(group) for name in results}
        scores = [f"{len(ids)}/{len(group)}" for ids in correct_ids.values()]
        differences = [
            f"-{len(correct_ids[b] - correct_ids[a])} +{len(correct_ids[a] - correct_ids[b])}"
            for a, b in pairs
        ]
        rows.append([category, *scores, *differences])
    errors = [sum(bool(r.by_id[case.id]["error"]) for case in cases) for r in results.values()]
    rows.append(["error responses", *map(str, errors), *[""] * len(pairs)])
    return format_table(["category", *results, *(f"{a} vs {b}" for a, b in pairs)], rows)


def format_regressions(results: Mapping[str, ResultStore], cases: Sequence[BfclCase]) -> str:
    return "\n".join(
        f"- Incorrect in {a}, correct in {b}: {', '.join(sorted(regressed_ids))}"
        for pair in combinations(results, 2)
        for a, b in (pair, pair[::-1])
        if (regressed_ids := results[b].get_correct_ids(cases) - results[a].get_correct_ids(cases))
    )


def format_accuracy_report(
    environment: str, results: Mapping[str, ResultStore], cases: Sequence[BfclCase]
) -> str:
    sections = environment, format_score_table(results, cases), format_regressions(results, cases)
    return "\n\n".join(sections)


def main() -> None:
    parser = create_harness_parser(__doc__, n_ctx=8192)
    add = parser.add_argument
    add_case_arguments(parser, case_count=90, seed=0, max_tokens=512)
    add(
        "--contenders",
        dest="variants",
        nargs="+",
        choices=VARIANT_FIELDS,
        default=[*VARIANT_FIELDS],
        help="server variants to score",
    )
    add("--concurrency", type=parse_positive_int, default=1, help="number of concurrent cases")
    add("--system", metavar="TEXT", help="a system prompt for the cases that have none")
    options = parser.parse_args()
    harness = BenchmarkHarness(options)
    cases = bfcl.sample_cases(options.cases, options.seed)
    if options.system:
        cases = [add_system_prompt(case, options.system) for case in cases]

    request_settings = {
        "model": harness.model.name,
        "max_tokens": options.max_tokens,
        "system": options.system,
    }
    results = {}
    for name in options.variants:
        server_flags = options.llama_flags if name == "llama-server" else options.ferrule_flags
        results[name] = ResultStore(
            harness.output / f"accuracy-{name}.jsonl", request_settings | {"flags": server_flags}
        )
    incomplete_variants = [
        name for name in results if any(c.id not in results[name].by_id for c in cases)
    ]
    ferrule_results = {
        name: results[name] for name in incomplete_variants if name != "llama-server"
    }
    llama_results = {name: results[name] for name in incomplete_variants if name == "llama-server"}
    limits = {"max_tokens": options.max_tokens, "concurrency": options.concurrency}
    if ferrule_results:
        with harness.start_ferrule() as server:
            run_missing_cases(server, ferrule_results, cases, **limits)
    if llama_results:
        with harness.start_llama_server(["-np", str(options.concurrency), "-kvu"]) as server:
            run_missing_cases(server, llama_results, cases, **limits)
    environment = format_environment(
        harness.settings | request_settings | {"seed": options.seed, "BFCL": bfcl.RELEASE}
    )
    print(format_accuracy_report(environment, results, cases))


if __name__ == "__main__":
    main()
