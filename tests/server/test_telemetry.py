"""Prometheus metrics and the access log."""

import json
import logging
import re
from pathlib import Path

import psutil
import pytest
from fastapi.testclient import TestClient

from benchmarks.server_monitor import fetch_metric_samples
from benchmarks.servers import start_ferrule_server
from benchmarks.waiting import wait_until
from ferrule.server.api.app import create_app
from ferrule.server.config import Settings
from ferrule.server.telemetry import configure_logging
from ferrule.server.telemetry.metrics import REGISTRY
from tests.support.chat_requests import (
    CHAT_PATH,
    UNBOUNDED_GENERATION,
    WEATHER_TOOL,
    build_chat_body,
    post_chat_completion,
    stream_chat_completion,
)

KEY = "sesame-4711"
TOOL_CALL_REQUEST = build_chat_body(
    "A private question",
    tools=[WEATHER_TOOL],
    tool_choice={"type": "function", "function": {"name": "get_weather"}},
    max_tokens=60,
)


@pytest.fixture(scope="module")
def server(small_model):
    flags = ["--n-ctx", "2048", "--api-key", KEY, "--log-format", "json"]
    with start_ferrule_server(small_model, [*flags, "--served-model-name", "tiny"]) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server


def sum_samples(samples, name, **labels):
    matches = [sample for sample in samples if sample.name == f"ferrule_{name}"]
    return sum(sample.value for sample in matches if labels.items() <= sample.labels.items())


def read_log(server):
    return [json.loads(line) for line in server.log.read_text().split("\n")[:-1]]


def wait_for_log_record(server, response):
    request_id = response.headers["x-request-id"]
    [line] = wait_until(lambda: [e for e in read_log(server) if e.get("request_id") == request_id])
    return line


def test_metrics_after_chat_requests_match_reported_usage(server):
    before = fetch_metric_samples(server)
    usages = [post_chat_completion(server.http, TOOL_CALL_REQUEST).usage for _ in range(2)]
    truncated = stream_chat_completion(
        server.http,
        TOOL_CALL_REQUEST | {"max_tokens": 3, "stream_options": {"include_usage": True}},
    )
    usages.append(truncated.usage)
    # The client receives a stream's last event before the request is added to the metrics.
    request_count = sum_samples(before, "http_requests_total", route=CHAT_PATH)
    wait_until(
        lambda: (
            sum_samples(fetch_metric_samples(server), "http_requests_total", route=CHAT_PATH)
            == request_count + 3
        )
    )
    after = fetch_metric_samples(server)

    def get_increase(name, **labels):
        return sum_samples(after, name, **labels) - sum_samples(before, name, **labels)

    assert get_increase("prompt_tokens_total", model="tiny") == sum(u.prompt_tokens for u in usages)
    assert get_increase("completion_tokens_total") == sum(u.completion_tokens for u in usages)
    cached = sum(u.prompt_tokens_details.cached_tokens for u in usages)
    assert get_increase("cached_tokens_total") == cached > 0
    accepted = sum(u.completion_tokens_details.accepted_prediction_tokens for u in usages)
    assert get_increase("drafted_tokens_total") >= get_increase("accepted_tokens_total") == accepted
    assert get_increase("tool_calls_total", outcome="valid") == 2
    assert get_increase("tool_calls_total", outcome="truncated") == 1
    assert get_increase("jobs_total", outcome="tool_calls") == 2
    assert (
        get_increase("time_to_first_token_seconds_count")
        == get_increase("job_duration_seconds_count")
        == 3
    )
    assert get_increase("http_requests_total", route=CHAT_PATH, status="200") == 3
    assert all(sample.name.startswith("ferrule_") for sample in after)


def test_access_log_for_chat_request_writes_one_line_without_prompt_or_key(server):
    response = server.http.post(CHAT_PATH, json=TOOL_CALL_REQUEST)
    line, usage = wait_for_log_record(server, response), response.json()["usage"]
    expected = {"route": CHAT_PATH, "status": 200, "model": "tiny", "outcome": "tool_calls"}
    expected |= {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
    assert expected.items() <= line.items()
    assert 0 < line["first_token_seconds"] <= line["seconds"]
    assert not re.search(f"private|{KEY}|/health|/metrics", server.log.read_text())


def test_access_log_for_rejected_request_includes_error_code(server):
    line = wait_for_log_record(
        server, server.http.post(CHAT_PATH, json=build_chat_body("a " * 3000))
    )
    assert (line["status"], line["outcome"]) == (400, "context_length_exceeded")


def test_metrics_for_cancelled_stream_decrement_running_gauge(server):
    request = build_chat_body("Count to 1000: 1, 2, 3, 4, 5,", stream=True, **UNBOUNDED_GENERATION)
    with server.http.stream("POST", CHAT_PATH, json=request) as response:
        wait_until(lambda: sum_samples(fetch_metric_samples(server), "jobs_running") == 1)
    assert wait_for_log_record(server, response)["outcome"] == "cancelled"
    wait_until(lambda: sum_samples(fetch_metric_samples(server), "jobs_running") == 0)


def test_metrics_with_client_supplied_names_omit_names_from_labels(server):
    post_chat_completion(server.http, build_chat_body(model="zebra", max_tokens=1))
    server.http.get("/v1/models/zebra")
    assert wait_for_log_record(server, server.http.get("/zebra%0A"))["path"] == "/zebra\n"
    assert "zebra" not in server.http.get("/metrics").text


def test_access_log_with_request_id_header_keeps_only_valid_id(server):
    def get_logged_request_id(request_id):
        response = server.http.get("/v1/models", headers={"x-request-id": request_id})
        return wait_for_log_record(server, response)["request_id"]

    assert get_logged_request_id("4f0c-77") == "4f0c-77"
    assert get_logged_request_id("a status=200").startswith("req_")


def test_metrics_without_api_key_returns_401(server):
    assert server.http.get("/metrics", headers={"authorization": ""}).status_code == 401


def test_telemetry_after_engine_restart_increments_counter_and_logs_json_error(server):
    for child in psutil.Process(server.process.pid).children():
        child.kill()
    wait_until(
        lambda: (
            sum_samples(fetch_metric_samples(server), "engine_restarts_total", model="tiny") == 1
        )
    )
    wait_until(lambda: server.http.get("/health").status_code == 200)
    assert "error" in {line["level"] for line in read_log(server)}


def test_access_log_for_unhandled_error_has_request_id_and_escapes_newlines(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    configure_logging("text")
    app = create_app(None, Settings())
    client = TestClient(app, raise_server_exceptions=False)
    forged = "\n00:00:00 INFO request status=200\r\x1b[1A\u2028x"

    @app.get("/crash")
    async def raise_error():
        logging.getLogger("ferrule").error("cannot read %s", forged)
        raise RuntimeError

    crashed = client.get("/crash")
    client.get("/a%0A00:00:00%20INFO%20status=200%0D%1B%E2%80%A8")
    text = capsys.readouterr().err
    logged, crash_line, not_found_line = [line for line in text.splitlines() if line[0] != " "]
    assert "\x1b" not in text
    assert "route=/crash status=500" in crash_line
    assert f"request_id={crashed.headers['x-request-id']}" in logged
    assert f"request_id={crashed.headers['x-request-id']}" in crash_line
    assert r'status=404 path="/a\n00:00:00 INFO status=200\r\u001b\u2028"' in not_found_line


def test_observability_page_compared_with_registry_lists_every_metric():
    documentation = (Path(__file__).parents[2] / "docs" / "observability.md").read_text()
    names = {m.name + ("_total" if m.type == "counter" else "") for m in REGISTRY.collect()}
    assert set(re.findall(r"`(ferrule_\w+)`", documentation)) == names
