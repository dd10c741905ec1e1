"""Known-answer probes, which find a prefix cache or a KV transfer that returns wrong data."""
