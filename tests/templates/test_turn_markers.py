import pytest

from benchmarks.external_data import fetch_llama_cpp_models
from ferrule.templates import ChatTemplate, load_template
from ferrule.templates.turn_markers import find_turn_markers


def test_find_turn_markers_template_of_other_model_returns_template_marker():
    assert find_turn_markers(ChatTemplate(load_template("chatml")), []) == ["<|im_start|>"]


@pytest.mark.parametrize(
    ("name", "special_tokens", "expected"),
    [
        ("Qwen-Qwen3-0.6B", ["<tool_call>", "</tool_call>", "<tool_response>"], ["<|im_start|>"]),
        ("meta-llama-Llama-3.1-8B-Instruct", [], ["<|start_header_id|>"]),
        ("GLM-4.6", ["</tool_call>"], ["<|user|>", "<|observation|>"]),
        ("mistralai-Mistral-Nemo-Instruct-2407", ["[INST]", "[TOOL_RESULTS]"], None),
        ("openai-gpt-oss-120b", [], ["<|start|>user", "<|start|>functions."]),
    ],
)
def test_find_turn_markers_real_template_returns_user_and_tool_markers(
    name, special_tokens, expected
):
    source = (fetch_llama_cpp_models() / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    template = ChatTemplate(source, special_tokens=special_tokens)
    assert find_turn_markers(template, special_tokens) == (expected or special_tokens)
