"""Chat requests that exceed a limit, each with a substring of its expected error message."""

import json
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.bfcl import Json
from ferrule.server import limits

USER_MESSAGE = {"role": "user", "content": "Hello."}
STRING_SCHEMA = {"type": "string"}
_MAX_PAYLOAD_BYTES = limits.MAX_BODY_BYTES - 1000


class OverLimitRequest(NamedTuple):
    build_body: Callable[[], str]
    expected_message: str


def build_tool(name: str, parameters: Json) -> Json:
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def build_tool_call_message(arguments: str) -> Json:
    call = {"id": "1", "function": {"name": "save", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def _build_chat_body(**fields: object) -> str:
    return json.dumps({"messages": [USER_MESSAGE], "max_tokens": 1} | fields)


def _build_content_body(content: object) -> str:
    return _build_chat_body(messages=[{"role": "user", "content": content}])


def _build_metadata_body(text: str) -> str:
    return f'{_build_chat_body()[:-1]}, "metadata": {text}}}'


def _build_max_size_body(item: str) -> str:
    return _build_metadata_body(f"[{f'{item},' * (_MAX_PAYLOAD_BYTES // (len(item) + 1))}0]")


def _build_schema_body(schema: Json) -> str:
    return _build_chat_body(
        response_format={"type": "json_schema", "json_schema": {"schema": schema}}
    )


def _build_ref_chain(levels: int, wrap_ref: Callable[[Json], Json]) -> Json:
    definitions = {f"d{n}": wrap_ref({"$ref": f"#/$defs/d{n + 1}"}) for n in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{levels}": STRING_SCHEMA}}


def _build_object_schema(schemas: list[Json]) -> Json:
    return {"properties": {f"p{n}": schema for n, schema in enumerate(schemas)}}


def _build_array_call(count: int) -> Json:
    return build_tool_call_message(f'{{"a": [{"0," * count}0]}}')


OVER_LIMIT_REQUESTS = {
    "33 MiB body": OverLimitRequest(lambda: _build_content_body("x" * 33 * 2**20), "32 MiB"),
    "JSON 100,000 deep": OverLimitRequest(
        lambda: _build_metadata_body("[" * 100_000 + "]" * 100_000), "150 levels of nesting"
    ),
    "past arguments 900 deep": OverLimitRequest(
        lambda: _build_chat_body(
            messages=[build_tool_call_message('{"a":' * 900 + "0" + "}" * 900)]
        ),
        "150 levels of nesting",
    ),
    "32 MiB of arrays": OverLimitRequest(
        lambda: _build_max_size_body("[]"), "200,000 objects and arrays"
    ),
    "32 MiB of zeros": OverLimitRequest(lambda: _build_max_size_body("0"), "1,000,000 values"),
    "values spread over past calls": OverLimitRequest(
        lambda: _build_chat_body(messages=[_build_array_call(100_000)] * 100), "1,000,000 values"
    ),
    "32 MiB of long integers": OverLimitRequest(
        lambda: _build_max_size_body("9" * 4000), "400 digits"
    ),
    "900,000 invalid content parts": OverLimitRequest(
        lambda: _build_content_body([0] * 900_000), "messages[0].content"
    ),
    "20,001 messages": OverLimitRequest(
        lambda: _build_chat_body(messages=[USER_MESSAGE] * 20_001), "20"
    ),
    "1,025 tools": OverLimitRequest(
        lambda: _build_chat_body(tools=[build_tool(f"t{n}", {}) for n in range(1025)]), "024"
    ),
    "n of 17": OverLimitRequest(lambda: _build_chat_body(n=17), "16"),
    "65 stop strings": OverLimitRequest(lambda: _build_chat_body(stop=["x"] * 65), "64"),
    "a long stop string": OverLimitRequest(lambda: _build_chat_body(stop="x" * 1025), "1024"),
    "30 MB of text": OverLimitRequest(
        lambda: _build_content_body("word " * 6_000_000), "prompt is too long"
    ),
    "1 MB of text": OverLimitRequest(
        lambda: _build_content_body("word " * 200_000), "prompt is too long"
    ),
    "7 MB of <": OverLimitRequest(
        lambda: _build_content_body("<" * 7_000_000), "prompt is too long"
    ),
    "1,000 tools of ten arguments": OverLimitRequest(
        lambda: _build_chat_body(
            tools=[
                build_tool(f"t{n}", _build_object_schema([STRING_SCHEMA] * 10)) for n in range(1000)
            ]
        ),
        "6,000 properties",
    ),
    "schema 100 deep": OverLimitRequest(
        lambda: _build_schema_body(_build_ref_chain(100, lambda ref: _build_object_schema([ref]))),
        "64 levels",
    ),
    "$ref 50 deep": OverLimitRequest(
        lambda: _build_schema_body(_build_ref_chain(50, lambda ref: ref)), "32 levels"
    ),
    "$ref that doubles": OverLimitRequest(
        lambda: _build_schema_body(_build_ref_chain(14, lambda ref: {"allOf": [ref, ref]})),
        "10,000 schemas",
    ),
    "a long pattern": OverLimitRequest(
        lambda: _build_schema_body({"pattern": "[" * 5000}), "4,096 characters"
    ),
    "a pattern that backtracks": OverLimitRequest(
        lambda: _build_schema_body({"enum": ["a" * 100], "pattern": "^(a|aa)+(?=b)"}), "time limit"
    ),
    "nested repetition counts": OverLimitRequest(
        lambda: _build_schema_body(
            _build_object_schema([{"pattern": f"(.{{99}}){{{900 + n}}}"} for n in range(99)])
        ),
        "100,000 elements",
    ),
}
