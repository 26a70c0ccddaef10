"""The KV cache: shared prefixes on the device, with tiers in host RAM and on disk."""
