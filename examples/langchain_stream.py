"""Stream one tool call through LangChain."""

from demo_tools import calculator
from langchain_openai import ChatOpenAI
from loopback import BASE_URL

model = ChatOpenAI(
    model="default_model", base_url=BASE_URL, api_key="not-needed", temperature=0, max_tokens=128
)

# Each chunk contains a fragment of the arguments; the sum of the chunks is the complete call.
first, *rest = model.bind_tools([calculator]).stream("请使用计算器工具计算 18 乘以 7。")
for call in sum(rest, first).tool_calls:
    print(call["name"], call["args"])
