"""The tools of the LangChain examples: the function `calculator` and the class `CitySearch`."""

import operator
from typing import Literal

from langchain_core.tools import BaseTool, tool
from pydantic import BaseModel, Field

OPERATIONS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}
CITIES = {
    "杭州": "杭州是浙江省的省会，以西湖和龙井茶闻名。",
    "成都": "成都是四川省的省会，以大熊猫和川菜闻名。",
}


@tool
def calculator(a: int, b: int, operation: Literal["add", "subtract", "multiply", "divide"]) -> str:
    """Add, subtract, multiply or divide two numbers."""
    return str(OPERATIONS[operation](a, b))


class CityQuery(BaseModel):
    city: str = Field(description="城市的中文名称")


class CitySearch(BaseTool):
    name: str = "city_search"
    description: str = "查询一个城市的资料。"
    args_schema: type[BaseModel] = CityQuery

    def _run(self, city: str) -> str:
        return CITIES.get(city, f"没有{city}的资料。")
