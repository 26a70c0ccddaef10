"""A configured API key either takes effect or fails start-up, and is never printed."""

import pytest

from ferrule.server.cli import _build_parser
from ferrule.server.config import load_settings
from ferrule.server.errors import SetupError

KEY = "Xk29abc"


@pytest.fixture
def load_keys(tmp_path):
    def load_api_keys(text="", *flags):
        (tmp_path / "config.yaml").write_text(text)
        arguments = _build_parser().parse_args(["serve", *flags])
        return load_settings(vars(arguments), tmp_path / "config.yaml").api_key

    return load_api_keys


@pytest.mark.parametrize(
    "line",
    [
        *(f"api_key: {prefix}{KEY}" for prefix in ("#", "&", "*", "!", "!!", "!a!", "!env ")),
        *(f"api_key: {prefix}{KEY}" for prefix in "%@`|>[{'\","),
        *(f"api_key:\n  - good\n  - {prefix}{KEY}" for prefix in "#&*!"),
        *(f"api_key: {value}" for value in ("", '""', "' '", "~", "null", "[null]", "[[]]", "{}")),
        *(f"api_key: {value}" for value in ("$API_KEY", "'%API_KEY%'", "$(cat key)", "'{{ k }}'")),
        f"api_key: ${{{KEY}}}",
        f"api_key: sk-${{{KEY}}}",
        f"api_key: “{KEY}”",
        f"api_key: {{{KEY}}}",
        f"api_key: [*{KEY}, good]",
        f"api_key: [&{KEY} a, &{KEY} b]",
        f"api_key:{KEY}",
        f"api_key={KEY}: a",
        f"apikey: *{KEY}",
        f"chat_template_args:\n  thinking: true\n  api_key: {KEY}",
    ],
)
def test_load_settings_malformed_key_in_file_fails_without_printing_key(load_keys, line):
    with pytest.raises(SetupError, match=r"config\.yaml, line \d") as caught:
        load_keys(f"port: 8000\n{line}\nhost: 127.0.0.1\n")
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("[]", []),
        *((f"'{prefix}{KEY}'", [prefix + KEY]) for prefix in "#&*!$%"),
        (f"{KEY}#1 # comment", [f"{KEY}#1"]),
        ("!!str 123", ["123"]),
        ("'null'", ["null"]),
        ("a, b", ["a", "b"]),
        ("\n  - a\n  - b", ["a", "b"]),
    ],
)
def test_load_settings_valid_key_in_file_is_unchanged(load_keys, value, expected):
    assert load_keys(f"api_key: {value}") == expected


@pytest.mark.parametrize("value", ["", " ", ",", f"{KEY},", '""', f"'{KEY}'", f"${{{KEY}}}"])
def test_load_settings_malformed_key_in_variable_or_flag_fails_without_printing_key(
    load_keys, monkeypatch, value
):
    with pytest.raises(SetupError, match=r"^--api-key: api_key is invalid") as flag_error:
        load_keys("", "--api-key", value)
    monkeypatch.setenv("FERRULE_API_KEY", value)
    with pytest.raises(SetupError, match=r"^FERRULE_API_KEY: api_key is invalid") as variable_error:
        load_keys()
    assert KEY not in f"{flag_error.value} {variable_error.value}"


def test_load_settings_empty_key_in_file_overridden_by_variable_is_accepted(load_keys, monkeypatch):
    monkeypatch.setenv("FERRULE_API_KEY", KEY)
    assert load_keys("api_key:") == [KEY]


def test_load_settings_repeated_api_key_flag_keeps_every_key(load_keys):
    assert load_keys("", "--api-key", "a,b", "--api-key", "c") == ["a", "b", "c"]


def test_load_settings_lowercase_key_variable_is_read(load_keys, monkeypatch):
    monkeypatch.setenv("ferrule_api_key", KEY)
    assert load_keys() == [KEY]


@pytest.mark.parametrize("variable", ["FERRULE_API_KEY_FILE", "FERRULE_TOKEN", "FERRULE_KEY"])
def test_load_settings_unknown_credential_variable_without_key_fails(
    load_keys, monkeypatch, variable
):
    monkeypatch.setenv(variable, KEY)
    with pytest.raises(SetupError, match="goes in FERRULE_API_KEY"):
        load_keys()
    assert load_keys("api_key: a") == ["a"]
