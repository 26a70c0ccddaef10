"""The CLI accepts every ferrule command and flag in docs/migrating.md."""

import re
import shlex
from pathlib import Path

import pytest

from ferrule.server.cli import _build_parser
from ferrule.server.config import load_settings

GUIDE = (Path(__file__).parents[1] / "docs" / "migrating.md").read_text().replace("\\\n", "")
FERRULE_COLUMN = "\n".join(re.findall(r"^\|.*\|(.*)\|$", GUIDE, re.MULTILINE))
COMMANDS = [
    *re.findall(r"^ferrule ([a-z]+ .*--.*|pull .*)$", GUIDE, re.MULTILINE),
    *re.findall(r"`ferrule ([^`]+)`", FERRULE_COLUMN),
    *(f"serve {flags}" for flags in re.findall(r"`(--[\w-]+ [^`]+)`", FERRULE_COLUMN)),
]


@pytest.mark.parametrize("command", COMMANDS)
def test_cli_with_migration_guide_command_accepts_arguments(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model.gguf", "template.jinja"):
        Path(name).touch()
    arguments = shlex.split(command)
    flags = vars(_build_parser().parse_args(arguments))
    if arguments[0] == "serve":
        assert load_settings(flags).model_fields_set
