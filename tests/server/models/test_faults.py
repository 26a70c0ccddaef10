"""Downloads and conversions in subprocesses, with disk failures and SIGKILL."""

import os
import subprocess
import sys
from contextlib import suppress

import pytest

from benchmarks.waiting import wait_until
from tests.support.checkpoints import write_checkpoint, write_gguf

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits and signals")

GGUF_REPO, CHECKPOINT_REPO = "owner/model-GGUF", "owner/model"
# File permissions apply to root only without CAP_DAC_OVERRIDE.
UNPRIVILEGED = (
    ["setpriv", "--bounding-set=-dac_override"] if os.name == "posix" and not os.geteuid() else []
)


@pytest.fixture
def home_directory(tmp_path):
    (directory := tmp_path / "home").mkdir()
    return directory


@pytest.fixture
def start_pull(hub, home_directory):
    write_gguf(hub.root / GGUF_REPO / "m.gguf")
    write_checkpoint(hub.root / CHECKPOINT_REPO)
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(home_directory / "hf"),
        "XDG_CACHE_HOME": str(home_directory),
    }

    def start_process(ref, wrapper=(), stderr=subprocess.PIPE):
        command = [*wrapper, sys.executable, "-B", "-m", "ferrule.server", "pull", ref]
        return subprocess.Popen(
            command, env=env | {"TERM": "xterm"}, stdout=subprocess.PIPE, stderr=stderr, text=True
        )

    return start_process


def wait_for_exit(process, status=0):
    stdout, stderr = process.communicate()
    assert process.returncode == status, stderr
    assert "Traceback" not in stderr
    return stderr if status else stdout.strip()


def list_partial_files(home_directory):
    return [*home_directory.rglob("*.incomplete"), *home_directory.rglob("scratch-*")]


def test_pull_after_killed_download_removes_partial_file(start_pull, hub, home_directory):
    hub.downloads_enabled.clear()
    with start_pull(GGUF_REPO) as killed:
        wait_until(lambda: list_partial_files(home_directory))
        killed.kill()
    hub.downloads_enabled.set()
    assert (home_directory / wait_for_exit(start_pull(GGUF_REPO))).read_bytes() == (
        hub.root / GGUF_REPO / "m.gguf"
    ).read_bytes()
    assert list_partial_files(home_directory) == []


def test_pull_in_concurrent_processes_downloads_and_converts_once(start_pull, hub, home_directory):
    hub.downloads_enabled.clear()
    first = start_pull(CHECKPOINT_REPO)
    wait_until(lambda: list_partial_files(home_directory))
    second = start_pull(CHECKPOINT_REPO)
    assert any("Waiting for another process" in line for line in second.stderr)
    hub.downloads_enabled.set()
    assert wait_for_exit(first) == wait_for_exit(second)
    assert sorted(hub.downloads) == sorted(set(hub.downloads))


@pytest.mark.parametrize("stage", ["download", "import"])
def test_pull_with_full_disk_fails_and_leaves_no_partial_file(
    stage, start_pull, hub, home_directory
):
    ref = CHECKPOINT_REPO if stage == "download" else str(hub.root / CHECKPOINT_REPO)
    assert "disk space" in wait_for_exit(start_pull(ref, ["prlimit", "--fsize=100000"]), status=1)
    assert list_partial_files(home_directory) == list(home_directory.rglob("*.gguf")) == []
    assert wait_for_exit(start_pull(ref)).endswith("model-Q4_K_M.gguf")


def test_pull_with_read_only_cache_succeeds_only_for_stored_model(start_pull, hub, home_directory):
    stored = wait_for_exit(start_pull(CHECKPOINT_REPO))
    subprocess.run(["chmod", "-R", "a-w", home_directory], check=True)
    assert wait_for_exit(start_pull(CHECKPOINT_REPO, UNPRIVILEGED)) == stored
    for ref in (f"{CHECKPOINT_REPO}:Q8_0", GGUF_REPO):
        assert "Check the permissions" in wait_for_exit(start_pull(ref, UNPRIVILEGED), status=1)


def test_pull_with_terminal_or_pipe_prints_progress_bars_only_to_terminal(start_pull, hub):
    import pty
    import termios

    controller_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 100))
    terminal_output = b""
    with (
        start_pull(CHECKPOINT_REPO, stderr=terminal_fd),
        open(controller_fd, "rb", buffering=0) as output,
    ):
        os.close(terminal_fd)
        with suppress(OSError):  # Raised once the child closes `terminal_fd`.
            while True:
                terminal_output += output.read(4096)
    for text in ("Downloading bytes", "Converting", "Quantizing", "100%"):
        assert text in terminal_output.decode()

    write_checkpoint(hub.root / "owner/other")
    _, stderr = start_pull("owner/other").communicate()
    assert [line.split()[2] for line in stderr.splitlines()] == ["Fetching"] * 2 + ["Importing"]
