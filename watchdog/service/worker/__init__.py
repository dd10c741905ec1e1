"""The watchdog on an engine's further hosts. It reports its ranks, and replaces them when told."""
