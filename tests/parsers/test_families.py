"""Each format against its family's chat template, rendered directly with Jinja."""

import json

import pytest
from jinja2.sandbox import SandboxedEnvironment

from benchmarks.external_data import fetch_llama_cpp_models
from ferrule.parsers import Call, get_format
from ferrule.parsers.grammar import build_grammar
from tests.support.parsing import build_tool, parse_at_every_split, parse_output
from tests.support.vocabularies import get_byte_vocabulary

CALLS = [
    Call("save", {"count": 2, "text": "杭州"}, "a1b2c3d4e"),
    Call("save", {"text": "two"}, "f5g6h7i8j"),
]
TEMPLATES = {
    "deepseek_v4": "deepseek-ai-DeepSeek-V4",
    "deepseek_v32": "deepseek-ai-DeepSeek-V3.2",
    "deepseek_v31": "deepseek-ai-DeepSeek-V3.1",
    "deepseek_r1": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "kimi_k2": "Kimi-K2-Instruct",
    "kimi_k3": "Kimi-K3",
    "gpt_oss": "openai-gpt-oss-120b",
    "gemma4": "google-gemma-4-31B-it",
    "minimax_m1": "MiniMax-M1",
    "minimax_m2": "MiniMax-M2",
    "minimax_m3": "MiniMax-M3",
    "glm45": "GLM-4.6",
    "glm47": "GLM-4.7-Flash",
    "seed_oss": "ByteDance-Seed-OSS",
    "qwen3_coder": "Qwen3-Coder",
    "mistral_call_id": "Mistral-Small-3.2-24B-Instruct-2506",
    "mistral": "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistral_nemo": "mistralai-Mistral-Nemo-Instruct-2407",
    "nemotron_json": "NVIDIA-Nemotron-Nano-v2",
    "hermes": "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "qwen25": "Qwen-Qwen2.5-7B-Instruct",
    "llama3_json": "meta-llama-Llama-3.2-3B-Instruct",
    "lfm2": "LFM2.5-VL",
}
SINGLE_CALL_FORMATS = {"gpt_oss", "llama3_json"}


def render_template(template, calls):
    source = (fetch_llama_cpp_models() / "templates" / f"{template}.jinja").read_text(
        encoding="utf-8"
    )
    source = source.replace("endgeneration", "endif").replace(" generation ", " if true ")
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **_: json.dumps(value, ensure_ascii=False)
    history = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in calls
    ]
    save = build_tool("save", text={"type": "string", "description": "Text."})
    save["function"]["description"] = "Save."
    return environment.from_string(source).render(
        messages=[
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "", "tool_calls": history},
            *({"role": "tool", "tool_call_id": c.id, "content": "OK"} for c in calls),
        ],
        tools=[save],
        bos_token="",
        eos_token="",
        strftime_now=lambda _: "today",
    )


@pytest.mark.parametrize(("name", "template"), TEMPLATES.items())
def test_write_calls_each_family_matches_template_output(name, template):
    calls = CALLS[:1] if name in SINGLE_CALL_FORMATS else CALLS
    assert get_format(name).write_calls(calls) in render_template(template, calls)


ADVERSARIAL_ARGUMENTS = {
    "a-text": " a <b>\"c\" 'd' \\n\n\t杭州 🙂 </parameter> </arg_value> x </tool_call> }], ```\n",
    "b flag": True,
    "c.numbers": [1, -2.5e-07, 1e30],
    "d:nested": {"First Step": {"og:title": "x\ny"}, "on": False},
    "e>": "z",
}
ADVERSARIAL_TYPES = ["string", "boolean", "array", "object", "string"]


# The template of lfm2 does not escape its strings, so it renders `ADVERSARIAL_ARGUMENTS` as invalid
# Python.
@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() - {"lfm2"}))
def test_parser_and_grammar_template_call_with_adversarial_arguments_round_trips(name):
    format, template, arguments = get_format(name), TEMPLATES[name], dict(ADVERSARIAL_ARGUMENTS)
    if name != "minimax_m3":  # This template omits a null member.
        arguments["d:nested"] = arguments["d:nested"] | {"empty": None}
    schemas = {key: {"type": type} for key, type in zip(arguments, ADVERSARIAL_TYPES, strict=True)}
    tools = [build_tool("save", **schemas)]
    # The text around a call is the same for any arguments.
    before, _, after = render_template(template, CALLS[:1]).rpartition(
        format.write_calls(CALLS[:1])
    )
    text = render_template(template, [Call("save", arguments, CALLS[0].id)])
    text = text.removeprefix(before).removesuffix(after)
    assert parse_output(format, list(text), tools).calls == [("save", arguments)], text
    grammar = build_grammar(format, tools=tools, choice="required", parallel=False)
    assert get_byte_vocabulary().accepts_text(grammar, text), text


STOP = {"type": "object", "properties": {"zip": {"type": "string"}, "hours": {"type": "number"}}}
TREE = {"type": "object", "properties": {"item": {"$ref": "#/properties/value"}}}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "array", "items": STOP}, [{"hours": 1.5, "zip": "0150"}, {"zip": "7"}, {}]),
        ({"type": "array", "items": {"type": "array"}}, [[1, True], [], ["a <b>\n"]]),
        ({"type": "array", "prefixItems": [{"type": "string"}, {"type": "integer"}]}, ["1", 1]),
        ({"type": "object", "additionalProperties": {"type": "string"}}, {"杭州": "1", "a b": ""}),
        ({"anyOf": [{"type": "string"}, STOP]}, {"zip": "7"}),
        ({"anyOf": [{"type": "string"}, STOP]}, "home"),
        ({}, {"a": [1, {"b": "c"}], "invoke": False}),
        (TREE, {"item": {"item": {}}}),
        (STOP | {"additionalProperties": {"type": "integer"}}, {"a": 1, "zip": "2", "zips": 3}),
    ],
)
def test_nested_tags_value_rendered_by_template_round_trips(schema, value):
    format, tools = get_format("minimax_m3"), [build_tool("save", value=schema)]
    text = render_template("MiniMax-M3", [Call("save", {"value": value})])
    text = text.rpartition("</mm:think>")[2].partition("[e~[")[0]
    assert parse_at_every_split(format, text, tools).calls == [("save", {"value": value})]
    grammar = build_grammar(format, tools=tools, choice="required", parallel=False)
    assert get_byte_vocabulary().accepts_text(grammar, text)


@pytest.mark.parametrize(
    ("schema", "invalid_value"),
    [
        ({"type": "array", "items": STOP}, [{"hours": "many"}]),
        ({"type": "array", "maxItems": 1}, [1, 2]),
        ({"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}, ["a", "a"]),
        (STOP | {"required": ["zip"]}, {"hours": 1}),
        (STOP, {"city": "Oslo"}),
    ],
)
def test_nested_tags_strict_tool_with_invalid_value_is_rejected(schema, invalid_value):
    format, save = get_format("minimax_m3"), build_tool("save", value=schema)
    save["function"]["strict"] = True
    grammar = build_grammar(format, tools=[save], choice="required", parallel=False)
    text = format.write_calls([Call("save", {"value": invalid_value})])
    assert not get_byte_vocabulary().accepts_text(grammar, text)


def test_parser_apriel_output_yields_reasoning_and_call():
    format, tools = get_format("apriel"), [build_tool("ping")]
    text = (
        "Here are my reasoning steps:\nHmm.\n[BEGIN FINAL RESPONSE]\n"
        '<tool_calls>[{"name": "ping", "arguments": {}}]</tool_calls>\n[END FINAL RESPONSE]'
    )
    output = parse_at_every_split(format, text, tools)
    assert (output.reasoning, output.content, output.calls) == ("Hmm.", "", [("ping", {})])
    grammar = build_grammar(format, tools=tools, choice="required", parallel=True)
    assert get_byte_vocabulary().accepts_text(grammar, text)
