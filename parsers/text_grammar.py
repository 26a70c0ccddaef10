"""Grammars for an output without tool calls, whose content is a choice or matches a pattern."""

from collections.abc import Iterable

from ferrule.parsers.format import Format
from ferrule.parsers.free_text import build_reasoning_rule
from ferrule.parsers.offer import GAP
from ferrule.parsers.schema import GrammarBuilder, literal
from ferrule.parsers.schema.lark import ANY_TEXT


def translate_choices_to_terminal(choices: Iterable[str]) -> str:
    """Return the body of a Lark terminal that matches exactly one of `choices`."""
    return " | ".join(map(literal, dict.fromkeys(choices)))


def build_text_grammar(
    terminal: str,
    format: Format | None = None,
    *,
    reasoning_open: bool = False,
    may_reason: bool = False,
) -> str:
    """Lark text for an output whose content matches `terminal`, the body of a Lark terminal.

    With `format`, the output is to be read by its parser, and may start with its reasoning and
    framing. Those tags are lazy lexemes, which take precedence over `terminal`.
    """
    builder = GrammarBuilder()
    content = builder.add_terminal(terminal)
    if format is None:
        return builder.render_grammar(content)

    def match_marker(marker: str) -> str:
        return builder.add_lazy_rule(f"{GAP} {literal(marker)}")

    # Whitespace after a tag must not count towards `terminal`, because the parser drops it.
    trimmed = builder.add_terminal(rf"{content} & ~(/\s/ {ANY_TEXT})")
    padded = builder.add_terminal(f"{GAP} {trimmed}")
    options = [content]
    after_marker = padded
    if format.framing:
        framing = builder.add(" | ".join(map(match_marker, format.framing)))
        options.append(f"{framing} {padded}")
        after_marker = f"{framing}? {padded}"
    if markers := format.reasoning:
        reasoning = build_reasoning_rule(builder, markers.end)
        if reasoning_open:
            options = [f"{reasoning} {after_marker}"]
        elif may_reason:
            options.append(f"{match_marker(markers.start)} {reasoning} {after_marker}")
    return builder.render_grammar(" | ".join(options))
