"""SGLang's own radix cache and DeepSeek V4's top-k. Run by the engine's interpreter."""

import json
import sys
from array import array

import torch
from sglang.srt.layers.attention.dsv4.indexer import topk_transform_pytorch_vectorized
from sglang.srt.mem_cache.base_prefix_cache import InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixCache, RadixKey

PAGE, TOP_K, COMPRESSION = 256, 512, 4
CACHES = {eagle: RadixCache.create_simulated(page_size=PAGE) for eagle in (False, True)}
CACHES[True].is_eagle = True


def match(tokens, limit, salt, eagle):
    """How many tokens come from the cache, if at most `limit` may. All are cached afterwards."""
    cache, key = CACHES[eagle], lambda ids: RadixKey(array("q", ids), salt)
    found = cache.match_prefix(MatchPrefixParams(key=key(tokens[:limit])))
    cache.insert(InsertParams(key=key(tokens)))
    return found.device_prefix_len


def indexer_matters(tokens):
    """Whether other contents of the indexer's cache make attention pick other positions."""
    size, picks = tokens // COMPRESSION, []
    for seed in range(2):
        scores = torch.rand(1, size, generator=torch.Generator().manual_seed(seed))
        pages, picked = torch.arange(size)[None].int(), torch.empty(1, TOP_K, dtype=torch.int32)
        topk_transform_pytorch_vectorized(scores, torch.tensor([size]), pages, picked, 64)
        picks.append(set(picked[0].tolist()))
    return picks[0] != picks[1]


for line in sys.stdin:
    name, *arguments = json.loads(line)
    print("=", json.dumps(globals()[name](*arguments)), flush=True)
