"""A streamed tool loop for each Python client and API, with a forced call at every step.

Each loop takes `tool` and `step_count`, and returns the `StepUsage` reported for each step.
"""

import asyncio
import contextlib
import json
from functools import partial
from itertools import islice
from typing import NamedTuple

import agents
import anthropic
import openai
import pydantic_ai
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from tests.support.chat_requests import WEATHER_TOOL
from tests.support.clients import MESSAGES_TOOL, RESPONSES_TOOL

QUESTION = {"role": "user", "content": "What is the weather in Oslo for 2 days?"}
FORCED_CALL_OPTIONS = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
ANTHROPIC_OPTIONS = {
    "model": "any",
    "max_tokens": 128,
    "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
    "extra_body": {"temperature": 0},
}


class StepUsage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


def run_openai_chat_loop(tool, step_count):
    chat, messages = openai.OpenAI().chat.completions, [QUESTION]
    options = {"model": "any", "tools": [WEATHER_TOOL], "stream_options": {"include_usage": True}}
    for _ in range(step_count):
        with chat.stream(messages=messages, **options, **FORCED_CALL_OPTIONS) as stream:
            response = stream.get_final_completion()
        messages.append(message := response.choices[0].message)
        for call in message.tool_calls:
            result = tool(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        usage = response.usage
        cached = usage.prompt_tokens_details.cached_tokens
        yield StepUsage(usage.prompt_tokens, cached, usage.completion_tokens)


def run_openai_responses_loop(tool, step_count):
    responses, items = openai.OpenAI().responses, [QUESTION]
    for _ in range(step_count):
        with responses.stream(
            model="any", input=items, tools=[RESPONSES_TOOL], **FORCED_CALL_OPTIONS
        ) as stream:
            for event in stream:
                # Run the tool before the response ends, as an eager client does.
                if event.type == "response.output_item.done" and event.item.type == "function_call":
                    call, result = event.item, tool(**json.loads(event.item.arguments))
                    output_item = {"type": "function_call_output", "call_id": call.call_id}
                    items += [call, output_item | {"output": result}]
            yield _convert_responses_usage(stream.get_final_response().usage)


def run_langgraph_loop(tool, step_count, *, responses):
    model = ChatOpenAI(model="any", use_responses_api=responses, stream_usage=True, temperature=0)
    tool_model = model.bind_tools([tool], tool_choice="required", parallel_tool_calls=False)
    graph = (
        StateGraph(MessagesState)
        .add_node("model", lambda state: {"messages": tool_model.invoke(state["messages"])})
        .add_node("tools", ToolNode([tool]))
        .add_edge(START, "model")
        .add_edge("model", "tools")
        .add_conditional_edges(
            "tools", lambda state: "model" if len(state["messages"]) < 2 * step_count else "__end__"
        )
        .compile()
    )
    for chunk, _ in graph.stream({"messages": [QUESTION]}, stream_mode="messages"):
        if usage := getattr(chunk, "usage_metadata", None):
            cached = usage["input_token_details"]["cache_read"]
            yield StepUsage(usage["input_tokens"], cached, usage["output_tokens"])


def run_openai_agents_loop(tool, step_count, *, responses):
    async def run_agent():
        model = agents.OpenAIResponsesModel if responses else agents.OpenAIChatCompletionsModel
        agent = agents.Agent(
            "forecaster",
            model=model("any", openai.AsyncOpenAI()),
            tools=[agents.function_tool(tool)],
            model_settings=agents.ModelSettings(include_usage=True, **FORCED_CALL_OPTIONS),
            reset_tool_choice=False,
        )
        result = agents.Runner.run_streamed(agent, [QUESTION], max_turns=step_count)
        with contextlib.suppress(agents.MaxTurnsExceeded):
            async for _ in result.stream_events():
                pass
        return [_convert_responses_usage(response.usage) for response in result.raw_responses]

    return asyncio.run(run_agent())


def run_pydantic_ai_loop(tool, step_count, *, responses):
    async def consume_events(_, events):
        async for _ in events:
            pass

    model = "openai:any" if responses else "openai-chat:any"
    agent = pydantic_ai.Agent(
        model, tools=[tool], model_settings={"extra_body": FORCED_CALL_OPTIONS}
    )
    limits = pydantic_ai.UsageLimits(request_limit=step_count)
    with (
        pydantic_ai.capture_run_messages() as messages,
        contextlib.suppress(pydantic_ai.UsageLimitExceeded),
    ):
        asyncio.run(
            agent.run(QUESTION["content"], usage_limits=limits, event_stream_handler=consume_events)
        )
    usages = [message.usage for message in messages if message.kind == "response"]
    return [StepUsage(u.input_tokens, u.cache_read_tokens, u.output_tokens) for u in usages]


def run_anthropic_messages_loop(tool, step_count):
    client, messages = anthropic.Anthropic(), [QUESTION]
    for _ in range(step_count):
        with client.messages.stream(
            messages=messages, tools=[MESSAGES_TOOL], **ANTHROPIC_OPTIONS
        ) as stream:
            response = stream.get_final_message()
        call = response.content[-1]
        result = {"type": "tool_result", "tool_use_id": call.id, "content": tool(**call.input)}
        messages += [response.to_param(), {"role": "user", "content": [result]}]
        yield _convert_messages_usage(response.usage)


def run_anthropic_runner_loop(tool, step_count):
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        messages=[QUESTION],
        tools=[anthropic.beta_tool(tool)],
        stream=True,
        run_tools_eagerly=True,
        **ANTHROPIC_OPTIONS,
    )
    for stream in islice(runner, step_count):
        yield _convert_messages_usage(stream.get_final_message().usage)


def _convert_responses_usage(usage):
    return StepUsage(
        usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens
    )


def _convert_messages_usage(usage):
    cached = usage.cache_read_input_tokens
    return StepUsage(usage.input_tokens + cached, cached, usage.output_tokens)


AGENT_LOOPS = {
    loop.__name__: loop
    for loop in (
        run_openai_chat_loop,
        run_openai_responses_loop,
        run_anthropic_messages_loop,
        run_anthropic_runner_loop,
    )
} | {
    f"{loop.__name__}_{api}": partial(loop, responses=api == "responses")
    for loop in (run_langgraph_loop, run_openai_agents_loop, run_pydantic_ai_loop)
    for api in ("chat", "responses")
}
