"""The API formats: bytes to deltas and back. No I/O."""
