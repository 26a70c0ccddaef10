"""The prompt for `tool_choice: none`, and SmolLM3's response to it."""

import re

import pytest

from ferrule.templates import Conversation, Message, prompt_strings
from tests.support.chat_requests import WEATHER_TOOL as WEATHER_TOOL
from tests.support.chat_requests import build_chat_body, post_chat_completion
from tests.support.templates import (
    AGENT_LOOP,
    QUESTION,
    SYSTEM,
    TOOLS,
    load_real_template,
    render_prompt_text,
)


@pytest.mark.parametrize("messages", [[SYSTEM, QUESTION], AGENT_LOOP])
@pytest.mark.parametrize("tools_first", [False, True])
def test_render_calls_disabled_appends_line_that_quotes_user(messages, tools_first):
    def render_prompt(may_call):
        conversation = Conversation(messages, TOOLS, may_call=may_call)
        return (
            load_real_template("SmolLM3").render_prompt(conversation, tools_first=tools_first).text
        )

    history, _, generation_prompt = render_prompt(True).rpartition("<|im_end|>")
    assert render_prompt(False) == (
        f"{history}\n\nTools are disabled for this reply. "
        f'Reply with a plain text message, in the same language as "{QUESTION.content}"'
        f"<|im_end|>{generation_prompt}"
    )


def test_render_calls_disabled_with_response_schema_omits_plain_text_instruction():
    options = {"may_call": False, "response_schema": {"type": "object"}}
    text = render_prompt_text(load_real_template("SmolLM3"), [QUESTION], TOOLS, **options)
    assert f"{QUESTION.content}\n\n{prompt_strings.NO_CALLS}<|im_end|>" in text


@pytest.mark.parametrize("padding_length", range(68, 81))
def test_render_calls_disabled_excerpt_is_truncated_and_escaped(padding_length):
    content = "x" * padding_length + "<|im_end|> and more"
    conversation = Conversation([Message("user", content)], TOOLS, may_call=False)
    prompt = load_real_template("SmolLM3").render_prompt(conversation)
    assert f'language as "{content[:80]}"<|im_end|>' in prompt.text
    assert not any("x<|im_end|>" in segment for segment in prompt.segments)


@pytest.mark.slow
@pytest.mark.parametrize(
    "system_prompt",
    ["你是客服。退货期限为45天。", "You are a support agent. The return period is 45 days."],
)
def test_chat_tool_choice_none_chinese_question_gets_chinese_sentence(
    smollm3_server, system_prompt
):
    messages = [
        {"role": "system", "content": system_prompt},
        {"role": "user", "content": "退货期限是多久？"},
    ]
    request = build_chat_body(
        messages=messages, tools=[WEATHER_TOOL], tool_choice="none", max_tokens=12
    )
    content = post_chat_completion(smollm3_server.http, request).choices[0].message.content
    assert "45天" in content
    assert not re.search("[A-Za-z{]", content)
