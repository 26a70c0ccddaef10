"""Two LangChain agents that stream a tool call, run the tool and stream the response."""

from demo_tools import CitySearch, calculator
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI
from loopback import BASE_URL

model = ChatOpenAI(
    model="default_model", base_url=BASE_URL, api_key="not-needed", temperature=0, max_tokens=128
)


def run_agent(tool, question):
    print(f"> {question}")
    merged = None
    agent = create_agent(model, [tool])
    for chunk, _ in agent.stream({"messages": [("user", question)]}, stream_mode="messages"):
        if isinstance(chunk, ToolMessage):
            print(f"result: {chunk.text}")
            continue
        print(chunk.text, end="", flush=True)
        merged = merged + chunk if merged else chunk
        if chunk.chunk_position == "last":
            for call in merged.tool_calls:
                print(f"call: {call['name']} {call['args']}")
            merged = None
    print()


run_agent(calculator, "请使用计算器工具计算 18 乘以 7。")
run_agent(CitySearch(), "请使用城市查询工具查一下杭州。")
