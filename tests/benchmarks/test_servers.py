import sys

import psutil
import pytest

from benchmarks.servers import ServerStartError, start_server

# Allocates 100 MB that a forked child shares, and serves the files of a directory.
FORKING_SERVER = """
import os, sys, time
from http.server import HTTPServer, SimpleHTTPRequestHandler
shared = b"x" * 100_000_000
if os.fork() == 0:
    time.sleep(60)
    os._exit(0)
os.chdir(os.environ["ROOT_DIRECTORY"])
HTTPServer((sys.argv[2], int(sys.argv[4])), SimpleHTTPRequestHandler).serve_forever()
"""


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux reports proportional memory")
def test_start_server_with_forked_child_counts_shared_memory_once_and_kills_child(tmp_path):
    (tmp_path / "health").write_text("ok")
    with start_server(
        [sys.executable, "-c", FORKING_SERVER], env={"ROOT_DIRECTORY": str(tmp_path)}
    ) as server:
        assert server.http.get("/health").text == "ok"
        [child] = psutil.Process(server.process.pid).children()
    assert 100e6 < server.memory.peak_bytes < 200e6
    assert server.process.returncode is not None
    _, alive = psutil.wait_procs([child], timeout=2)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_start_server_on_early_exit_reports_log():
    command = [sys.executable, "-c", "raise SystemExit('no such model')"]
    with pytest.raises(ServerStartError, match="status 1:\nno such model"), start_server(command):
        pass
