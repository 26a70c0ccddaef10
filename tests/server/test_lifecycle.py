"""Request cancellation, and restart and shutdown of the API and engine processes."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from benchmarks.server_monitor import fetch_metric_totals, find_engine_process
from benchmarks.servers import start_ferrule_server
from benchmarks.waiting import wait_until
from tests.support.chat_requests import (
    CHAT_PATH,
    UNBOUNDED_GENERATION,
    build_chat_body,
    post_chat_completion,
)
from tests.support.processes import has_process_exited, is_process_idle


@pytest.mark.parametrize("streamed", [True, False])
def test_chat_disconnect_during_prefill_aborts_request(small_server, streamed):
    request = build_chat_body(f"{streamed} " * 1200, stream=streamed, max_tokens=1)
    with pytest.raises(httpx.ReadTimeout):
        small_server.http.post(CHAT_PATH, json=request, timeout=0.3)
    wait_until(lambda: is_process_idle(find_engine_process(small_server)))
    # Prefilled tokens stay cached, so `cached_tokens` is the offset of the abort.
    usage = post_chat_completion(small_server.http, request | {"stream": False}).usage
    assert usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens - 100


def test_chat_disconnect_during_decode_aborts_request(small_server):
    with small_server.http.stream(
        "POST", CHAT_PATH, json=build_chat_body(stream=True, **UNBOUNDED_GENERATION)
    ) as response:
        next(line for line in response.iter_lines() if "content" in line)
    post_chat_completion(small_server.http, build_chat_body(max_tokens=1))
    post_chat_completion(small_server.http, build_chat_body(max_tokens=1))
    # The watchdog of an idle engine uses some CPU time, so sample several intervals.
    assert any(is_process_idle(find_engine_process(small_server)) for _ in range(4))


def parse_events(response):
    return [line.removeprefix("data: ") for line in response.text.splitlines() if line]


def test_engine_after_sigkill_or_sigstop_restarts_and_exits_with_server(small_model):
    with start_ferrule_server(small_model, ["--n-ctx", "4096"]) as server:
        for inject_fault in (psutil.Process.kill, psutil.Process.suspend):
            with server.http.stream(
                "POST", CHAT_PATH, json=build_chat_body(stream=True, **UNBOUNDED_GENERATION)
            ) as response:
                lines = response.iter_lines()
                next(lines)
                inject_fault(find_engine_process(server))
                assert "engine_unavailable" in [line for line in lines if line][-1]
            assert server.http.get("/v1/models").status_code == 503
            health = server.http.get("/health")
            assert (health.status_code, health.headers["retry-after"]) == (503, "1")
            wait_until(lambda: server.http.get("/health").is_success)
            assert (
                post_chat_completion(server.http, build_chat_body(max_tokens=2))
                .choices[0]
                .message.content
            )
        assert fetch_metric_totals(server)["engine_restarts_total"] == 2
        assert "Traceback" not in server.log.read_text()

        children = psutil.Process(server.process.pid).children()
        if psutil.LINUX:
            find_engine_process(server).suspend()
        server.process.kill()
        wait_until(lambda: all(map(has_process_exited, children)))


def test_server_with_full_queue_rejects_requests_and_drains_on_sigterm(small_model):
    flags = ["--n-ctx", "8192", "--max-queue", "1"]
    with start_ferrule_server(small_model, flags) as server, ThreadPoolExecutor() as clients:

        def submit_request(request, *, expected_metrics):
            response = clients.submit(server.http.post, CHAT_PATH, json=request)
            wait_until(lambda: expected_metrics.items() <= fetch_metric_totals(server).items())
            return response

        running = submit_request(
            build_chat_body("a " * 200, stream=True, **UNBOUNDED_GENERATION),
            expected_metrics={"jobs_running": 1},
        )
        # These prompts exceed the free KV cells while the first request runs.
        waiting = submit_request(
            build_chat_body("0" * 8000, stream=True), expected_metrics={"jobs_waiting": 1}
        )
        unstreamed = submit_request(
            build_chat_body("1" * 8000), expected_metrics={"jobs_waiting": 2}
        )
        rejected = server.http.post(CHAT_PATH, json=build_chat_body())
        assert (rejected.status_code, rejected.headers["retry-after"]) == (429, "1")

        children = psutil.Process(server.process.pid).children()
        server.process.terminate()
        server.process.wait(60)
        wait_until(lambda: all(map(has_process_exited, children)))
        assert unstreamed.result().status_code == 503
        for stream in (running, waiting):
            assert (
                "shutting down" in json.loads(parse_events(stream.result())[-1])["error"]["message"]
            )
        assert json.loads(parse_events(waiting.result())[1])["choices"][0]["delta"] == {}
        log = server.log.read_text()
    assert "layers: 31 on " in log
    assert "Traceback" not in log
