"""LangChain against SmolLM3-3B."""

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from openai import APIError
from pydantic import BaseModel

from examples.demo_tools import calculator
from tests.support.agent_clients import MULTIPLICATION_PROMPT, create_langchain_model


class Person(BaseModel):
    """A person who is mentioned in a text."""

    name: str
    age: int


class Product(BaseModel):
    value: int


def test_langchain_agent_streamed_call_runs_and_answers(smollm3_server):
    agent = create_agent(create_langchain_model(smollm3_server), [calculator])
    chunks = [
        c
        for c, _ in agent.stream(
            {"messages": [("user", MULTIPLICATION_PROMPT)]}, stream_mode="messages"
        )
    ]
    [result_index] = [index for index, chunk in enumerate(chunks) if isinstance(chunk, ToolMessage)]
    call_message = sum(chunks[1:result_index], chunks[0])
    [call] = call_message.tool_calls
    assert (call["name"], call["args"]) == (
        "calculator",
        {"a": 18, "b": 7, "operation": "multiply"},
    )
    assert call_message.content == ""
    assert sum(bool(part["args"]) for c in chunks[:result_index] for part in c.tool_call_chunks) > 2
    assert chunks[result_index].content == "126"
    answer = "".join(chunk.text for chunk in chunks[result_index + 1 :])
    assert "126" in answer
    assert "<" not in answer


@pytest.mark.slow
def test_langchain_agent_truncated_call_is_not_run(smollm3_server):
    deleted_paths = []

    @tool
    def delete(path: str) -> str:
        """Delete a file or folder."""
        deleted_paths.append(path)
        return "deleted"

    agent = create_agent(create_langchain_model(smollm3_server, max_tokens=20), [delete])
    request = {"messages": [("user", "Delete /srv/build/cache/2031/old/objects/a7/tmp/unused.bin")]}
    arguments = []
    with pytest.raises(APIError, match="max_tokens"):  # noqa: PT012
        for chunk, _ in agent.stream(request, stream_mode="messages"):
            arguments += [part["args"] for part in chunk.tool_call_chunks]
    assert "".join(arguments).startswith('{"path": "/srv')
    assert deleted_paths == []


@pytest.mark.slow
@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_langchain_structured_output_with_any_method_matches_schema(smollm3_server, method):
    model = create_langchain_model(smollm3_server).with_structured_output(Person, method=method)
    # JSON mode sends no schema, so the prompt must name the keys.
    person = model.invoke("Ines turned 34 today. Give her name and age.")
    assert person == Person(name="Ines", age=34)


@pytest.mark.slow
def test_langchain_agent_with_response_schema_calls_tools(smollm3_server):
    agent = create_agent(
        create_langchain_model(smollm3_server),
        [calculator],
        response_format=ProviderStrategy(Product),
    )
    state = agent.invoke({"messages": [("user", "What is 18 times 7?")]}, {"recursion_limit": 6})
    assert [m.content for m in state["messages"] if isinstance(m, ToolMessage)] == ["126"]
    assert state["structured_response"] == Product(value=126)
