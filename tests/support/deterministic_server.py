"""A server whose output depends only on the request, if requests are sent sequentially."""

from benchmarks.servers import start_ferrule_server


def start_deterministic_server(model_path, *, n_ctx):
    """Start a server with fixed batch shapes.

    Rounding depends on the batch shape. By default the shape varies with the prefix cache, draft
    tokens and the machine's speed, so a response can change where two logits are nearly equal.
    """
    flags = ["--no-drafts", "--prompt-cache-size", "0", "--n-batch", "64"]
    return start_ferrule_server(model_path, ["--n-ctx", str(n_ctx), *flags])
