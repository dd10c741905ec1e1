"""Recognises known lines of the engine's log. Any other line may hold a prompt, and is dropped.

A line is known only by how its message begins. The same words further on may be a prompt that an
error quotes, a name in a stack dump, or a flag among the server's arguments.
"""

import re
from enum import StrEnum

from ..common.maintenance_routes import PAUSES

MAX_LINE = 400


class LogEvent(StrEnum):
    WATCHDOG = "watchdog"
    NCCL = "nccl"
    OUT_OF_MEMORY = "out_of_memory"
    CUDA = "cuda"
    KV_TRANSFER = "kv_transfer"
    KV_CANARY = "kv_canary"
    LOST_ABORT = "lost_abort"
    CRASH = "crash"
    COMPILING = "compiling"
    LOADING = "loading"
    PAUSED = "paused"
    RESUMED = "resumed"
    STEP = "step"
    OTHER = "other"


# What loggers put before a message. One line can have several of these.
_DATED = r"\[\d{4}-\d\d-\d\d [\w :.,-]{1,70}\]"
_PREFIXES = (
    _DATED,  # SGLang
    r"\([\w :=-]{1,40} pid=\d+[\w ,=.]{0,30}\)",  # vLLM and Ray
    r"[A-Z]{4,8} \d\d-\d\d [\d:.]+ \[[\w./-]{1,80}:\d+\]",  # vLLM
    r"\[rank\d+\]:|\[[IWEF][\d :.]+\w+\.\w+:\d+\]|\[(?:PG [\w ():]{1,80})?Rank \d+\]",  # PyTorch
    r"[\w.-]{1,64}:\d+:\d+ \[\d+\](?: [\w./]+:\d+)?",  # NCCL
    r"\[TileLang:[\w.:]{1,60}\](?: \(\w+\.py:\d+\))?:",
    r"- [A-Z]+ - (?:\w+\.py:\d+ - )?flashinfer\.jit:",
    r"\d{4}-\d\d-\d\d[ T][\d:.,+Z-]+(?: std(?:out|err) [FP])?",  # TileLang, FlashInfer, containers
)
_PREFIX = re.compile(rf"(?:(?:{'|'.join(_PREFIXES)}) *){{0,6}}")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# A progress bar does not end its line, so the next message follows it directly.
_BAR_BEFORE_MESSAGE = re.compile(rf"[^|]*\d%\|[^|]*\| [^\]]*\](?={_DATED})")

# The errors that PyTorch and the engines raise. Others, such as ValueError, may quote a request.
_RAISED = r"(?:(?:RuntimeError|TimeoutError|AssertionError|torch\.[\w.]+Error|what\(\)): +)?"
_VLLM_STATISTICS = r"(?:Engine \d+: |\d+ Engines Aggregated: )?Avg prompt throughput: "

# Only the text that matches is kept. A pattern ends in `.*` if the rest cannot quote a request.
_PATTERNS = {
    LogEvent.STEP: r"(?:Prefill|Decode) batch[ ,.].*"
    # vLLM also prints its statistics when no step was made.
    rf"|{_VLLM_STATISTICS}(?!0\.0 tokens/s, Avg generation throughput: 0\.0 ).*",
    LogEvent.WATCHDOG: r"(?:\w+ w|W)atchdog (?:timeout \(.*|thread crashed)"
    rf"|Health check failed(?:\. Server.*)?|{_RAISED}RPC call to \w+ timed out"
    # This goes on to name compilation as a possible cause, but vLLM prints it in hangs too.
    r"|No available shared memory broadcast block found in \d+ seconds",
    LogEvent.NCCL: rf"{_RAISED}(?:NCCL (?:error|WARN|timeout|communicator|watchdog)|nccl\w+Error"
    r"|ProcessGroupNCCL|Watchdog caught collective|Process group watchdog"
    r"|Exception \(either an error or timeout\)"
    r"|\[[\w./-]*gloo/transport|DeepEP (?:error: |[\w ()-]{0,40}timeout)).*"
    r"|torch\.distributed\.DistBackendError.*",
    LogEvent.OUT_OF_MEMORY: rf"{_RAISED}(?:CUDA|HIP|Prefill|Decode) out of memory.*"
    r"|(?:\w+\.){0,3}OutOfMemoryError|(?:\w+Error: )?[\w-]{1,40} memory leak detected!",
    LogEvent.CUDA: rf"{_RAISED}(?:CUDA (?:error|kernel errors)|cudaError\w+|CUBLAS_STATUS_\w+"
    r"|Triton Error \[CUDA\]|Failed: CUDA error|NVRM: Xid).*",
    LogEvent.KV_TRANSFER: r"(?:(?:\w+\.){0,6}KVTransferError|Lost connection with prefill"
    r"|Request \d+ timed out after [\d.]+s in KVPoll\."
    r"|(?:Prefill|Decode) (?:bootstrap|transfer|handshake) failed for request).*",
    # The fields after these are token ids of a prompt or an answer.
    LogEvent.KV_CANARY: rf"{_RAISED}kv_canary violation:"
    r"(?: (?:launch_tag|fail_reason|slot_idx|position)=[\w+()-]+)*",
    LogEvent.LOST_ABORT: r"Received output for rid=\S+ but the state was deleted in \w+",
    LogEvent.CRASH: r"\w+ hit an exception|SIGQUIT received|Signal SIGTERM received"
    r"|Subprocess [\w ()=-]{1,60} crashed with exit code -?\d+"
    r"|Initialization failed|Fatal Python error",
    LogEvent.COMPILING: r"(?:Entering|Try) DeepGEMM JIT (?:Pre-Compile|Compiling)"
    r"|DeepGEMM JIT Compiling|(?:PP-parallel )?DeepGEMM warmup(?=:| start)"
    r"|TileLang (?:begins|completes) to compile kernel"
    r"|(?:\[\w{1,30}\] )?(?:Starting torch\.compile|torch\.compile (?:takes|took))"
    r"|(?:\[\w{1,30}\] )?Compiling (?:a|the) graph|Compiling num tokens"
    r"|Capture [\w -]{0,40}(?:cuda|CUDA) graph begin"
    r"|Capturing (?:batches|num tokens|(?:\w+ )?CUDA graph)"
    r"|Running FlashInfer autotune|Autotuning FlashInfer|\[Autotuner\]: Autotuning process starts"
    r"|\[AutoTuner\]: Tuning|AUTOTUNE \w+(?=\()|Triton autotuning for function",
    LogEvent.LOADING: r"Load weight (?:begin|end)|Loading \w+ checkpoint shards"
    r"|Multi-thread loading (?:\w+ checkpoint )?shards"
    r"|Init torch distributed|(?:Start u|U)pdate[_ ](?:engine )?weights",
    LogEvent.OTHER: rf"The server is fired up and ready|KV cache pool is full|{_VLLM_STATISTICS}.*"
    r"|Dropping (?:unclosed|malformed) DeepSeek"
    r"|Traceback \(most recent call last\)|File \"[^\"\s]{1,200}\.py\", line \d+, in [\w<>]+"
    r"|(?:\w+\.){0,6}\w{1,60}(?:Error|Exception)(?=:|$)",
}
_EVENT = re.compile("|".join(f"(?P<{event}>{pattern})" for event, pattern in _PATTERNS.items()))
_REQUEST = re.compile(r"obj=|text[=\"']|prompt[=:\"']|input_ids|messages|content[=\"']|HTTP/1")

# uvicorn writes this line only as the answer begins, which can be long after the call arrived.
_ACCESS = re.compile(
    r'INFO: +\S* - "(?P<method>GET|POST) (?P<path>/[\w/]+)(?:\?\S*)? HTTP/1\.[01]" 200(?: OK)?'
)
_ACCESS_EVENTS = {
    **dict.fromkeys(PAUSES, LogEvent.PAUSED),
    **dict.fromkeys(PAUSES.values(), LogEvent.RESUMED),
}


def recognise(line: str) -> tuple[LogEvent, str] | None:
    """What a line means, and the part of it that is safe to keep."""
    line = _COLOUR.sub("", line[:MAX_LINE]).strip()
    if bar := _BAR_BEFORE_MESSAGE.match(line):
        line = line[bar.end() :]
    start = prefix.end() if (prefix := _PREFIX.match(line)) else 0
    if access := _ACCESS.fullmatch(line, start):
        event = _ACCESS_EVENTS.get(access["path"])
        return (event, f"{access['method']} {access['path']}") if event else None
    if _REQUEST.search(line) or not (found := _EVENT.match(line, start)):
        return None
    kept = "".join(filter(str.isprintable, line[: found.end()]))
    return LogEvent(found.lastgroup or LogEvent.OTHER), kept
