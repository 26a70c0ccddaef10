"""Validates `api_key`. A key that YAML or a shell has dropped must not disable authentication."""

import re

from ferrule.server.config.variables import VARIABLE_REFERENCE

_QUOTED = re.compile(r"""["'“”‘’].*["'“”‘’]""", re.S)

YAML_QUOTING_HINT = "In YAML, quote a value that starts with punctuation, such as # & * or !"


def parse_api_keys(value: object) -> list[str]:
    """Read a comma-separated string or a list. No error message contains a key."""
    keys = value.split(",") if isinstance(value, str) else value
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise ValueError(f"It must be a string or a list of strings. {YAML_QUOTING_HINT}")
    keys = [key.strip() for key in keys]
    for key in keys:
        if not key:
            raise ValueError(
                f"A key is empty; to serve without a key, remove the setting. {YAML_QUOTING_HINT}"
            )
        if VARIABLE_REFERENCE.fullmatch(key) or "${" in key:
            raise ValueError(
                "A key is an unexpanded variable reference; set FERRULE_API_KEY to the key itself"
            )
        if _QUOTED.fullmatch(key):
            raise ValueError("A key is enclosed in literal quote characters; remove them")
    return keys


def describe_authentication(keys: list[str]) -> str:
    """Return the start-up log line about authentication."""
    if keys:
        return f"an API key is required ({len(keys)} configured)"
    return "no API key is required"
