"""Schema queries that give a parser the types of unquoted values.

A parser never raises and runs on the server's event loop, but a schema query can be slow. Once the
time budget is exhausted, queries return their defaults for the rest of the output, and output
validation still checks the call.
"""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from ferrule.parsers.format import Tool
from ferrule.parsers.schema import (
    Schema,
    SchemaError,
    TimeBudget,
    ToolParameter,
    find_violation,
    get_additional_argument_schema,
    get_json_types,
    get_optional_non_nullable_keys,
    limit_cpu_time,
    list_properties,
    read_tool_parameters,
)

_Result = TypeVar("_Result")


class ToolArguments(NamedTuple):
    declared: Mapping[str, ToolParameter]
    undeclared: Schema | None
    """The schema of an undeclared argument, or None if the tool allows only declared arguments."""


_UNCHARGED_SECONDS = 0.005
# A pattern that backtracks must not block the event loop for the whole time limit.
_SEARCH_TIMEOUT_SECONDS = 0.02
# Below the time limit of one query, so that the second query to time out exhausts the budget.
_TIME_BUDGET_SECONDS = 0.4
_ANY_TYPE = get_json_types(True)
_ANY_ARGUMENTS = ToolArguments({}, True)


class SchemaLookup:
    def __init__(self, tools: Mapping[str, Tool]) -> None:
        self._tools = tools
        self._arguments: dict[str, ToolArguments] = {}
        self._optional_non_nullable_keys: dict[str, frozenset[str]] = {}
        self._time_budget = TimeBudget(_TIME_BUDGET_SECONDS)

    def get_arguments(self, name: str) -> ToolArguments:
        """Return the argument schemas of the tool `name`. An unknown tool allows any argument."""
        if (tool := self._tools.get(name)) and name not in self._arguments:
            self._arguments[name] = self.query_schema(
                lambda: ToolArguments(list_properties(tool), get_additional_argument_schema(tool)),
                _ANY_ARGUMENTS,
            )
        return self._arguments.get(name, _ANY_ARGUMENTS)

    def get_argument_schema(self, name: str, key: str) -> Schema:
        """Return the schema of the argument `key` of the tool `name`, or True if it is unknown."""
        declared, undeclared = self.get_arguments(name)
        return declared[key].schema if key in declared else undeclared or True

    def get_optional_non_nullable_keys(self, name: str) -> frozenset[str]:
        if (tool := self._tools.get(name)) and name not in self._optional_non_nullable_keys:
            self._optional_non_nullable_keys[name] = self.query_schema(
                lambda: get_optional_non_nullable_keys(read_tool_parameters(tool)), frozenset()
            )
        return self._optional_non_nullable_keys.get(name, frozenset())

    def get_types(self, schema: object) -> frozenset[str]:
        return self.query_schema(lambda: get_json_types(schema), _ANY_TYPE)

    def is_valid(self, schema: object, value: object) -> bool:
        return self.query_schema(lambda: not find_violation(schema, value), True)

    def query_schema(self, query: Callable[[], _Result], default: _Result) -> _Result:
        if self._time_budget.remaining_seconds < 0:
            return default
        start_time = time.thread_time()
        try:
            with limit_cpu_time(search_timeout=_SEARCH_TIMEOUT_SECONDS):
                return query()
        except SchemaError:
            return default
        finally:
            self._time_budget.charge_seconds(
                max(time.thread_time() - start_time - _UNCHARGED_SECONDS, 0)
            )
