"""One of two tensor-parallel ranks, on real PyTorch: `python torch_rank.py RANK FOLDER`.

Like SGLang's scheduler, it takes its work from rank 0 over gloo, and reduces over NCCL. Without a
card it reduces over gloo too. `FOLDER/step` names the function of `Rank` that runs each batch.
"""

import itertools
import os
import sys
from datetime import timedelta
from pathlib import Path

import setproctitle
import torch
import torch.distributed as dist

ON_GPU = torch.cuda.is_available()
WIDTH = 8192 if ON_GPU else 512
LAYERS = 64
"""On a card, each rank holds 8 GiB of weights, which is far more than its cache."""

if ON_GPU:
    import triton
    import triton.language as tl

    @triton.jit
    def wait_for_flag(flags, WIDTH: tl.constexpr):
        """Polls memory for a peer that never writes, as a custom all-reduce does in a deadlock."""
        polls = 0
        while (tl.max(tl.load(flags + tl.arange(0, WIDTH), volatile=True)) == 0) & (polls < 2**29):
            polls += 1
        tl.store(flags + WIDTH, polls)


def synchronize():
    if ON_GPU:
        torch.cuda.synchronize()


def random(*shape):
    """Zeros would draw much less power than real weights do."""
    if ON_GPU:
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)
    return torch.randn(*shape)


def for_ever(kernels):
    """One step that never ends. On a card its stack stands still, as beside a stuck kernel."""
    kernels()
    if not ON_GPU:
        while True:
            kernels()
    synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        for _ in range(100):
            kernels()
    while True:
        graph.replay()


class Rank:
    def __init__(self, number, folder):
        self.number, self.folder = number, folder
        patience = timedelta(minutes=30)
        store = f"file://{folder}/rendezvous"
        dist.init_process_group("gloo", store, patience, world_size=2, rank=number)
        backend = "nccl" if ON_GPU else "gloo"
        self.groups = [dist.new_group(backend=backend, timeout=patience) for _ in range(2)]
        self.weights = [random(WIDTH, WIDTH) for _ in range(LAYERS)]
        self.hidden = random(8, WIDTH)
        for group in self.groups:
            dist.all_reduce(self.hidden.clone(), group=group)
        synchronize()

    def event_loop(self):
        while True:
            self.run_batch(self.recv_requests())
            (self.folder / f"served-{self.number}").touch()

    def recv_requests(self):
        step = [(self.folder / "step").read_text()]
        dist.broadcast_object_list(step)
        return step[0]

    def run_batch(self, step):
        if step == "skipped_batch" and self.number == 1:
            return
        getattr(self, step)()
        dist.all_reduce(self.hidden.clone(), group=self.groups[0])
        synchronize()

    # Serving.

    def decode(self):
        for weights in self.weights:
            self.hidden @ weights

    def small_decode(self):
        """A small model, whose kernels are shorter than the gaps between them."""
        for weights in self.weights:
            self.hidden[:, :1024] @ weights[:1024]

    def prefill(self):
        for weights in self.weights[:16]:
            self.weights[-1] @ weights

    # Hangs.

    def skipped_batch(self):
        """Rank 1 has gone back to wait for requests, and leaves rank 0 alone in the reduction."""

    def other_collective(self):
        if self.number == 1:
            dist.all_gather([random(8, WIDTH) for _ in range(2)], self.hidden, self.groups[1])
            synchronize()

    def spinning_block(self):
        self._spin(blocks=1)

    def spinning_grid(self):
        self._spin(blocks=4 * torch.cuda.get_device_properties().multi_processor_count)

    def _spin(self, blocks):
        flags = torch.zeros(1024, dtype=torch.int32, device="cuda")
        wait_for_flag[(blocks,)](flags, 512, num_warps=16)
        synchronize()

    # Long healthy steps.

    def matrix_product(self):
        for_ever(lambda: self.weights[0] @ self.weights[1])

    def cached_product(self):
        """Its matrices fit in the card's cache, so it moves no memory."""
        left, right = random(512, 512), random(512, 512)
        for_ever(lambda: left @ right)

    def attention(self):
        heads = random(1, 4, 8 * WIDTH, 128)
        for_ever(lambda: torch.nn.functional.scaled_dot_product_attention(heads, heads, heads))

    def memory_bound(self):
        for_ever(self.decode)

    def compile(self):
        """Rank 1 compiles one function after another, while rank 0 waits in the reduction."""
        for terms in itertools.count(20) if self.number == 1 else ():

            def series(x, terms=terms):
                return sum((x * n).softmax(-1) for n in range(terms))

            torch.compiler.reset()
            torch.compile(series)(self.hidden)


if __name__ == "__main__":
    number, folder = int(sys.argv[1]), Path(sys.argv[2])
    # NCCL refuses two ranks on one card, unless it takes them to be on different hosts.
    os.environ |= {"NCCL_HOSTID": f"rank-{number}", "NCCL_IB_DISABLE": "1"}
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "compiled")
    torch.set_num_threads(1)
    setproctitle.setproctitle(f"sglang::scheduler_TP{number}")
    Rank(number, folder).event_loop()
