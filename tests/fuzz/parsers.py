"""Fuzz the parser of every format with atheris.

Arguments are passed to libFuzzer: `python -m tests.fuzz.parsers -max_total_time=600`.

An input is three bytes (format index, option flags, chunk size) and the model's output text. The
parser must not raise, must return the same result for any chunking, and must take linear time when
a substring is repeated. The seed corpus is cases.jsonl and each format's serialized calls.
"""

import json
import multiprocessing
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ferrule.parsers"], exclude=["ferrule.parsers.schema"]):
    from ferrule.parsers import Call, list_formats

from tests.support.parsing import build_tool, count_steps, parse_output

FORMATS = list(list_formats().values())
TOOLS = [
    build_tool("get_weather", city={"type": "string"}, days={"type": "integer"}),
    build_tool("save", rows={"type": "array", "items": {"type": ["object", "string"]}}, note={}),
]
CALLS = [
    Call("get_weather", {"city": 'a "b"\n杭州', "days": -2}),
    Call("save", {"rows": [{"x": [1.5, None]}, "y"], "note": True, "other key": {}}),
]
MIN_REPEATS = 8
MIN_REPEATED_LENGTH = 256
"""Exceeds the parsers' lookahead limits, at which the step count per character changes once."""


def check_input(data):
    if len(data) < 4:
        return
    format, options, chunk_size = FORMATS[data[0] % len(FORMATS)], data[1], data[2] + 1
    text = data[3:].decode(errors="ignore")
    tools = () if options & 1 else TOOLS
    flags = {"reasoning_open": bool(options & 2), "cut": bool(options & 4)}

    expected = parse_output(format, text, tools, **flags)
    assert parse_output(format, [text[:chunk_size], text[chunk_size:]], tools, **flags) == expected
    assert parse_output(format, list(text), tools, **flags) == expected

    if options & 24 == 24:
        start = chunk_size % (len(text) + 1)
        unit_length = 2 ** (options >> 5)
        end = start + unit_length
        base_repeats = max(MIN_REPEATS, MIN_REPEATED_LENGTH // unit_length)

        def count_repeated_steps(repeats):
            return count_steps(format, text[:start] + text[start:end] * repeats + text[end:], tools)

        count_repeated_steps(base_repeats)  # The first parse of a format also fills its caches.
        # Use even repeat counts, since alternate repeats of a quote are parsed differently.
        steps_1x, steps_2x, steps_8x = (
            count_repeated_steps(base_repeats * factor) for factor in (1, 2, 8)
        )
        assert steps_8x - steps_2x <= 9 * max(steps_2x - steps_1x, 0) + steps_2x, (
            "the step count grows faster than the repeat count"
        )


def iter_seed_inputs():
    names = [format.name for format in FORMATS]
    cases = Path(__file__).parents[1] / "parsers" / "cases.jsonl"
    for case in map(json.loads, cases.read_text(encoding="utf-8").splitlines()):
        yield names.index(case["parser"]), 2 * case["reasoning_open"], case["text"]
    for index, format in enumerate(FORMATS):
        markers = format.reasoning
        reasoning = f"{markers.start}Hm.{markers.end}" if markers else ""
        yield index, 0, reasoning + "Sure.".join(format.framing) + format.write_calls(CALLS)
        yield index, 0b0111_1000, format.write_calls(CALLS[1:])


def run_fuzzer(corpus):
    atheris.Setup([sys.argv[0], "-max_len=768", "-timeout=60", *sys.argv[1:], corpus], check_input)
    atheris.Fuzz()


def main():
    with tempfile.TemporaryDirectory() as corpus:
        for index, (format, options, text) in enumerate(iter_seed_inputs()):
            Path(corpus, str(index)).write_bytes(bytes([format, options, 40]) + text.encode())
        # libFuzzer exits without unwinding, so run it in a child process to delete `corpus` here.
        fuzzer = multiprocessing.get_context("fork").Process(target=run_fuzzer, args=[corpus])
        fuzzer.start()
        fuzzer.join()
    return fuzzer.exitcode


if __name__ == "__main__":
    sys.exit(main())
