"""Only a whitespace-delimited `/think` in a system or user message is a directive."""

from dataclasses import replace

import pytest

from ferrule.templates import ChatTemplate, Conversation, Message
from tests.support.templates import (
    CALLS,
    QUESTION,
    TOOLS,
    WEATHER,
    build_tool,
    load_real_template,
    load_template_source,
    render_prompt_text,
)

NEMOTRON = "NVIDIA-Nemotron-Nano-v2"
EMBEDDED_TEXTS = [
    "https://acme.com/thinkpad/returns",
    "https://acme.com/think",
    "See /thinking or /no_thinking",
    "Open /think/notes.txt or /no_think.html",
    "src/no_think and and/think",
    "Close it with </think>",
    "/th/no_thinkink",
    "/think/think",
    "/etc/system_override.conf",
]


@pytest.mark.parametrize("name", ["SmolLM3", "HuggingFaceTB-SmolLM3-3B", NEMOTRON, "GLM-4.6"])
@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("tools_first", [False, True])
def test_render_embedded_directive_is_plain_text(name, thinking, tools_first):
    def render_text(text):
        messages = [Message("system", text), Message("user", text)]
        conversation = Conversation(messages, TOOLS, template_args={"enable_thinking": thinking})
        return load_real_template(name).render_prompt(conversation, tools_first=tools_first)

    plain = render_text("PLACEHOLDER")
    for text in [*EMBEDDED_TEXTS, "docs/nothink"]:
        prompt = render_text(text)
        assert prompt.text == plain.text.replace("PLACEHOLDER", text)
        assert prompt.may_reason == plain.may_reason


@pytest.mark.parametrize("layout", ["{}", "{} Be brief.", "Be brief.\n{}", "Be\t{}\nbrief."])
@pytest.mark.parametrize(("directive", "expected"), [("/think", True), ("/no_think", False)])
def test_render_delimited_directive_overrides_thinking_flag(layout, directive, expected):
    url = "https://acme.com/no_think/thinkpad"
    messages = [Message("system", f"{layout.format(directive)} {url}"), QUESTION]
    conversation = Conversation(messages, template_args={"enable_thinking": not expected})
    prompt = load_real_template("SmolLM3").render_prompt(conversation)
    assert prompt.may_reason is expected
    assert url in prompt.text


@pytest.mark.parametrize("name", ["SmolLM3", "HuggingFaceTB-SmolLM3-3B", NEMOTRON])
def test_render_directive_in_tool_result_or_schema_is_plain_text(name):
    text = "Use /think here"
    messages = [QUESTION, CALLS, replace(WEATHER, content=text), Message("tool", text, call_id="x")]
    tools = [*TOOLS, build_tool("other", text)]
    prompt = load_real_template(name).render_prompt(
        Conversation(messages, tools, {"description": text})
    )
    assert prompt.text.count(text) == 4
    assert not prompt.may_reason


def test_render_embedded_directive_does_not_split_prompt():
    template = ChatTemplate(load_template_source("SmolLM3"), special_tokens=["<|im_end|>"])
    prompt = template.render_prompt(Conversation([Message("system", EMBEDDED_TEXTS[0]), QUESTION]))
    assert len(prompt.segments) == 1


def test_render_directive_of_custom_template_needs_delimiters():
    template = ChatTemplate("{{ messages[0].content | replace('/terse', '[terse]') }}")
    assert render_prompt_text(template, [Message("user", "/terse a/terse")]) == "[terse] a/terse"
