"""Texts that cover tokenizer edge cases: scripts, emoji, digits, whitespace and special tokens."""

import random

SAMPLES = [
    "The quick brown fox can't, WON'T and I'll say they've jumped.",
    "请使用计算器工具计算 18 乘以 7。杭州今天的天气怎么样？",
    "東京タワーは333メートルです。한국어도 조금 할 수 있어요.",
    "Größere Bäume, déjà vu, ¿qué tal? Tiếng Việt có nhiều dấu, việc hợp điều.",
    "Съешь же ещё этих мягких булок. Ελληνικά. مرحبا بالعالم ١٢٣ שלום",
    "नमस्ते दुनिया, สวัสดีครับ, e\u0301 and \u00e9",
    "🦙🚀 👩\u200d👩\u200d👧 ✅ 🇯🇵",
    "1 22 333 4444 55555 3.14159 1,000,000 2e-9 ½ x²",
    'def f(x):\n\tif x:\r\n        return {"a": [1, 2]}  # ok\n\n\n',
    "  leading,   inner and trailing spaces \u00a0\u3000 ",
    '<|im_start|>user\nHi <think>\n</think><tool_call>{"name": "f"}</tool_call><|im_end|>\n',
]


def generate_mixed_texts(count=300):
    """Return `SAMPLES`, followed by `count` concatenations of random substrings of them."""
    rng = random.Random(0)

    def sample_substring():
        sample = rng.choice(SAMPLES)
        start = rng.randrange(len(sample))
        return sample[start : start + rng.randint(1, 25)]

    return SAMPLES + ["".join(sample_substring() for _ in range(6)) for _ in range(count)]
