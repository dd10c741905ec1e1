import pytest

from sglang_watchdog.checks.health.probes.log_follower import LogFollower, _Tail
from sglang_watchdog.engine.logs import MAX_LINE, recognise


@pytest.mark.parametrize(
    ("line", "event"),
    [
        (
            "[2026-01-01 03:00:00 TP1] Scheduler watchdog timeout (self.watchdog_timeout=300, "
            "self.soft=False)",
            "watchdog",
        ),
        ("[rank1]:[E ProcessGroupNCCL.cpp:1] Watchdog caught collective operation timeout", "nccl"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", "cuda"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "out_of_memory"),
        ("Request 7 timed out after 300.0s in KVPoll.WaitingForInput", "kv_transfer"),
        (
            "Received output for rid='a' but the state was deleted in TokenizerManager.",
            "lost_abort",
        ),
        ("Entering DeepGEMM JIT Pre-Compile session.", "compiling"),
        ("Load weight begin. avail mem=70 GB", "loading"),
        ("Decode batch, #running-req: 1, #token: 48", "step"),
    ],
)
def test_log_lines_are_recognised(line, event):
    assert recognise(line)[0] == event


SGLANG = "[2026-01-01 03:00:00 DP0 TP1 EP1] "
VLLM = "(EngineCore_DP0 pid=812) INFO 01-01 03:00:00 [shm_broadcast.py:501] "
TILELANG = "2026-01-01 03:00:00  [TileLang:tilelang.jit.kernel:INFO]: "
FLASHINFER = "2026-01-01 03:00:00,123 - INFO - autotuner.py:256 - flashinfer.jit: "
TORCH = "[rank1]:[E101 03:00:00.123456789 ProcessGroupNCCL.cpp:632] "
STATISTICS = VLLM + "Engine 000: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: "


@pytest.mark.parametrize(
    ("event", "kept", "dropped"),
    [
        (
            "watchdog",
            VLLM + "No available shared memory broadcast block found in 60 seconds",
            ". This typically happens when some processes are hanging or doing some "
            "time-consuming work (e.g. compilation, weight/kv cache quantization).",
        ),
        ("watchdog", SGLANG + "Watchdog timeout (self.watchdog_timeout=300)", ""),
        (
            "kv_canary",
            SGLANG + "kv_canary violation: launch_tag=HEAD_K_FULL fail_reason=chain_hash+position "
            "slot_idx=9 position=4",
            " stored_token=1234 expected_token=5678 stored_chain_hash=0x01 expected_aux=0x02",
        ),
        (
            "kv_canary",
            "RuntimeError: kv_canary violation: launch_tag=unknown(7)",
            " stored_token=1",
        ),
        ("compiling", TILELANG + "TileLang begins to compile kernel", " `main` with `out_idx=[7]`"),
        (
            "compiling",
            "(Worker_TP1 pid=6) " + TILELANG + "TileLang completes to compile kernel",
            "",
        ),
        ("compiling", FLASHINFER + "[Autotuner]: Autotuning process starts", " ..."),
        ("compiling", SGLANG + "Try DeepGEMM JIT Compiling", " for <GEMM_NT_F8F8BF16> N=512"),
        ("compiling", "DeepGEMM warmup", ":   2%|█▌   | 11/512 [01:09<57:05,  6.84s/it]"),
        ("compiling", SGLANG + "Capture target decode CUDA graph begin", ". avail mem=9 GB"),
        ("compiling", "2026-01-01T03:00:00.1Z stderr F " + VLLM + "Starting torch.compile", ""),
        ("compiling", VLLM + "[backbone] Compiling a graph", " for compile range (1, 8) takes 9 s"),
        ("loading", "Multi-thread loading shards", ":  50% Completed | 1/2 [00:01<00:01]"),
        ("nccl", "RuntimeError: DeepEP error: CPU recv timeout", ""),
        ("nccl", "[rank3]: RuntimeError: DeepEP error: timeout (dispatch CPU)", ""),
        ("nccl", "DeepEP timeout check failed: 0 (rank = 3)", ""),
        ("nccl", "DeepEP dispatch RDMA sender timeout, channel: 1, RDMA: 0", ""),
        ("nccl", TORCH + "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL()", ""),
        ("nccl", TORCH + "[PG ID 2 PG GUID 3 Rank 1] Exception (either an error or timeout)", ""),
        ("nccl", "node-1:71:92 [0] transport/net_ib.cc:1696 NCCL WARN NET/IB: Got error 12", ""),
        ("nccl", "RuntimeError: [/pytorch/gloo/transport/tcp/pair.cc:534] Connection closed", ""),
        ("cuda", "torch.AcceleratorError: CUDA error: unspecified launch failure", ""),
        ("cuda", "RuntimeError: Triton Error [CUDA]: an illegal memory access was encountered", ""),
        ("out_of_memory", "ValueError: pool memory leak detected!", " leaked={1, 2}"),
        ("crash", SGLANG + "Subprocess scheduler_0 (pid=7) crashed with exit code -9", "."),
        ("step", STATISTICS + "0.1 tokens/s, Running: 1 reqs", ""),
        ("other", STATISTICS + "0.0 tokens/s, Running: 1 reqs", ""),
    ],
)
def test_a_line_is_kept_as_far_as_it_is_safe(event, kept, dropped):
    assert recognise(kept + dropped) == (event, kept)


@pytest.mark.parametrize(
    "line",
    [
        '  File "/venv/triton/runtime/autotuner.py", line 186, in run',
        VLLM + '  File "/venv/flashinfer/autotuner.py", line 9, in autotune',
        "    with autotune(True), torch.compiler.set_stance('eager'):",
        "    torch.compile(model.forward)",
        "    run (triton/runtime/autotuner.py:186)",
        "    autotune (flashinfer/autotuner.py:412)",
        SGLANG + "server_args=ServerArgs(model_path='m', disable_flashinfer_autotune=False)",
        VLLM + "non-default args: {'enable_flashinfer_autotune': True}",
        VLLM + "Skipping FlashInfer autotune because it is disabled.",
        VLLM + "vLLM's torch.compile cache is disabled.",
        SGLANG + "Disabling SGLANG_OPT_FP8_WO_A_GEMM: requires DeepGEMM JIT",
        "RuntimeError: DeepGEMM JIT Compiling failed",
        "3. disable torch compile by not using --enable-torch-compile",
    ],
)
def test_a_line_that_only_mentions_a_compiler_is_not_compiling(line):
    assert (recognise(line) or ("other",))[0] == "other"


def test_a_crash_is_seen_behind_an_unfinished_progress_bar():
    bar = "DeepGEMM warmup:   2%|█▌   | 11/512 [01:09<57:05,  6.84s/it]"
    crash = SGLANG + "Scheduler hit an exception"
    assert recognise(f"{bar}{crash}: Traceback (most recent call last):") == ("crash", crash)


def access(call, status="200 OK"):
    return f'INFO:     127.0.0.1:51234 - "{call} HTTP/1.1" {status}'


@pytest.mark.parametrize("prefix", ["[2026-01-01 03:00:00] ", "(APIServer pid=1) ", ""])
@pytest.mark.parametrize(
    ("pause", "resume"),
    [
        ("/pause_generation", "/continue_generation"),
        ("/release_memory_occupation", "/resume_memory_occupation"),
        ("/checkpoint/prepare", "/checkpoint/restore"),
        ("/sleep", "/wake_up"),
        ("/pause", "/resume"),
    ],
)
def test_the_access_log_shows_pauses_and_their_ends(prefix, pause, resume):
    assert recognise(prefix + access(f"POST {pause}?key=SECRET")) == ("paused", f"POST {pause}")
    assert recognise(prefix + access(f"POST {resume}")) == ("resumed", f"POST {resume}")


def test_an_access_line_is_read_through_its_colours():
    line = (
        "\x1b[0;36m(APIServer pid=1)\x1b[0;0m \x1b[32mINFO\x1b[0m:     ::1:5 - "
        '"\x1b[1mPOST /sleep?level=1 HTTP/1.1\x1b[0m" \x1b[32m200 OK\x1b[0m'
    )
    assert recognise(line) == ("paused", "POST /sleep")


@pytest.mark.parametrize(
    "line",
    [
        access("POST /sleep", "401 Unauthorized"),
        access("POST /sleepy"),
        access("GET /is_paused"),
        access("POST /generate?next=/sleep"),
        access("POST /sleep") + " and more",
    ],
)
def test_other_access_lines_are_dropped(line):
    assert recognise(line) is None


@pytest.mark.parametrize("prefix", ["", SGLANG, VLLM])
@pytest.mark.parametrize(
    "quoting",
    ["ValueError: {}", "RuntimeError: bad input {!r}", "Failed to parse: {}", "[SECRET] {}"],
)
@pytest.mark.parametrize(
    "words",
    [
        "CUDA error:",
        "NCCL error",
        "DeepEP timeout",
        "Decode batch,",
        "Load weight begin",
        "TileLang begins to compile kernel",
        "kv_canary violation:",
        access("POST /sleep"),
    ],
)
def test_a_quoted_prompt_is_no_event_and_is_not_kept(prefix, quoting, words):
    for prompt in (words, f"{words} SECRET"):
        event, kept = recognise(prefix + quoting.format(prompt)) or ("other", "")
        assert event == "other" and "SECRET" not in kept and words not in kept


def test_no_prompt_is_kept_and_none_can_pose_as_a_log_event():
    log = LogFollower(lambda: 0.0)
    log.feed(
        b"Receive: obj=GenerateReqInput(text='SECRET torch.compile')\nSECRET\nValueError: SECRET\n"
    )
    log.feed(b"Scheduler hit an exception: SECRET\n" + b"Decode batch, #running-req: 1\n" * 50)
    assert list(log.lines) == [
        "ValueError",
        "Scheduler hit an exception",
        "Decode batch, #running-req: 1",
    ]
    assert "compiling" not in log.log_events


def test_a_file_is_followed_through_rotation_and_truncation(tmp_path):
    path = tmp_path / "engine.log"
    path.write_text("old\n")
    tail = _Tail(path)
    assert tail.read() == b""
    with path.open("a") as file:
        file.write("last\n")
    path.rename(tmp_path / "engine.log.1")
    path.write_text("a new file\n")
    assert tail.read() + tail.read() + tail.read() == b"last\na new file\n"
    path.write_text("cut\n")
    assert tail.read() == b"cut\n"
    tail.close()


def test_a_kept_log_line_is_cut_and_has_no_control_characters():
    _, kept = recognise("CUDA error: \x1b" + "x" * MAX_LINE)
    assert kept == "CUDA error: ".ljust(MAX_LINE - 1, "x")
