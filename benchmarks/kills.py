"""Kill the engine under load, and time each recovery. Exits with 1 on any fault."""

import argparse
import http
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from statistics import median

from benchmarks.report import format_environment, format_table, log_progress
from benchmarks.server_monitor import fetch_metric_totals, find_engine_process
from benchmarks.servers import RunningServer, start_ferrule_server
from benchmarks.soak import FLAGS, MODEL
from benchmarks.soak_requests import COMPLETIONS, SoakClient
from benchmarks.waiting import wait_until

MAX_RECOVERY_SECONDS = 5
_PROBE_REQUEST = {"prompt": "One", "max_tokens": 1}


@dataclass
class RecoveryResult:
    # Seconds from each signal until /health returns 200, and until a new request completes.
    health_seconds: list[float] = field(default_factory=list)
    response_seconds: list[float] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)


def run_kill_test(
    server: RunningServer,
    *,
    kills: int,
    clients: int,
    seed: int,
    kill_signal: signal.Signals = signal.SIGKILL,
) -> RecoveryResult:
    client, result, stop_event = SoakClient(server), RecoveryResult(), threading.Event()

    def run_client(client_index: int) -> Counter[str]:
        rng, outcomes = random.Random(f"{seed} {client_index}"), Counter[str]()
        while not stop_event.is_set():
            request = client.build_request(rng)
            response = client.send_request(request)
            if not (fault := response.find_fault(request)):
                outcomes["correct"] += 1
            elif b"the engine stopped unexpectedly" in response.body:
                outcomes["engine error"] += 1
            elif response.status == http.HTTPStatus.SERVICE_UNAVAILABLE:
                outcomes["unavailable"] += 1
                stop_event.wait(1)
            else:
                result.faults.append(f"{fault}: {request} {response}")
        return outcomes

    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(run_client, client_index) for client_index in range(clients)]
        try:
            rng = random.Random(seed)
            for _ in range(kills):
                time.sleep(rng.uniform(0, 2))
                _measure_recovery(server, kill_signal, result)
        finally:
            stop_event.set()
    result.outcomes = sum((future.result() for future in futures), Counter[str]())
    return result


def _measure_recovery(
    server: RunningServer, kill_signal: signal.Signals, result: RecoveryResult
) -> None:
    wait_until(lambda: fetch_metric_totals(server)["jobs_running"])
    find_engine_process(server).send_signal(kill_signal)
    kill_time = time.monotonic()
    wait_until(lambda: server.http.get("/health").is_server_error)
    wait_until(lambda: server.http.get("/health").is_success)
    result.health_seconds.append(time.monotonic() - kill_time)
    server.http.post(COMPLETIONS, json=_PROBE_REQUEST).raise_for_status()
    result.response_seconds.append(time.monotonic() - kill_time)
    log_progress(
        f"healthy after {result.health_seconds[-1]:.2f} s, "
        f"first response at {result.response_seconds[-1]:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hang", action="store_true", help="send SIGSTOP instead of SIGKILL")
    options = vars(parser.parse_args())
    kill_signal = signal.SIGSTOP if options.pop("hang") else signal.SIGKILL
    with start_ferrule_server(MODEL, FLAGS) as server:
        result = run_kill_test(server, kill_signal=kill_signal, **options)
    if kill_signal == signal.SIGKILL and max(result.response_seconds) > MAX_RECOVERY_SECONDS:
        result.faults.append(f"a recovery took more than {MAX_RECOVERY_SECONDS} s")
    rows = [
        [name, f"{median(seconds):.2f}", f"{max(seconds):.2f}"]
        for name, seconds in (
            ("healthy", result.health_seconds),
            ("first response", result.response_seconds),
        )
    ]
    print(
        format_environment({"model": MODEL, "signal": kill_signal.name} | options),
        format_table(["seconds until", "median", "max"], rows),
        format_table(
            ["requests", "count"], [*result.outcomes.items(), ("faults", len(result.faults))]
        ),
        sep="\n\n",
    )
    if result.faults:
        sys.exit("\n".join(result.faults[:20]))


if __name__ == "__main__":
    main()
