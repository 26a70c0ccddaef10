"""Hypothesis strategies for JSON values whose text resembles tool-call syntax."""

from hypothesis import strategies as st

SPECIAL_CHARACTERS = [
    *"\"'\\\n\t {}[]()<>,:=;`",
    "```",
    "</tool_call>",
    "</think>",
    "</function>",
    "null",
    "7",
]
TEXT = st.lists(st.sampled_from(SPECIAL_CHARACTERS) | st.characters(codec="utf-8"), max_size=8).map(
    "".join
)
KEYS = st.from_regex(r"[a-z_][a-z0-9_-]{0,5}", fullmatch=True)
NUMBERS = st.integers() | st.floats(-1e200, 1e200)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS | TEXT, inner, max_size=3),
    max_leaves=6,
)
