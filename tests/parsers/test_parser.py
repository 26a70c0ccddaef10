"""The parser: whitespace, calls in reasoning, truncation, complexity and per-family variations."""

from dataclasses import replace

import pytest

from ferrule.parsers import (
    Call,
    CallArguments,
    CallEnded,
    CallStarted,
    Content,
    Reasoning,
    create_parser,
    get_format,
    list_formats,
)
from tests.support.parsing import build_tool, count_steps, parse_at_every_split, parse_output

TOOLS = [build_tool("ping"), build_tool("save", text={"type": "string"}, count={"type": "integer"})]
PING = '<tool_call>{"name": "ping"}</tool_call>'
SAVED = [("save", {"text": "hi"})]


def test_parser_partial_input_emits_only_unambiguous_events():
    parser = create_parser("hermes", TOOLS)
    assert parser.feed("<think>Hm") == [Reasoning("Hm")]
    assert parser.feed("</think>\nOK <to") == [Content("OK")]
    assert not parser.in_call
    assert parser.feed('ol_call>{"name": "sa') == []
    assert parser.in_call
    assert parser.feed('ve", "arguments": {"text":"h') == [
        CallStarted(0, "save"),
        CallArguments(0, '{"text":"h'),
    ]
    assert parser.feed('i"}}') == [CallArguments(0, 'i"}'), CallEnded(0)]
    assert not parser.in_call
    assert parser.feed("</tool_call>\n") + parser.finish() == []


@pytest.mark.parametrize("text", ['{"title": "Tid', '[{"a": 1}, {"b": "c', "```python\nprint(1"])
def test_parser_untagged_format_streams_plain_content(text):
    assert create_parser("json_block", TOOLS).feed(text) == [Content(text)]


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("  indented\n\n", "  indented\n\n"),
        (" \n", " \n"),
        ("<think>a</think>\n\n b \n", "b \n"),
        ("</think>\nb", "b"),
        ("\n</think>\n</think>\nb", "b"),
        ("<think>a</think>\n</think>\nb", "b"),
        (f"{PING}\n</think>\nb </think>", "b </think>"),
        ("a <think>b</think>", "a <think>b</think>"),
        (f"\n{PING}\n \n{PING}\n", ""),
        (f"a\n{PING}\nb\n", "a\n\nb"),
        ("<tool_call>[]</tool_call>", ""),
        ("<thi", "<thi"),
        ("a <tool_ca", "a <tool_ca"),
        ("Write <tool_call>", "Write <tool_call>"),
        ("<tool_call>{'name': 'ping'}</tool_call>", "<tool_call>{'name': 'ping'}</tool_call>"),
    ],
)
def test_parser_plain_text_is_content(text, content):
    output = parse_at_every_split("hermes", text, TOOLS)
    assert (output.content, output.in_call) == (content, False)


def test_parser_without_tools_treats_calls_as_content():
    output = parse_at_every_split("hermes", f"<think>a</think>{PING}")
    assert (output.reasoning, output.content, output.calls) == ("a", PING, [])


def test_parser_without_reasoning_markers_treats_think_tags_as_content():
    format = replace(get_format("hermes"), reasoning=None)
    assert parse_output(format, "<think>a</think>b", TOOLS).content == "<think>a</think>b"


def test_parser_call_ending_unclosed_reasoning_is_delivered():
    text = f"<think>Maybe {PING}, or rather\n{PING}\n{PING}\n"
    output = parse_at_every_split("hermes", text, TOOLS)
    assert (output.reasoning, output.calls) == (f"Maybe {PING}, or rather", [("ping", {})] * 2)
    truncated = parse_at_every_split("hermes", text, TOOLS, cut=True)
    assert (truncated.reasoning, truncated.calls) == (text.removeprefix("<think>").strip(), [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "<tool_call>"),
        ("hermes", '<tool_call>\n{"na'),
        ("json_block", '```json\n{"function": "sa'),
        ("pythonic", "[save(te"),
        ("mistral", "[TOOL_CALLS]sa"),
        ("gpt_oss", "<|channel|>commentary to=functions.sa"),
    ],
)
def test_parser_truncated_call_header_emits_no_content(name, text):
    output = parse_at_every_split(name, text, TOOLS, cut=True)
    assert (output.content, output.unfinished, output.in_call) == ("", None, True)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "save", "arguments": {"count": 1</tool_call> Done.'),
        ("hermes", """<tool_call>{"name": "save", 'arguments': {}}</tool_call>"""),
        ("pythonic", "[save(count=1, text=__import__('os').getcwd())]"),
        ("qwen3_coder", "<tool_call>\n<function=save>\nhi\n</function>\n</tool_call>"),
    ],
)
def test_parser_malformed_call_emits_no_call_ended_event(name, text):
    output = parse_at_every_split(name, text, TOOLS)
    assert (output.content, output.calls, output.in_call) == ("", [], True)


def test_parser_unknown_name_in_tags_is_reported():
    output = parse_at_every_split("hermes", PING.replace("ping", "pong") + PING, TOOLS)
    assert output.calls == [("pong", {}), ("ping", {})]


@pytest.mark.parametrize("arguments", ["null", '""', '" "', "{}"])
def test_parser_empty_arguments_become_object(arguments):
    text = f'<tool_call>{{"name": "ping", "arguments": {arguments}}}</tool_call>'
    assert parse_at_every_split("hermes", text, TOOLS).raw_calls == [("ping", "{}")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "save", "arguments": {"text": "hi"}</tool_call>'),
        ("json_block", '```\n[{"name": "save", "arguments": {"text": "hi"}}]\n```'),
        ("llama3_json", '<|python_tag|>{"name": "save", "parameters": {"text": "hi"}}'),
        ("mistral", '[TOOL_CALLS]save[CALL_ID]a1b2c3d4e[ARGS]{"text": "hi"}'),
        ("qwen3_coder", "<function=save><parameter=text>hi</parameter></function></tool_call>"),
        ("qwen3_coder", "<tool_call><function=save><parameter=text>hi</parameter></tool_call>"),
        ("glm47", "<tool_call>save\n<arg_key>text</arg_key><arg_value>hi</arg_value>"),
        ("pythonic", "[\n  save(text = '''hi''',),\n]"),
        ("lfm2", "<|tool_call_start|>[save(text='h\\x69')]<|tool_call_end|>"),
        ("gemma4", '<|tool_call>call:save{<|"|>text<|"|>: "hi"}<tool_call|>'),
        (
            "gpt_oss",
            "<|channel|>commentary to=functions.save <|constrain|>json<|message|>"
            '{"text":"hi"}<|call|>',
        ),
    ],
)
def test_parser_observed_model_variation_yields_call(name, text):
    output = parse_at_every_split(name, text, TOOLS)
    assert (output.calls, output.content) == (SAVED, "")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pythonic", "[save(text) for text in texts]"),
        ("pythonic", "[save(text=text) for text in texts]"),
        ("pythonic", "[ping] and [pinged()]"),
        ("json_block", '{"log": [{"name": "ping", "arguments": {}}]}'),
        ("json_block", '```python\ncall = {"name": "ping"}\n```'),
        ("glm47", "Wrap it in <tool_call>tags, please."),
        ("mistral", "The [TOOL_CALLS] token opens a call."),
    ],
)
def test_parser_text_resembling_call_is_content(name, text):
    output = parse_at_every_split(name, text, TOOLS)
    assert (output.content, output.calls, output.in_call) == (text, [], False)


def test_parser_closing_fence_does_not_start_call():
    output = parse_at_every_split("json_block", '```sh\nls\n```\n{"name": "ping"}', TOOLS)
    assert (output.content, output.calls) == ("```sh\nls\n```", [("ping", {})])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': (1, None), 'b': .5}", {"a": [1, None], "b": 0.5}),
        ({"type": "integer"}, "about 3", "about 3"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "None of them", "None of them"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({}, "[1]", [1]),
        ({}, "007", "007"),
        ({"type": "integer"}, "007", 7),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "a\n</parameter>\n</parameter> b", "a\n</parameter>\n</parameter> b"),
        ({"type": "string"}, "ends in </parameter>", "ends in </parameter>"),
    ],
)
def test_parser_unquoted_value_gets_type_from_schema(schema, text, value):
    output = f"<tool_call>\n<function=f>\n<parameter=v>\n{text}\n</parameter>\n</function>"
    assert parse_at_every_split("qwen3_coder", output, [build_tool("f", v=schema)]).calls == [
        ("f", {"v": value})
    ]


def test_parser_explicit_type_overrides_schema():
    text = get_format("deepseek_v32").write_calls([Call("other", {"a": "1", "b": 1})])
    assert parse_output("deepseek_v32", text, TOOLS).calls == [("other", {"a": "1", "b": 1})]


@pytest.mark.parametrize("tools", [(), TOOLS])
def test_harmony_multiple_channels_split_into_reasoning_and_content(tools):
    messages = [("analysis", "One."), ("analysis", " Two."), ("commentary", "A"), ("final", " b.")]
    text = "<|end|><|start|>assistant".join(f"<|channel|>{c}<|message|>{m}" for c, m in messages)
    output = parse_at_every_split("gpt_oss", text + "<|return|>", tools)
    assert (output.reasoning, output.content) == ("One. Two.", "A b.")


def test_parser_deeply_nested_elements_do_not_overflow_stack():
    text = get_format("minimax_m3").write_calls([Call("save", {"count": 7})])
    nested = "]<]minimax[>[<item>" * 3000 + "7" + "]<]minimax[>[</item>" * 3000
    output = parse_output("minimax_m3", text.replace("7", nested), TOOLS)
    assert output.raw_calls == [("save", '{"count": ' + "[" * 3000 + "7" + "]" * 3000 + "}")]


@pytest.mark.parametrize("name", list_formats())
def test_parser_growing_input_takes_linear_steps(name):
    format = get_format(name)

    def build_output(size):
        call = format.write_calls([Call("save", {"text": "a <b> [c] " * size})])
        similar_texts = "".join(
            opener[:-1] * size + opener * size for opener in format.shape.openers
        )
        return " " * size + call + "\n" * size + similar_texts + '{"arguments": ' * size

    assert count_steps(name, build_output(80), TOOLS) < 4.4 * count_steps(
        name, build_output(20), TOOLS
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hermes", "json_block", "qwen3_coder", "pythonic", "gemma4"])
def test_parser_megabyte_in_small_chunks_is_parsed(name):
    arguments = {"text": 'if a < b: print("c")\n' * 50_000}
    text = get_format(name).write_calls([Call("save", arguments)])
    chunks = (text[offset : offset + 4] for offset in range(0, len(text), 4))
    assert parse_output(name, chunks, TOOLS).calls == [("save", arguments)]


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "pythonic", "gemma4"])
def test_parser_deeply_nested_json_does_not_overflow_stack(name):
    text = get_format(name).write_calls([Call("save", {"count": 7})])
    output = parse_output(name, text.replace("7", "[" * 3000 + "]" * 3000), TOOLS)
    assert output.raw_calls[0][1].count("[") == 3000


@pytest.mark.parametrize("name", ["json_block", "llama3_json"])
@pytest.mark.parametrize("wrapping", ["{}", "```json\n{}\n```", "[{}]"])
@pytest.mark.parametrize("separator", [",\n", "; ", "\n"])
def test_parser_separators_between_bare_calls_are_dropped(name, wrapping, separator):
    calls = separator.join(['{"name": "ping", "arguments": {}}'] * 3)
    parser = create_parser(name, TOOLS)
    events = parser.feed(wrapping.format(calls)) + parser.finish()
    assert [event for event in events if isinstance(event, Content)] == []
    assert sum(isinstance(event, CallEnded) for event in events) == 3
