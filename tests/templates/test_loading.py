import pytest

from ferrule.templates import BUILTIN_TEMPLATES, ChatTemplate, TemplateError, load_template
from tests.support.templates import (
    AGENT_LOOP,
    ANSWER,
    FOLLOW_UP,
    QUESTION,
    SYSTEM,
    TOOLS,
    contains_in_order,
    render_prompt_text,
)

CHATS = {
    "chatml": "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n"
    "<|im_start|>assistant\n{}<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
    "zephyr": "<|system|>\n{}</s>\n<|user|>\n{}</s>\n<|assistant|>\n{}</s>\n"
    "<|user|>\n{}</s>\n<|assistant|>\n",
    "alpaca": "{}\n\n### Instruction:\n{}\n\n### Response:\n{}</s>\n\n"
    "### Instruction:\n{}\n\n### Response:\n",
    "vicuna": "{}\n\nUSER: {}\nASSISTANT: {}</s>\nUSER: {}\nASSISTANT:",
}


@pytest.mark.parametrize("name", BUILTIN_TEMPLATES)
def test_builtin_template_plain_chat_renders_expected_prompt(name):
    messages = [SYSTEM, QUESTION, ANSWER, FOLLOW_UP]
    template = ChatTemplate(load_template(name), eos_token="</s>")
    assert render_prompt_text(template, messages) == CHATS[name].format(
        *(m.content for m in messages)
    )
    assert template.end_of_turn == ("<|im_end|>" if name == "chatml" else "</s>")


@pytest.mark.parametrize("name", BUILTIN_TEMPLATES)
def test_builtin_template_agent_loop_renders_tools_calls_and_results(name):
    template = ChatTemplate(load_template(name), eos_token="</s>")
    text = render_prompt_text(template, AGENT_LOOP, TOOLS)
    assert template.format.name == "json_block"
    assert contains_in_order(
        text, "sailor", "forecast", "out there", "杭州", "Oslo", "drizzle", "teatime"
    )


def test_load_template_file_with_bom_and_crlf_returns_source(tmp_path):
    source = load_template("chatml")
    file = tmp_path / "notepad.jinja"
    file.write_text(source, encoding="utf-8-sig", newline="\r\n")
    assert load_template(str(file)) == source


def test_load_template_unknown_name_raises_with_builtin_names():
    with pytest.raises(TemplateError, match=r"'chatlm' is neither.*alpaca, chatml, vicuna, zephyr"):
        load_template("chatlm")


def test_load_template_unreadable_file_raises_with_path(tmp_path):
    file = tmp_path / "wide.jinja"
    file.write_text("{{ messages }}", encoding="utf-16")
    for path in file, tmp_path:
        with pytest.raises(TemplateError, match=f"Cannot read.*{path.name}"):
            load_template(str(path))
