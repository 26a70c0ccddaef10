"""Short, seeded runs of the parser fuzzer and the API fuzzer."""

import subprocess
import sys

import pytest

from tests.fuzz import api


def test_parser_fuzzer_with_fixed_seed_finds_no_failure(tmp_path):
    pytest.importorskip("atheris")
    options = ["-seed=1", "-runs=500", f"-artifact_prefix={tmp_path}/"]
    command = [sys.executable, "-m", "tests.fuzz.parsers", *options]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert "Done 500 runs" in result.stderr


def test_api_fuzzer_with_fixed_seed_finds_no_server_error():
    assert api.run_schemathesis(["--phases", "fuzzing", "--seed", "1", "--max-examples", "8"]) == 0
