"""A LangChain client, and a runner for the scripts in examples/."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from langchain_openai import ChatOpenAI

EXAMPLES = Path(__file__).parents[2] / "examples"
MULTIPLICATION_PROMPT = "请使用计算器工具计算 18 乘以 7。"


def create_langchain_model(server, **fields):
    defaults = {
        "model": "default_model",
        "api_key": "not-needed",
        "temperature": 0,
        "max_tokens": 128,
    }
    return ChatOpenAI(base_url=f"{server.base_url}/v1", **defaults | fields)


def run_example(server, name, *arguments):
    """Run examples/`name` and return its stdout lines.

    `http_proxy` is set to a closed port, so the example fails unless it bypasses the proxy.
    """
    environment = {k: v for k, v in os.environ.items() if k.lower() != "no_proxy"}
    environment["OPENAI_BASE_URL"] = f"{server.base_url}/v1"
    interpreter = sys.executable if name.endswith(".py") else "sh"
    command = [interpreter, EXAMPLES / name, *arguments]
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        environment["http_proxy"] = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        result = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()
