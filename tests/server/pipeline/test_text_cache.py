from ferrule.server.pipeline import text_cache
from ferrule.server.pipeline.text_cache import TextCache


def test_text_cache_too_many_entries_evicts_least_recently_used(monkeypatch):
    monkeypatch.setattr(text_cache, "MAX_ENTRIES", 2)
    cache = TextCache()
    cache.store_text("a", "A")
    cache.store_text("b", "B")
    cache.get_text("a")
    cache.store_text("c", "C")
    assert list(map(cache.get_text, "abc")) == ["A", None, "C"]


def test_text_cache_large_texts_stay_within_character_limit(monkeypatch):
    monkeypatch.setattr(text_cache, "MAX_TOTAL_CHARACTERS", 5)
    cache = TextCache()
    for key, text in {"a": "AAA", "b": "BBB", "c": "CCCCCC"}.items():
        cache.store_text(key, text)
    assert list(map(cache.get_text, "abc")) == [None, "BBB", None]
