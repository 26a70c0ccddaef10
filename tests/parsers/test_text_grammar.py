"""Grammars for choices, regular expressions and GBNF, and their agreement with the parsers."""

import random
import re

import pytest

from ferrule.parsers import Content, create_parser, get_format, list_formats
from ferrule.parsers.gbnf import translate_gbnf_to_regex
from ferrule.parsers.schema import SchemaError, translate_regex_to_terminal
from ferrule.parsers.text_grammar import build_text_grammar, translate_choices_to_terminal
from tests.support.vocabularies import get_byte_vocabulary

REASONING_FORMATS = [format for format in list_formats().values() if format.reasoning]


def is_accepted(grammar, text):
    return get_byte_vocabulary().accepts_text(grammar, text)


def parse_content(format, text, reasoning_open=False):
    parser = create_parser(format, [], reasoning_open)
    events = parser.feed(text) + parser.finish()
    return "".join(event.text for event in events if isinstance(event, Content))


def test_choice_grammar_with_special_characters_accepts_only_the_choices():
    choices = ["a", "ab", "", " x ", 'a"\\/|.*', "杭州\n", "<think>", "\x00\x7f"]
    grammar = build_text_grammar(translate_choices_to_terminal(choices))
    assert all(is_accepted(grammar, choice) for choice in choices)
    assert not any(is_accepted(grammar, text) for text in ("b", "aa", " a", "a\n", "x", "杭"))


@pytest.mark.parametrize("format", REASONING_FORMATS, ids=lambda format: format.name)
@pytest.mark.parametrize("reasoning_open", [False, True])
def test_text_grammar_with_thinking_constrains_only_the_content(format, reasoning_open):
    terminal = translate_regex_to_terminal("[^]{3,40}")
    grammar = build_text_grammar(terminal, format, reasoning_open=reasoning_open, may_reason=True)
    start = "" if reasoning_open else format.reasoning.start
    reasoning = f"{start}{'Long reasoning. ' * 8}{format.reasoning.end}\n\n"
    assert is_accepted(grammar, reasoning + "yes")
    assert parse_content(format, reasoning + "yes", reasoning_open) == "yes"
    # Neither the tags nor the whitespace after them count as content.
    assert not is_accepted(grammar, reasoning + "no")
    assert not is_accepted(grammar, f"{start}a{format.reasoning.end}")
    assert is_accepted(grammar, "yes") != reasoning_open


def test_text_grammar_with_quoted_end_tag_continues_the_reasoning():
    format = get_format("hermes")
    grammar = build_text_grammar('"yes" | "no"', format, may_reason=True)
    text = "<think>The tag `</think>` ends this.</think>\n\nyes"
    assert is_accepted(grammar, text)
    assert parse_content(format, text) == "yes"


def test_text_grammar_with_harmony_allows_the_final_channel():
    format = get_format("gpt_oss")
    grammar = build_text_grammar('"yes" | "no"', format, may_reason=True)
    final = "<|channel|>final<|message|>no"
    for text in (final, f"{format.reasoning.start}Hmm.{format.reasoning.end}{final}"):
        assert is_accepted(grammar, text)
        assert parse_content(format, text) == "no"


@pytest.mark.parametrize("format", list_formats().values(), ids=lambda format: format.name)
def test_text_grammar_random_output_parses_to_matching_content(format):
    pattern = r"[a-c ]{2,4}\d"
    grammar = build_text_grammar(translate_regex_to_terminal(pattern), format)
    rng = random.Random(0)
    for _ in range(20):
        assert re.fullmatch(
            pattern, parse_content(format, get_byte_vocabulary().generate_random_text(grammar, rng))
        )


@pytest.mark.parametrize(
    ("source", "valid", "invalid"),
    [
        ('root ::= "yes" | "no"', ["yes", "no"], ["", "yesno"]),
        ('root ::= [a-z]+ "ing"', ["singing"], ["ing", "sin"]),
        ('# list\nroot ::= n ("," n){1,2}\r\nn ::= [0-9]', ["1,2", "1,2,3"], ["1", "1,2,3,4"]),
        (r'root ::= "\u00e9a\u0041\U0001F98A" [\u4e00-\u9fff]', ["éaA🦊州"], ["éaA🦊a"]),
        (r'root ::= "a.(*)/\"\\\n\[" [^"\\\]/]', ['a.(*)/"\\\n[x'], ['ab(*)/"\\\n[x']),
        ('root ::= . ("" | "ab")? |', ["\n", "xab", ""], ["xa"]),
    ],
)
def test_translate_gbnf_without_recursion_preserves_language(source, valid, invalid):
    grammar = build_text_grammar(translate_regex_to_terminal(translate_gbnf_to_regex(source)))
    assert [text for text in valid + invalid if is_accepted(grammar, text)] == valid


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('root ::= "(" root ")" | "x"', "'root' is recursive"),
        ('start ::= "x"', "no rule 'root'"),
        ("root ::= missing", "no rule 'missing'"),
        ('start: "x"', "not valid GBNF: Expected ::="),
        ('root ::= "x\\', "not valid GBNF"),
        ('root ::= "x"{²}', "not valid GBNF"),
        ("root ::= " + "(" * 5000, "nested too deeply"),
        ("#" * 100_000, "over the limit"),
        (
            "".join(f"r{n} ::= r{n + 1} r{n + 1}\n" for n in range(60)) + 'r60 ::= ""\nroot ::= r0',
            "with its rules inlined",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_translate_gbnf_invalid_or_unsupported_source_raises_with_cause(source, message):
    with pytest.raises(SchemaError, match=message):
        translate_gbnf_to_regex(source)
