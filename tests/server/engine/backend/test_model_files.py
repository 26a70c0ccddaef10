"""Detection of changes to the model file of a running server."""

import os
import shutil

import pytest

from benchmarks.server_monitor import fetch_metric_totals
from benchmarks.servers import start_ferrule_server
from benchmarks.waiting import wait_until
from ferrule.server.engine.backend.model_files import ModelFiles
from tests.support.chat_requests import build_chat_body, post_chat_completion


def overwrite_file_in_place(source, destination):
    """Copy `source` over `destination`, preserving the inode and mtime of `destination`."""
    stat = destination.stat()
    shutil.copyfile(source, destination)
    os.utime(destination, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_server_changed_model_file_is_reloaded_with_its_template(small_model, tmp_path):
    served_path, new_path = tmp_path / "model.gguf", tmp_path / "new.gguf"
    shutil.copyfile(small_model, served_path)
    request = build_chat_body(max_tokens=1)
    with start_ferrule_server(served_path, ["--n-ctx", "512"]) as server:

        def render_prompt():
            return server.http.post("/apply-template", json=request).json().get("prompt", "")

        for replace_file, name in ((overwrite_file_in_place, "ModelA"), (os.replace, "ModelB")):
            post_chat_completion(server.http, request)
            assert (
                post_chat_completion(server.http, request).usage.prompt_tokens_details.cached_tokens
                > 0
            )
            new_phrase = f"named {name}".encode()
            new_path.write_bytes(small_model.read_bytes().replace(b"named SmolLM", new_phrase))
            replace_file(new_path, served_path)
            wait_until(lambda name=name: name in render_prompt())
            assert (
                post_chat_completion(server.http, request).usage.prompt_tokens_details.cached_tokens
                == 0
            )
        assert fetch_metric_totals(server)["engine_restarts_total"] >= 2
        assert "changed on disk" in server.log.read_text()


@pytest.fixture
def shards(tmp_path):
    paths = [tmp_path / f"model-0000{number}-of-00002.gguf" for number in (1, 2)]
    for path in paths:
        path.write_bytes(b"old")
    return paths


def test_model_files_write_to_later_shard_is_detected(shards):
    files = ModelFiles(shards[0])
    assert files.find_changed_shard() is None
    shards[1].write_bytes(b"newer")
    assert files.find_changed_shard() == shards[1]
    assert ModelFiles(shards[0]).fingerprint != files.fingerprint


def test_model_files_deleted_shard_is_not_a_change(shards):
    files = ModelFiles(shards[0])
    shards[1].unlink()
    assert files.find_changed_shard() is None
