"""Let SGLang start without its compiled kernels, keep it on loopback, and add three faults.

SGLang imports `sgl_kernel` and `torchvision` at module level but calls neither for this model on
the CPU. It gets placeholders that raise when called; every other importer sees them as missing.
"""

import importlib.abc
import importlib.machinery
import json
import os
import random
import signal
import socket
import sys
import types

ABSENT = {"sgl_kernel", "torchvision"}
NEEDS_TORCHVISION = "sglang.srt.multimodal.exact_gpu_image_preprocess"  # in 1.0, as it is imported


class _Unusable(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Unusable(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args, **kwargs):
        raise RuntimeError(f"{cls.__name__} is not installed in the CPU engine")


class _Placeholder(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Unusable(f"{self.__name__}.{name}", (), {})


def _imported_by_sglang():
    frame = sys._getframe(2)
    while frame and frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return bool(frame) and frame.f_globals.get("__name__", "").startswith("sglang.")


def _bind_store_to_loopback():
    rendezvous = sys.modules["torch.distributed.rendezvous"]
    real = rendezvous.TCPStore

    def store(*args, **kwargs):
        names = ("host_name", "port", "world_size", "is_master", "timeout")
        options = dict(zip(names, args, strict=False), **kwargs)
        if options.get("is_master"):
            # Ranks that are told to connect to every interface arrive on loopback.
            is_local = options["host_name"] == "0.0.0.0"
            host = "127.0.0.1" if is_local else os.environ["SGLANG_HOST_IP"]
            server = socket.create_server((host, options["port"]))
            options["master_listen_fd"] = server.detach()
        return real(**options)

    rendezvous.TCPStore = store


def _desync(signum, frame):
    """From now on this rank finds no batch, so it idles while its peers enter a collective."""
    scheduler = sys.modules["sglang.srt.managers.scheduler"].Scheduler

    def without_batch(real):
        def no_batch(self, *args, **kwargs):
            plan = real(self, *args, **kwargs)
            if plan.batch_to_run:
                plan.batch_to_run = None
                self.on_idle = lambda: None  # It would notice the lost batch.
            return plan

        return no_batch

    for name in ("get_next_batch_to_run", "get_next_disagg_decode_batch_to_run"):
        setattr(scheduler, name, without_batch(getattr(scheduler, name)))


def _allow_stale_cache(module):
    """While the control file exists, cache hits read the end of their prefix from wrong slots.

    It says which `share` of them do, in which `part` of the prefix, and `above` how many tokens.
    """
    if not (control := os.environ.get("ENGINE_STALE_CACHE")):
        return
    backend = module.TorchNativeAttnBackend
    real, chance, stale = backend.init_forward_metadata, random.Random(1), {}

    def prepare(self, batch):
        real(self, batch)
        pool = self.__dict__.setdefault("true_pool", self.req_to_token_pool)
        if batch.forward_mode.is_extend():
            try:
                with open(control) as file:
                    fault = {"share": 1.0, "part": 0.5, "above": 31} | json.loads(
                        file.read() or "{}"
                    )
            except FileNotFoundError:
                fault = None
            prefixes = batch.extend_prefix_lens.tolist()
            for row, cached in zip(batch.req_pool_indices.tolist(), prefixes, strict=False):
                stale.pop(row, None)
                if fault and cached > fault["above"] and chance.random() < fault["share"]:
                    stale[row] = slice(cached - int(cached * fault["part"]), cached)
        self.req_to_token_pool = pool
        if rows := stale.keys() & set(batch.req_pool_indices.tolist()):
            slots, size = pool.req_to_token.clone(), self.token_to_kv_pool.size
            for row in rows:
                slots[row, stale[row]] = (slots[row, stale[row]] + size // 2) % size
            self.req_to_token_pool = types.SimpleNamespace(req_to_token=slots)

    backend.init_forward_metadata = prepare


def _allow_losses(module):
    """A request whose `rid` begins with `lose-` leaves the engine, and its connection stays open.

    With `lose-queued`, it never reaches the scheduler. Any other goes after five tokens.
    """
    manager = module.TokenizerManager
    dispatch, handle, outputs = manager._dispatch_to_scheduler, manager._handle_batch_output, {}

    def send(self, message, *more, **options):
        if not str(getattr(message, "rid", "")).startswith("lose-queued"):
            return dispatch(self, message, *more, **options)
        (sent := module.asyncio.Future()).set_result(None)  # 1.0 waits for this.
        return sent

    async def receive(self, batch):
        await handle(self, batch)
        for rid in filter(lambda rid: rid.startswith("lose-"), batch.rids):
            outputs[rid] = outputs.get(rid, 0) + 1
            if outputs[rid] == 5 and self.rid_to_state.pop(rid, None):
                dispatch(self, module.AbortReq(rid=rid))

    manager._dispatch_to_scheduler, manager._handle_batch_output = send, receive


def _send_kv_without_cuda(module):
    module.MooncakeKVSender.supports_host_tensor_indices = False  # that path needs pinned memory


AFTER_IMPORT = {
    "sglang.srt.layers.attention.torch_native_backend": _allow_stale_cache,
    "sglang.srt.disaggregation.mooncake.conn": _send_kv_without_cuda,
    "sglang.srt.managers.tokenizer_manager": _allow_losses,
}


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name == "sglang.srt.distributed.parallel_state":
            import torch.distributed  # noqa: F401

            _bind_store_to_loopback()
        if name in AFTER_IMPORT:
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), AFTER_IMPORT[name](module))
            return spec
        top = name.partition(".")[0]
        if name == NEEDS_TORCHVISION or (
            top in ABSENT and (top in sys.modules or _imported_by_sglang())
        ):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Placeholder(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, _Finder())
signal.signal(signal.SIGUSR2, _desync)
