"""The engine's log lines that mean something. Any other line may hold a prompt, and is dropped."""

import re
from enum import StrEnum

MAX_LINE = 400


class Sign(StrEnum):
    WATCHDOG = "watchdog"
    NCCL = "nccl"
    OUT_OF_MEMORY = "out_of_memory"
    CUDA = "cuda"
    KV_TRANSFER = "kv_transfer"
    LOST_ABORT = "lost_abort"
    CRASH = "crash"
    COMPILING = "compiling"
    LOADING = "loading"
    STEP = "step"
    OTHER = "other"


_SIGNS = {
    Sign.STEP: r"(?:Prefill|Decode) batch[ ,.]|Avg generation throughput",
    Sign.WATCHDOG: r"watchdog (?:timeout|thread crashed)|Health check failed"
    r"|RPC call to \w+ timed out",
    Sign.NCCL: r"NCCL (?:error|WARN|timeout|communicator|watchdog)|nccl\w+Error|ProcessGroupNCCL"
    r"|Watchdog caught collective|DistBackendError|gloo/transport",
    Sign.OUT_OF_MEMORY: r"(?:CUDA|HIP) out of memory|OutOfMemoryError"
    r"|(?:Prefill|Decode) out of memory"
    r"|memory leak detected",
    Sign.CUDA: r"CUDA (?:error|kernel errors)|cudaError\w+|illegal memory access"
    r"|CUBLAS_STATUS_\w+|\bXid\b",
    Sign.KV_TRANSFER: r"KVTransferError|in KVPoll\.\w+|Lost connection with prefill"
    r"|(?:Prefill|Decode) (?:bootstrap|transfer|handshake) failed",
    Sign.LOST_ABORT: r"state was deleted in TokenizerManager",
    Sign.CRASH: r"hit an exception|SIGQUIT received|crashed with exit code|Initialization failed"
    r"|Signal SIGTERM received|Fatal Python error",
    Sign.COMPILING: r"DeepGEMM (?:JIT|warmup)|JIT (?:Pre-)?[Cc]ompil|torch\.compile"
    r"|Compiling (?:a|the) graph"
    r"|Capture [\w -]{0,40}(?:cuda|CUDA) graph begin|Capturing (?:batches|CUDA graph)"
    r"|[Aa]utotun(?:e|ing)",
    Sign.LOADING: r"Load weight (?:begin|end)|Loading \w+ checkpoint shards|Init torch distributed"
    r"|(?:Start u|U)pdate[_ ](?:engine )?weights",
    Sign.OTHER: r"fired up and ready|KV cache pool is full|Dropping (?:unclosed|malformed) DeepSeek"
    r"|Traceback \(most recent call last\)|File \"[^\"\s]{1,200}\.py\", line \d+, in [\w<>]+",
}
_SIGN = re.compile("|".join(f"(?P<{sign}>{pattern})" for sign, pattern in _SIGNS.items()))
_PREFIX = re.compile(r"\[[\w :.,-]{1,80}\] ?")
_REQUEST = re.compile(r"obj=|text[=\"']|prompt[=:\"']|input_ids|messages|content[=\"']|HTTP/1")
_EXCEPTION = re.compile(r"(?:\w+\.){0,6}\w{1,60}(?:Error|Exception)(?=:|$)")
_NAMES_TEXT = (Sign.OTHER, Sign.CRASH, Sign.COMPILING, Sign.LOADING)


def recognise(line: str) -> tuple[Sign, str] | None:
    """What a line means, and the part of it that is safe to keep."""
    line = line[:MAX_LINE].strip()
    if _REQUEST.search(line):
        return None
    if found := _SIGN.search(line):
        sign = Sign(found.lastgroup or Sign.OTHER)
        prefix = _PREFIX.match(line)
        # After these an exception's message may follow, and it can quote the request.
        kept = (prefix[0] if prefix else "") + found[0] if sign in _NAMES_TEXT else line
        return sign, "".join(filter(str.isprintable, kept))
    exception = _EXCEPTION.match(line)
    return (Sign.OTHER, exception[0]) if exception else None
