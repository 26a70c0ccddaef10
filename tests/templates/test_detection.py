"""Detection of the call format and the reasoning tags, and the thinking flag."""

import json

import pytest

from ferrule.parsers import ReasoningMarkers
from ferrule.templates import (
    ChatTemplate,
    Conversation,
    Message,
    TemplateError,
    load_template,
    prompt_strings,
)
from tests.support.parsing import parse_at_every_split
from tests.support.templates import (
    AGENT_LOOP,
    CALLS,
    QUESTION,
    TOOLS,
    load_real_template,
    load_template_source,
    render_prompt_text,
)

QWEN3 = "Qwen-Qwen3-0.6B"
COMMAND_R7B = "CohereForAI-c4ai-command-r7b-12-2024-tool_use"
OFF, OPTIONAL, OPEN = (False, False), (False, True), (True, True)


def get_reasoning_state(template, messages=(QUESTION,), **args):
    prompt = template.render_prompt(Conversation(messages, TOOLS, template_args=args))
    return prompt.reasoning_open, prompt.may_reason


@pytest.mark.parametrize("parser", ["hermes", "qwen25"])
@pytest.mark.parametrize("name", ["SmolLM3", QWEN3])
def test_chat_template_matching_parser_override_keeps_prompt(name, parser):
    template = load_real_template(name, tool_call_parser=parser)
    assert template.format.name == parser
    assert render_prompt_text(template, AGENT_LOOP, TOOLS) == render_prompt_text(
        load_real_template(name), AGENT_LOOP, TOOLS
    )


@pytest.mark.parametrize(
    ("name", "parser", "foreign"),
    [
        ("SmolLM2", "hermes", "```"),
        ("SmolLM3", "json_block", "<tool_call>"),
        (QWEN3, "json_block", "<tool_call>"),
    ],
)
def test_chat_template_different_parser_override_prompts_for_override_format(name, parser, foreign):
    template = load_real_template(name, tool_call_parser=parser)
    text = render_prompt_text(template, AGENT_LOOP, TOOLS)
    assert template.format.name == parser
    assert template.format.write_calls(CALLS.calls) in text
    assert "forecast" in text
    assert foreign not in text


def test_chat_template_unknown_call_format_renders_json_block():
    text = render_prompt_text(load_real_template("upstage-Solar-Open-100B"), AGENT_LOOP, TOOLS)
    assert "```json" in text
    assert "<|tool_call" not in text


def test_chat_template_with_tool_list_only_keeps_list_and_adds_call_format():
    listing = "{% for tool in tools %}* {{ tool.function.description }}\n{% endfor %}"
    template = ChatTemplate(listing + load_template("chatml"))
    text = render_prompt_text(template, [QUESTION], TOOLS)
    parameters = TOOLS[0]["function"]["parameters"]
    omitted_keywords = {keyword: parameters[keyword] for keyword in ("properties", "required")}
    assert text.startswith(f"* Today's forecast JSON Schema: {json.dumps(omitted_keywords)}\n")
    assert text.count("forecast") == 1
    assert prompt_strings.build_call_format_prompt(template.format) in text


@pytest.mark.parametrize(
    ("tokens", "name"),
    [
        ("<tool_call> </tool_call> <think>", "hermes"),
        ("<tool_call> </tool_call> <arg_key> <arg_value>", "glm45"),
        ("[TOOL_CALLS] [INST]", "mistral_nemo"),
        ("[TOOL_CALLS] [ARGS]", "mistral"),
        ("<|python_tag|>", "llama3_json"),
        ("<|channel|> <tool_response>", "json_block"),
    ],
)
def test_detect_format_without_template_evidence_uses_vocabulary(tokens, name):
    for source in load_template("chatml"), load_template_source("HuggingFaceTB-SmolLM3-3B"):
        template = ChatTemplate(source, special_tokens=tokens.split())
        assert template.format.name == name
        assert prompt_strings.build_tools_prompt(TOOLS, template.format) in render_prompt_text(
            template, [QUESTION], TOOLS
        )


def test_detect_format_with_template_evidence_or_override_ignores_vocabulary():
    tokens = ["[TOOL_CALLS]"]
    assert ChatTemplate(load_template_source(QWEN3), special_tokens=tokens).format.name == "hermes"
    chosen = ChatTemplate(load_template("chatml"), special_tokens=tokens, tool_call_parser="lfm2")
    assert chosen.format.name == "lfm2"


@pytest.mark.parametrize("history", [[QUESTION], AGENT_LOOP[1:]])
def test_render_tools_dropped_by_template_are_listed_in_system_prompt(history):
    template = load_real_template("SmolLM3")
    text = render_prompt_text(
        template, [Message("system", "/system_override Be brief."), *history], TOOLS
    )
    assert prompt_strings.build_tools_prompt(TOOLS, template.format) in text
    assert text.count("forecast") == 1
    assert "Be brief." in text


@pytest.mark.parametrize(
    ("name", "output"),
    [
        (COMMAND_R7B, "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Hi.<|END_RESPONSE|>"),
        ("Cohere2MoE", "<|START_THINKING|>Hm.<|END_THINKING|><|START_TEXT|>Hi.<|END_TEXT|>"),
    ],
)
def test_detect_framing_response_tags_are_excluded_from_content(name, output):
    parsed = parse_at_every_split(load_real_template(name).format, output, TOOLS)
    assert (parsed.reasoning, parsed.content) == ("Hm.", "Hi.")


def test_render_prompted_format_prefills_content_markup():
    template = load_real_template("muse-glimmer")
    assert render_prompt_text(template, [QUESTION], TOOLS).endswith(
        "<|start|>assistant to=user<|message|>"
    )


@pytest.mark.parametrize("option", ["tool_call_parser", "reasoning_parser"])
def test_chat_template_unknown_parser_raises_with_known_names(option):
    with pytest.raises(TemplateError, match=r"'hermez'.*hermes"):
        ChatTemplate(load_template("chatml"), **{option: "hermez"})


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("SmolLM3", "<think>", "</think>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]", "[/THINK]"),
        ("MiniMax-M3", "<mm:think>", "</mm:think>"),
        ("ByteDance-Seed-OSS", "<seed:think>", "</seed:think>"),
        ("Cohere2MoE", "<|START_THINKING|>", "<|END_THINKING|>"),
    ],
)
def test_detect_reasoning_real_template_returns_markers(name, start, end):
    assert load_real_template(name).format.reasoning == ReasoningMarkers(start, end)


@pytest.mark.parametrize(
    ("name", "reasoning_text", "answer"),
    [
        ("muse-glimmer", " to=self<|message|>Hm.<|eom|><|start|>assistant", " to=user<|message|>"),
        ("muse-spark", " to=self<|message|>Hm.<|eom|><|start|>assistant", " to=user<|message|>"),
        ("upstage-Solar-Open-100B", "<|think|>Hm.<|end|><|begin|>assistant", "<|content|>"),
        (
            "thinkingmachines-Inkling",
            "<|content_thinking|>Hm.<|end_message|><|message_model|>",
            "<|content_text|>",
        ),
        (
            "thinkingmachines-Inkling-2-Small",
            "<|message_model|><|content_thinking|>Hm.<|end_message|>",
            "<|message_model|><|content_text|>",
        ),
    ],
)
def test_detect_channels_separate_reasoning_message_emits_no_markup(name, reasoning_text, answer):
    format = load_real_template(name).format
    reasoned = parse_at_every_split(format, f"{reasoning_text}{answer}Wet.", TOOLS)
    assert (reasoned.reasoning, reasoned.content) == ("Hm.", "Wet.")
    assert parse_at_every_split(format, f"{answer}Wet.", TOOLS).content == "Wet."
    assert get_reasoning_state(load_real_template(name), enable_thinking=True) == OPTIONAL
    assert get_reasoning_state(load_real_template(name)) == OFF


def test_chat_template_reasoning_parser_override_replaces_detected_markers():
    template_without_reasoning = load_real_template("Qwen3.5-4B", reasoning_parser="none")
    assert template_without_reasoning.format.reasoning is None
    assert get_reasoning_state(template_without_reasoning, enable_thinking=True) == OFF
    assert get_reasoning_state(load_real_template("SmolLM2", reasoning_parser="qwen3")) == OPTIONAL


@pytest.mark.parametrize(
    ("name", "default_state", "enabled_state"),
    [
        ("SmolLM2", OFF, OPTIONAL),
        ("SmolLM3", OFF, OPTIONAL),
        (QWEN3, OFF, OPTIONAL),
        ("Qwen3.5-4B", OFF, OPEN),
        ("deepseek-ai-DeepSeek-V3.1", OFF, OPEN),
        ("MiniMax-M3", OFF, OPEN),
        ("Cohere2MoE", OFF, OPEN),
        ("NVIDIA-Nemotron-Nano-v2", OFF, OPEN),
        ("google-gemma-4-31B-it", OFF, OPTIONAL),
        ("ByteDance-Seed-OSS", OFF, OPTIONAL),
        ("Kimi-K3", OFF, OPEN),
        ("openai-gpt-oss-120b", OPTIONAL, OPTIONAL),
        (COMMAND_R7B, OFF, OPTIONAL),
        ("Apriel-1.6-15b-Thinker-fixed", OPEN, OPEN),
        ("unsloth-Apriel-1.5", OPTIONAL, OPTIONAL),
        ("MiniMax-M2", OPEN, OPEN),
        ("IFM-K2-Horizon", OPEN, OPEN),
    ],
)
def test_render_without_thinking_flag_equals_thinking_disabled(name, default_state, enabled_state):
    template = load_real_template(name)
    assert (
        get_reasoning_state(template)
        == get_reasoning_state(template, thinking=False)
        == default_state
    )
    assert get_reasoning_state(template, enable_thinking=True) == enabled_state
    assert get_reasoning_state(template, thinking=True) == enabled_state


def test_render_directive_in_system_prompt_overrides_thinking_flag():
    template = load_real_template("SmolLM3")
    assert get_reasoning_state(template, [Message("system", "/think"), QUESTION]) == OPTIONAL
    no_think_prompt = [Message("system", "/no_think"), QUESTION]
    assert get_reasoning_state(template, no_think_prompt, enable_thinking=True) == OFF


def test_render_reasoning_effort_argument_appears_in_prompt():
    args = {"reasoning_effort": "high"}
    text = render_prompt_text(
        load_real_template("openai-gpt-oss-120b"), [QUESTION], template_args=args
    )
    assert "Reasoning: high" in text


@pytest.mark.parametrize("name", [QWEN3, "openai-gpt-oss-120b"])
def test_render_reasoning_before_call_appears_in_prompt(name):
    calling = Message("assistant", "One moment.", "I need the sky.", CALLS.calls)
    text = render_prompt_text(
        load_real_template(name), [QUESTION, calling, *AGENT_LOOP[-2:]], TOOLS
    )
    assert text.index("I need the sky.") < text.index("One moment.") < text.index("drizzle")
