"""Several replicas behind one address, on Ray Serve.

    client -> Ray's proxy -> Gateway -> Ray's consistent-hash router -> Replica -> its engine

The proxy chooses a replica before it has read the body, and the tools are in the body. So a gateway
reads the body, and gives the router a session id made from the tools. Ray selects the replica for
each id, the fallback when that replica is at capacity, and the replica count.
"""

from ferrule.server.cluster.application import build

__all__ = ["build"]
