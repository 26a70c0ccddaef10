"""/v1/embeddings on all-MiniLM-L6-v2, through real clients."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from openai.types import CreateEmbeddingResponse

from benchmarks.server_monitor import find_engine_process
from benchmarks.servers import start_ferrule_server
from benchmarks.waiting import wait_until
from ferrule.server.limits import MAX_EMBEDDING_INPUTS
from tests.support.chat_requests import create_openai_client

TEXTS = ["The cat sleeps on the sofa.", "Interest rates rose again.", "Bake the bread for an hour."]
LARGE_REQUEST = {"input": ["word " * 250] * MAX_EMBEDDING_INPUTS}


@pytest.fixture(scope="module")
def server():
    with start_ferrule_server("all-minilm", ["--n-threads", "2"]) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with create_openai_client(server) as client:
        yield client


def embed_texts(client, texts, **options):
    response = client.embeddings.create(model="any", input=texts, **options)
    return np.array([item.embedding for item in response.data])


def test_embeddings_float_and_base64_return_same_unit_vectors(server, client):
    raw = server.http.post("/v1/embeddings", json={"input": TEXTS, "user": "x"}).json()
    response = CreateEmbeddingResponse.model_validate(raw)
    assert (response.model, [item.index for item in response.data]) == ("all-minilm", [0, 1, 2])
    assert response.usage.prompt_tokens == response.usage.total_tokens == 26
    vectors = embed_texts(client, TEXTS)
    np.testing.assert_array_equal(vectors, [item.embedding for item in response.data])
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)


def test_embeddings_with_dimensions_truncates_and_normalizes_vector(client):
    [full_vector], [truncated] = (
        embed_texts(client, TEXTS[0]),
        embed_texts(client, TEXTS[0], dimensions=64),
    )
    np.testing.assert_allclose(
        truncated, full_vector[:64] / np.linalg.norm(full_vector[:64]), atol=1e-6
    )


def test_embeddings_concurrent_requests_match_sequential(client):
    texts = [f"{text} Number {n}." for n in range(12) for text in TEXTS]
    with ThreadPoolExecutor(12) as pool:
        concurrent_vectors = np.concatenate(
            list(pool.map(lambda text: embed_texts(client, text), texts))
        )
    assert np.sum(concurrent_vectors * embed_texts(client, texts), axis=1).min() > 0.9999


def test_embeddings_with_langchain_store_retrieve_most_similar_text(server):
    embeddings = OpenAIEmbeddings(
        base_url=f"{server.base_url}/v1", api_key="none", check_embedding_ctx_length=False
    )
    store = InMemoryVectorStore.from_texts(TEXTS, embeddings)
    assert store.similarity_search("a napping kitten", k=1)[0].page_content == TEXTS[0]


@pytest.mark.parametrize(
    ("body", "param", "message"),
    [
        ({"input": [[104, 101], [119]]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [104, 101]}, "input", "check_embedding_ctx_length=False"),
        ({"input": ""}, "input", "not empty"),
        ({"input": ["a", None]}, "input", "text 1"),
        ({"input": []}, "input", "1 to 2048"),
        ({"input": ["a"] * 2049}, "input", "1 to 2048"),
        ({"input": ["a", "word " * 255]}, "input", "256 tokens, but input[1] has 257"),
        ({"input": "a" * 10**7}, "input", "10000000 bytes"),
        ({}, "input", "required"),
        ({"input": "a", "dimensions": 385}, "dimensions", "only 384"),
        ({"input": "a", "dimensions": 0}, "dimensions", "1"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "base64"),
    ],
)
def test_embeddings_invalid_request_is_rejected(body, param, message, server):
    response = server.http.post("/v1/embeddings", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert message in response.json()["error"]["message"]


def test_embeddings_lone_surrogate_is_dropped(server):
    truncated, expected = (
        server.http.post("/v1/embeddings", content=b'{"input": "hi %s"}' % end).json()["data"]
        for end in (rb"\ud83d", b"")
    )
    assert truncated == expected


def test_embeddings_client_disconnect_aborts_request(server, client):
    engine = find_engine_process(server, "embedding_worker")
    texts = LARGE_REQUEST["input"]
    sample_size = len(texts) // 64

    def measure_cpu_seconds(send_request):
        start = engine.cpu_times().user
        send_request()
        wait_until(lambda: engine.cpu_percent(0.5) < 3)
        return engine.cpu_times().user - start

    def send_and_disconnect():
        with pytest.raises(httpx.ReadTimeout):
            server.http.post(
                "/v1/embeddings", json=LARGE_REQUEST, timeout=httpx.Timeout(None, read=1)
            )

    sample_seconds = measure_cpu_seconds(lambda: embed_texts(client, texts[:sample_size]))
    full_request_seconds = sample_seconds * len(texts) / sample_size
    assert measure_cpu_seconds(send_and_disconnect) < full_request_seconds / 2


def test_embeddings_large_request_blocks_no_small_request_and_fails_on_engine_exit(server, client):
    engine = find_engine_process(server, "embedding_worker")
    idle_cpu_seconds = engine.cpu_times().user
    with ThreadPoolExecutor() as pool:
        large_response = pool.submit(server.http.post, "/v1/embeddings", json=LARGE_REQUEST)
        wait_until(lambda: engine.cpu_times().user > idle_cpu_seconds + 0.5)
        before = embed_texts(client, TEXTS)
        assert not large_response.done()
        engine.kill()
        assert large_response.result().status_code == 503
    wait_until(lambda: server.http.get("/health").status_code == 200)
    np.testing.assert_allclose(embed_texts(client, TEXTS), before, atol=1e-3)


def test_embeddings_overlong_input_with_trim_embeds_prefix(client):
    with start_ferrule_server("all-minilm", ["--context-overflow", "trim"]) as trim_server:
        response = trim_server.http.post(
            "/v1/embeddings", json={"input": "word " * 254 + "cat " * 10**5}
        )
    [expected] = embed_texts(client, "word " * 254)
    assert expected @ response.json()["data"][0]["embedding"] > 0.9999
    assert response.headers["X-Ferrule-Trimmed-Inputs"] == "1"
