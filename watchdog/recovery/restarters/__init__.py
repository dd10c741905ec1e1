"""The restart backends, one in each module."""
