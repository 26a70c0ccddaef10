"""Find a template's source by its built-in name or its path."""

from importlib.resources import files
from pathlib import Path

from .errors import TemplateError

BUILTIN_TEMPLATES = ("alpaca", "chatml", "vicuna", "zephyr")


def load_template(name_or_path: str) -> str:
    """Return the Jinja source of a built-in template or of a file."""
    name = name_or_path.lower()
    builtin = files(__package__) / "builtin" / f"{name}.jinja"
    file = builtin if name in BUILTIN_TEMPLATES else Path(name_or_path).expanduser()
    try:
        return file.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise TemplateError(
            f"The chat template {name_or_path!r} is neither a file nor one of the built-in "
            f"templates: {', '.join(BUILTIN_TEMPLATES)}."
        ) from None
    except (OSError, UnicodeDecodeError) as error:
        raise TemplateError(f"Cannot read the chat template {name_or_path!r}: {error}") from error
