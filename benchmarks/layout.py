"""Compare BFCL accuracy between the `tools_first` and `native` prompt layouts, case by case.

Every case has a system prompt. A third expect no call, since that category is the most sensitive to
the layout. Results are stored and resumed as in `benchmarks.accuracy`.
"""

from collections.abc import Sequence
from itertools import cycle

from benchmarks import bfcl
from benchmarks.accuracy import (
    ResultStore,
    format_accuracy_report,
    run_missing_cases,
)
from benchmarks.bfcl import BfclCase
from benchmarks.harness import (
    BenchmarkHarness,
    add_case_arguments,
    create_harness_parser,
    parse_positive_int,
)
from benchmarks.report import format_environment
from benchmarks.workloads import add_system_prompt

LAYOUTS = ("tools_first", "native")
SYSTEM_PROMPTS = (
    "You are Nova, a personal assistant. The time is 14:20.",
    "You are the assistant of an engineering team. Keep your answers short.",
    "Today is Monday, 4 March. The user's name is Priya. Be friendly and precise.",
    "You are an agent that completes tasks for the user.\n\nRules:\n- Do not make up facts.\n"
    "- Ask if something is missing.",
    "You answer customers' questions for an online service. Stay polite, and never share "
    "internal notes.",
    "You are a capable assistant with access to tools. Use them when they help.",
    "Session 7f3a. Locale: en-GB. Reply in plain text, without Markdown.",
)


def sample_layout_cases(count: int, seed: int, categories: Sequence[str]) -> list[BfclCase]:
    irrelevance_cases = iter(bfcl.sample_cases(count, seed, ["irrelevance"]))
    call_cases = iter(bfcl.sample_cases(count, seed, categories))
    sources = zip(
        range(count), cycle([irrelevance_cases, call_cases, call_cases]), cycle(SYSTEM_PROMPTS)
    )
    return [add_system_prompt(next(source), text) for _, source, text in sources]


def main() -> None:
    parser = create_harness_parser(__doc__, n_ctx=8192)
    add = parser.add_argument
    add_case_arguments(parser, case_count=150, seed=1, max_tokens=200)
    call_categories = [name for name in bfcl.CATEGORIES if name != "irrelevance"]
    add(
        "--categories",
        nargs="+",
        choices=call_categories,
        default=call_categories,
        help="categories of the cases that expect a call",
    )
    add("--concurrency", type=parse_positive_int, default=8, help="number of concurrent cases")
    options = parser.parse_args()
    harness = BenchmarkHarness(options)
    cases = sample_layout_cases(options.cases, options.seed, options.categories)
    selected_options = {key: getattr(options, key) for key in ("max_tokens", "seed", "categories")}
    request_settings = {"model": harness.model.name} | selected_options
    results = {
        name: ResultStore(harness.output / f"layout-{name}.jsonl", request_settings)
        for name in LAYOUTS
    }
    limits = {"max_tokens": options.max_tokens, "concurrency": options.concurrency}
    for name, store in results.items():
        if any(case.id not in store.by_id for case in cases):
            flags = ["--prompt-layout", name]
            with harness.start_ferrule(flags) as server:
                run_missing_cases(server, {name: store}, cases, **limits)
    environment = format_environment(harness.settings | request_settings | {"BFCL": bfcl.RELEASE})
    print(format_accuracy_report(environment, results, cases))


if __name__ == "__main__":
    main()
