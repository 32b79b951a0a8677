"""Stand-ins for a GPU. `meta` has its rules and no numbers; `Late` has numbers and slow streams; `Graphs`
records and replays as a CUDA graph does.
"""

import sys
import threading
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gtrain.kernels import capture
from gtrain.memory import resident, streams, transfer

META = torch.device("meta")
_WAITING = {"nonzero", "masked_select", "_coalesce", "equal", "bincount", "repeat_interleave"}


class Rules(TorchDispatchMode):
    """Refuses operations that mix devices, and lists those at which a GPU would make the host wait.

    It sees one thread. What is read from the meta device is zeros.
    """

    def __init__(self):
        super().__init__()
        self.waits, self.sends = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
        if name == "_to_copy" and kwargs.get("device", args[0].device) != args[0].device:
            self._copied(args[0], kwargs.get("non_blocking"))
            return torch.zeros(
                args[0].shape, dtype=kwargs.get("dtype", args[0].dtype), device=kwargs["device"]
            )
        if name == "copy_" and args[0].device != args[1].device:
            self._copied(args[1], False)
            return args[0].zero_()
        if not any(tensor.is_meta for tensor in tensors):
            return function(*args, **kwargs)
        if any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            raise AssertionError(f"{name} was given tensors of two devices")
        if name == "_local_scalar_dense":
            self.waits.append(name)
            return torch.ones((), dtype=args[0].dtype).item()
        masks = name.startswith("index") and any(tensor.dtype == torch.bool for tensor in tensors[1:])
        copies_a_number = name.startswith("index_put") and not args[2].ndim
        if name in _WAITING or "unique" in name or masks or copies_a_number:
            self.waits.append(name)
        return self._run(name, function, args, kwargs)

    def _copied(self, source, in_background):
        if source.is_cpu and in_background:
            self.sends += 1
        else:
            self.waits.append("a copy")

    @staticmethod
    def _run(name, function, args, kwargs):
        # torch's sparse COO kernels drop all entries. CUDA's keep them, and add by joining them.
        if name == "clone" and args[0].is_sparse:
            return _joined(args[0])
        if name == "add_" and args[0].is_sparse:
            return torch.ops.aten.copy_sparse_to_sparse_(args[0], _joined(*args))
        if name == "_coalesce":
            return _joined(args[0])._coalesced_(True)
        return function(*args, **kwargs)


def _joined(*parts):
    indices, values = torch.cat([p._indices() for p in parts], 1), torch.cat([p._values() for p in parts])
    return torch.sparse_coo_tensor(indices, values, parts[0].shape, check_invariants=False)


@contextmanager
def meta(monkeypatch, room=1 << 30):
    """Let `device="meta"` train, with so much room for resident tables. Yield the `Rules`."""
    monkeypatch.setattr("gtrain.training.trainer.find_device", torch.device)
    monkeypatch.setattr(resident, "room", lambda device: room)
    monkeypatch.setattr(streams, "read_later", lambda tensor: lambda: [1] * len(tensor))
    monkeypatch.setattr(capture, "is_possible", lambda device: True)
    monkeypatch.setattr(capture, "capture", lambda work, *_: (work(), work))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(
        sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda parameter: None
    )
    with Rules() as rules:
        yield rules


class Stream:
    """A side stream whose copies land as late as CUDA allows: when another stream waits for them."""

    def __init__(self, log, aside=True):
        self.log, self.aside, self.copies, self.landed = log, aside, [], 0

    def record_event(self):
        self.log.append("record")
        return self, len(self.copies)

    def wait_event(self, event):
        self.log.append("wait")
        stream, count = event
        for tensor, pinned in stream.copies[stream.landed : count]:
            tensor.copy_(pinned)
        stream.landed = max(stream.landed, count)


class Late:
    """Makes the CPU pass for a device with streams. Until its copy lands, a tensor holds NaN or zeros."""

    def __init__(self, monkeypatch):
        self.log, self.sides, self.recorded = [], [], []
        self.main, self._thread = Stream(self.log, aside=False), threading.local()
        monkeypatch.setattr(transfer, "is_remote", lambda device: True)
        monkeypatch.setattr(transfer, "start_copy", self._start_copy)
        monkeypatch.setattr(streams, "has_streams", lambda device: True)
        monkeypatch.setattr(resident, "room", lambda device: 1 << 30)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: self.log.append("device"))
        monkeypatch.setattr(torch.cuda, "Stream", self._new_stream)
        monkeypatch.setattr(torch.cuda, "stream", self._using)
        monkeypatch.setattr(torch.cuda, "current_stream", self._current)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *pair: self.recorded.append(pair))

    def _new_stream(self, device):
        self.sides.append(stream := Stream(self.log))
        return stream

    def _current(self, device=None):
        return getattr(self._thread, "stream", self.main)

    @contextmanager
    def _using(self, stream):
        self._thread.stream = stream
        try:
            yield
        finally:
            del self._thread.stream

    def _start_copy(self, pinned, device):
        if not (stream := self._current()).aside:
            return pinned.clone()
        self.log.append("copy")
        tensor = torch.full_like(pinned, torch.nan if pinned.is_floating_point() else 0)
        stream.copies.append((tensor, pinned))
        return tensor


class _Recording(TorchDispatchMode):
    """Notes each operation with the very tensors that it was given, and refuses those that read a value."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        masks = name.startswith("index") and any(
            isinstance(value, torch.Tensor) and value.dtype == torch.bool for value in tree_leaves(args[1:2])
        )
        if name in (*_WAITING, "_local_scalar_dense") or "unique" in name or masks:
            raise RuntimeError(f"{name} is not permitted while capturing")
        if name.endswith("_") and not args[0].is_sparse:
            self.overwritten.append((args[0].detach(), args[0].detach().clone()))
        result = function(*args, **kwargs)
        self.operations.append((function, *tree_map_only(torch.Tensor, _pinned, (args, kwargs, result))))
        return result


def _pinned(tensor):
    """Return another view of the same memory, which no later change of shape or of gradient reaches."""
    return tensor if tensor.is_sparse else tensor.detach()


class Graphs:
    """Gives the CPU CUDA graphs. Recording has no effect, and a replay runs no Python of the work's."""

    def __init__(self, monkeypatch):
        self.captures = self.replays = 0
        monkeypatch.setattr(capture, "is_possible", lambda device: True)
        monkeypatch.setattr(capture, "warm_up", lambda work, device: work())
        monkeypatch.setattr(capture, "record", self._record)

    def _record(self, work, device):
        recording = _Recording()
        try:
            with torch.random.fork_rng(devices=[]), recording:
                result = work()
        finally:
            for tensor, old in reversed(recording.overwritten):
                tensor.data.copy_(old)
        self.captures += 1

        @torch.no_grad()
        def replay():
            self.replays += 1
            for function, args, kwargs, outputs in recording.operations:
                for old, new in zip(
                    tree_leaves(outputs), tree_leaves(function(*args, **kwargs)), strict=True
                ):
                    if not isinstance(old, torch.Tensor):
                        continue
                    if old.is_sparse:
                        old._indices().copy_(new._indices())
                        old._values().copy_(new._values())
                    elif old.untyped_storage().data_ptr() != new.untyped_storage().data_ptr():
                        old.copy_(new)
            return result

        return replay
