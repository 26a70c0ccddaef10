"""Patterns have their ECMAScript meaning in the grammar and in the validator."""

import itertools
import json
import random
import re

import pytest
import regress

from ferrule.parsers.schema import (
    GrammarBuilder,
    SchemaError,
    find_violation,
    translate_regex_to_terminal,
)
from tests.support.vocabularies import get_byte_vocabulary

accepts = get_byte_vocabulary().accepts_text

# pattern: (matching strings, other strings)
REGULAR_PATTERNS = {
    r"^[\u{4e00}-\u{9fff}]+$": (["杭州"], ["Bob", ""]),
    r"^\cA$": (["\x01"], ["cA"]),
    r"^[+--]$": (["+", ",", "-"], ["."]),
    r"^[a-z]+$": (["abc"], ["abc\n", "\nabc"]),
    r"^.$": (["😀", "\x85"], ["\n", "\r", "\u2028", "ab"]),
    r"^\s$": (["\ufeff", "\xa0", "\v"], ["\x85", "\x1c"]),
    r"^\d\w$": (["1_"], ["٣a", "1é"]),
    r"^[\S\d][^\W_]$": (["éa"], [" a", "a_"]),
    r"^\ud83d\ude00\u{1F601}$": (["😀😁"], ["😀"]),
    r"^\p{Script=Greek}[^\P{Lu}]$": (["βÉ"], ["aA", "βa"]),
    r"^[\b]\0\x41$": (["\b\0A"], ["b0A"]),
    r"^[^]$|[]": (["\n"], ["", "ab"]),
    r"(^|,)a($|,)": (["a", "b,a,c"], ["ba", "ab"]),
    r"^(\d+(\.|$)){3}$": (["1.2.3", "1.2.3."], ["1.2", "1.2.3.4"]),
    "^\U00050000$": (["\U00050000"], ["a"]),
    r"^(?i:é[^k])x$": (["Éax"], ["éKx", "é\u212ax", "éaX"]),
    # A count with spaces is literal text, not a repetition.
    r"^(a{ 9000 }){ 9000 }$": (["a{ 9000 }{ 9000 }"], ["aaa"]),
    # Syntax of Python and PCRE that the `u` flag rejects.
    r"(?i)\A(?P<word>ab){,2}\Z": (["", "aBAb"], ["ababab", "ab\n"]),
    r"^[\w-.]\-\_[[:upper:]]}$": (["--_A}"], ["+-_A}"]),
}
NON_REGULAR_PATTERNS = {
    r"^(?<y>\d)-\k<y>$": (["1-1"], ["1-2"]),
    r"^(?!-)[a-z-]+$": (["abc"], ["abc\n", "-a"]),
    r"(?<=a+)b": (["aab"], ["b"]),
    r"\bé|a\b": (["aé"], ["é", "ab"]),
    r"^(?:(a)|b)*\1$": (["ab", "aa"], ["a", "aba"]),
    r"^\1(a\1)$": (["a"], ["aa"]),
    r"(?m)^b$": (["a\rb\u2028"], ["ab"]),
    r"^a*+a?b$|^c++c": (["aab"], ["cc"]),
    r"^(a{0,9000}){0,9000}$": (["aaa"], ["b"]),
}
INVALID_PATTERNS = {
    "(": "unterminated group",
    "a)": "unmatched `)`",
    "[a": "unterminated character class",
    "*a": "nothing to repeat",
    "a{2,1}": "reversed repetition counts",
    "[b-a]": "reversed character range",
    r"\k<y>": "undefined group 'y'",
    r"(a)\2": "undefined group 2",
    r"\p{Nothing}": "unknown Unicode property",
    r"\u{110000}": "above U+10FFFF",
    r"\G": r"unsupported escape `\G`",
    "(?x) (a{ 9000 }){ 9000 }": "unsupported group `(?x`",
    "(?R)": "unsupported group `(?R`",
    "^(a{9000}){9000}$": "limit of 100,000",
    "((a{0999,}){999,1000}?){999}": "limit of 100,000",
    "((){9000}){9000}": "limit of 100,000",
    "(" * 33 + ")" * 33: "limit of 32 levels",
    "a" * 4097: "limit of 4,096 characters",
}


def build_string_grammar(pattern, *, strict):
    rules = GrammarBuilder()
    return rules.render_grammar(
        rules.add_json_rule({"type": "string", "pattern": pattern}, strict=strict)
    )


def is_valid(pattern, text):
    return find_violation({"pattern": pattern}, text) is None


def quote_text(text):
    return json.dumps(text, ensure_ascii=False)


@pytest.mark.parametrize("pattern", REGULAR_PATTERNS | NON_REGULAR_PATTERNS)
def test_validator_ecmascript_pattern_accepts_only_matches(pattern):
    matches, others = (REGULAR_PATTERNS | NON_REGULAR_PATTERNS)[pattern]
    assert [text for text in matches + others if is_valid(pattern, text)] == matches


@pytest.mark.parametrize("pattern", REGULAR_PATTERNS)
def test_grammar_regular_pattern_accepts_only_matches(pattern):
    matches, others = REGULAR_PATTERNS[pattern]
    grammar = build_string_grammar(pattern, strict=True)
    assert [text for text in matches + others if accepts(grammar, quote_text(text))] == matches


@pytest.mark.parametrize("pattern", NON_REGULAR_PATTERNS)
def test_grammar_non_regular_pattern_accepts_matches_and_fails_strict(pattern):
    matches, _ = NON_REGULAR_PATTERNS[pattern]
    grammar = build_string_grammar(pattern, strict=False)
    assert [text for text in matches if accepts(grammar, quote_text(text))] == matches
    with pytest.raises(SchemaError, match="`pattern` at"):
        build_string_grammar(pattern, strict=True)


def test_grammar_pattern_with_lookahead_enforces_regular_part():
    assert not accepts(build_string_grammar("^(?!-)[a-z]+$", strict=False), r'"abc\n"')


@pytest.mark.parametrize("pattern", INVALID_PATTERNS, ids=lambda pattern: pattern[:40])
def test_grammar_invalid_pattern_raises_with_keyword_and_reason(pattern):
    with pytest.raises(SchemaError, match=f"`pattern` .*{re.escape(INVALID_PATTERNS[pattern])}"):
        build_string_grammar(pattern, strict=False)


def test_translate_regex_to_terminal_regular_pattern_matches_whole_string():
    rules = GrammarBuilder()
    grammar = rules.render_grammar(rules.add_terminal(translate_regex_to_terminal(r'\d{2}/"|^no$')))
    samples = ['12/"', "no", 'x12/"', "no\n", ""]
    assert [text for text in samples if accepts(grammar, text)] == ['12/"', "no"]


@pytest.mark.parametrize(
    ("pattern", "construct"),
    [("(?=a)a", "lookahead"), (r"(a)\1", "backreference"), (r"\ba", "word boundary")],
)
def test_translate_regex_to_terminal_non_regular_pattern_names_construct(pattern, construct):
    with pytest.raises(SchemaError, match=construct):
        translate_regex_to_terminal(pattern)


def generate_pattern(rng, depth):
    terms = []
    for _ in range(rng.randint(1, 3)):
        quantifier = rng.choice(["", "", "", "*", "+", "?", "{2}", "{1,3}", "{3,}", "*?"])
        random_value = rng.random()
        if random_value < 0.2:
            terms.append(rng.choice(["^", "^", "$", "$", r"\b", r"\B"]))
        elif random_value < 0.6 or depth == 0:
            atoms = ["a", "b", "A", ".", r"\n", "[^a]", r"\W", r"[\sb]", r"\p{Lu}"]
            terms.append(rng.choice(atoms) + quantifier)
        else:
            body = "|".join(generate_pattern(rng, depth - 1) for _ in range(rng.randint(1, 2)))
            if random_value < 0.95:
                terms.append(f"({rng.choice(['', '', '?:', '?i:', '?s:'])}{body}){quantifier}")
            else:
                terms.append(f"({rng.choice(['?=', '?!', '?<=', '?<!'])}{body})")
    return "".join(terms)


@pytest.mark.parametrize("seed", range(4))
def test_grammar_and_validator_random_patterns_agree_with_regress(seed):
    rng = random.Random(seed)
    texts = ["".join(text) for size in range(4) for text in itertools.product("abA\n", repeat=size)]
    for _ in range(40):
        pattern = generate_pattern(rng, depth=1)
        reference = regress.Regex(pattern, "u")
        matches = [text for text in texts if reference.find(text)]
        assert [text for text in texts if is_valid(pattern, text)] == matches, pattern
        try:
            grammar, samples = build_string_grammar(pattern, strict=True), texts
        except SchemaError:
            grammar, samples = build_string_grammar(pattern, strict=False), matches
        assert [text for text in samples if accepts(grammar, quote_text(text))] == matches, pattern
