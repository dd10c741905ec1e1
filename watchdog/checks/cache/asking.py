from .target import cache_layout as cache_layout
