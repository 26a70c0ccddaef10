"""Environment variable references in values that no shell has expanded."""

import os
import re
from pathlib import Path

# Matches a variable reference in shell, Kubernetes, Windows or template syntax. A mixed-case name
# such as `$Xk29abc` is more likely a literal value, and does not match.
VARIABLE_REFERENCE = re.compile(
    r"\$[A-Z_][A-Z0-9_]*|\$\{.*\}|\$\(.*\)|\$env:\w+|%[A-Z_][A-Z0-9_]*%|\{\{.*\}\}"
)
_SHELL_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")
_NOT_DIRECTORY_NAMES = {"", "0", "auto", "disabled", "false", "no", "none", "null", "off"}


def expand_cache_directory(value: object) -> object:
    """Expand `~` and `$NAME` in `value`. Reject `_NOT_DIRECTORY_NAMES` and other references."""
    if not isinstance(value, str):
        return value
    if value.strip().lower() in _NOT_DIRECTORY_NAMES:
        raise ValueError(
            "It must be a directory. Remove the setting to use the default, or set "
            "prompt_cache_disk_mb to 0 to disable the disk cache"
        )
    path = os.path.expanduser(_SHELL_VARIABLE.sub(_read_variable, value))
    if path.startswith("~") or VARIABLE_REFERENCE.search(path):
        raise ValueError("Only ~, $NAME and ${NAME} are expanded, and ~USER for an existing user")
    return Path(path)


def _read_variable(reference: re.Match[str]) -> str:
    name = reference[1] or reference[2]
    if not (value := os.environ.get(name)):
        raise ValueError(f"The environment variable {name} is empty or not set")
    return value
