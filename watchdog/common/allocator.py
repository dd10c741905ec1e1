"""Has the C library give large blocks back to the system as soon as they are freed.

By default glibc raises its mmap threshold as large blocks are freed, so prompts end up on the heap.
The heap then fragments, and the process grows to three times the size of its data.
"""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE = 256 << 10
"""Just above one read from a socket, which should stay on the heap."""
_SPARE = 16 << 20


def map_large_blocks() -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # musl does this by itself.
        mallopt(_M_MMAP_THRESHOLD, _LARGE)
        mallopt(_M_TRIM_THRESHOLD, _SPARE)
