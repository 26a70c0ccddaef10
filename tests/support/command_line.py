"""Runs the `ferrule` command in a child process."""

import os
import subprocess
import sys


def run_ferrule(*arguments, **variables):
    command = [sys.executable, "-m", "ferrule.server", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", timeout=120, env=os.environ | variables
    )
