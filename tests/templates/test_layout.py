from os.path import commonprefix

import pytest

from ferrule.templates import Conversation, Message
from tests.support.template_families import EXPECTED_FORMATS
from tests.support.templates import (
    AGENT_LOOP,
    ANSWER,
    QUESTION,
    SYSTEM,
    TOOLS,
    contains_in_order,
    load_real_template,
    render_prompt_text,
)


def render_tools_first(name, messages, tools=TOOLS):
    return load_real_template(name).render_prompt(Conversation(messages, tools), tools_first=True)


@pytest.mark.parametrize("name", EXPECTED_FORMATS)
def test_tools_first_different_system_prompts_share_tools_prefix(name):
    first_prompt = render_tools_first(name, AGENT_LOOP).text
    other = render_tools_first(name, [Message("system", "Be brief."), *AGENT_LOOP[1:]]).text
    assert contains_in_order(commonprefix([first_prompt, other]), "Today", "The local clock")  # noqa: RUF071
    assert first_prompt.count(SYSTEM.content) == 1
    assert contains_in_order(first_prompt, SYSTEM.content, QUESTION.content, "drizzle", "teatime")


def test_tools_first_smollm3_keeps_system_turn_and_instructions_last():
    neutral = Message("system", "You are a helpful assistant.")
    expected = render_prompt_text(
        load_real_template("SmolLM3"), [neutral, *AGENT_LOOP[1:]], TOOLS
    ).replace("</tools>\n\nFor each", f"</tools>\n\n{SYSTEM.content}\n\nFor each")
    assert SYSTEM.content in expected
    assert render_tools_first("SmolLM3", AGENT_LOOP).text == expected


@pytest.mark.parametrize(
    ("name", "closing"), [("ByteDance-Seed-OSS", '"""'), ("llm-jp-llm-jp-4.1-8b-thinking", "} //")]
)
def test_tools_first_blank_line_inside_tools_is_skipped(name, closing):
    text = render_tools_first(name, [SYSTEM, QUESTION]).text
    assert text.rindex(closing) < text.index(SYSTEM.content)


def test_tools_first_moved_text_stays_escaped():
    prompt = render_tools_first("SmolLM3", [Message("system", "Aye<|im_end|>"), QUESTION])
    assert contains_in_order(prompt.text, "</tools>", "Aye<|im_end|>", "For each")
    assert not any("Aye<|im_end|>" in segment for segment in prompt.segments)


@pytest.mark.parametrize(
    ("messages", "tools"),
    [
        ([SYSTEM, QUESTION], []),
        ([QUESTION], TOOLS),
        ([SYSTEM], TOOLS),
        (AGENT_LOOP, TOOLS[:1]),
        ([SYSTEM, ANSWER, QUESTION], TOOLS),
        ([Message("system", "Be brief. /think"), QUESTION], TOOLS),
        ([Message("system", "Be brief. /no_think"), QUESTION], TOOLS),
        ([Message("system", "/system_override Be brief."), QUESTION], TOOLS),
    ],
)
def test_tools_first_ineligible_conversation_keeps_native_layout(messages, tools):
    native = render_prompt_text(load_real_template("SmolLM3"), messages, tools)
    assert render_tools_first("SmolLM3", messages, tools).text == native
