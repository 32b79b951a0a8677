"""Keeps the ranks' copies of the model the same. With one rank, it does nothing."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gtrain.distributed.ranks import Ranks
from gtrain.errors import InputError
from gtrain.kernels.tensor_matrix import sparse_rows
from gtrain.memory import transfer
from gtrain.training.state import State, Tally, random_state, set_random_state

_COMPARED = 256  # values of each weight
_DENSE = -1


class Replicas:
    """Keeps the ranks' models equal: copies the first weights, and averages each window's gradient."""

    def __init__(self, state: State, seed: int) -> None:
        self._state, self._ranks, self._seed = state, state.ranks, seed
        kept = state.model.state_dict().keys()
        self.statistics = [value for name, value in state.model.named_buffers() if name in kept]

    def start(self) -> None:
        """Give all ranks the weights and the generators of rank 0."""
        model, device = self._state.model, self._state.net.device
        if self._ranks.size == 1:
            return
        for tensor in (*model.parameters(), *model.buffers()):
            self._ranks.copy_first(tensor)
        set_random_state(device, self._ranks.on_first(lambda: random_state(device)))
        # The loss scaler starts on first use, and a rank may step before it has had a batch.
        self._state.optimisation.scaler.scale(torch.ones((), device=device))

    @contextmanager
    def drawing_apart(self) -> Iterator[None]:
        """Seed a window's dropout by its place and the rank, so that a checkpoint needs no rank's state."""
        state, device = self._state, self._state.net.device
        if self._ranks.size == 1:
            yield
            return
        common = random_state(device)
        place = np.random.SeedSequence(self._seed, spawn_key=(state.epoch, state.batch, self._ranks.rank))
        torch.default_generator.manual_seed(seed := int(place.generate_state(1)[0]))
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        try:
            yield
        finally:
            set_random_state(device, common)

    def combine(self, tally: Tally, divisor: float, before: Sequence[Tensor]) -> Tally:
        """Turn each rank's mean over `divisor` nodes into the mean over those of all ranks.

        The running statistics, which were `before`, move by the same weighted mean of the ranks' moves.
        """
        if self._ranks.size == 1:
            return tally
        parameters, total = list(self._state.model.parameters()), Tally()
        remote = transfer.is_remote(self._state.net.device)
        on_host = Tally(count=tally.count) if remote else tally
        told = self._ranks.gather("a window", (on_host, divisor, [_form(p) for p in parameters]))
        tallies, divisors, forms = zip(*told, strict=True)
        for part in tallies:
            total.add(part)
        if not total.count:
            return total
        share, dense = divisor / sum(divisors), []
        for parameter, its_forms in zip(parameters, zip(*forms, strict=True), strict=True):
            if _DENSE in its_forms:
                dense.append(parameter)
            elif set(its_forms) != {None}:  # one that no rank touched keeps None, and so is not stepped
                _join_sparse(self._ranks, parameter, [rows or 0 for rows in its_forms], share)
        self._add_dense(dense, before, share)
        self._state.latest = total = self._added_on_device(tally, total.count) if remote else total
        return total

    def _added_on_device(self, own: Tally, count: int) -> Tally:
        sums = torch.zeros(2, dtype=torch.float64, device=self._state.net.device)
        for _, part in own.unread:
            sums += part
        self._ranks.add_up(sums)
        return Tally.on_device(self._state.batch, sums, count)

    @torch.no_grad()
    def _add_dense(self, parameters: Sequence[nn.Parameter], before: Sequence[Tensor], share: float) -> None:
        parts = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
        parts += [now.float() - old.float() for now, old in zip(self.statistics, before, strict=True)]
        if not parts:
            return
        self._ranks.add_up(flat := torch.cat([part.reshape(-1) for part in parts]).mul_(share))
        sums = iter(flat.split([part.numel() for part in parts]))
        for parameter, part in zip(parameters, parts, strict=False):
            parameter.grad = part.copy_(next(sums).view_as(part))
        for now, old, move in zip(self.statistics, before, sums, strict=True):
            now.copy_(old + (move if now.is_floating_point() else move.round().long()).view_as(now))

    def on_epoch_end(self, state: State) -> None:
        """Refuse weights that have drifted apart by more than the rounding of different processors."""
        if self._ranks.size == 1:
            return
        own = {
            name: weight.detach().reshape(-1)[:: weight.numel() // _COMPARED | 1].float().cpu().numpy()
            for name, weight in state.model.named_parameters()
        }
        first, *others = self._ranks.gather("the end of an epoch", own)
        for rank, its in enumerate(others, 1):
            for name, values in first.items():
                if not np.allclose(its[name], values, rtol=1e-3, atol=1e-5, equal_nan=True):
                    raise InputError(
                        f"After epoch {state.epoch}, {name} differs between rank 0 and rank {rank}. "
                        "Callbacks must change weights, gradients and learning rates alike on all ranks."
                    )


def _form(parameter: nn.Parameter) -> int | None:
    """Return the number of rows of a sparse gradient, `_DENSE`, or None without a gradient."""
    if parameter.grad is None:
        return None
    if not parameter.grad.is_sparse or parameter.grad.sparse_dim() != 1:
        return _DENSE
    parameter.grad = parameter.grad.coalesce()
    return len(parameter.grad.values())


def _join_sparse(ranks: Ranks, table: nn.Parameter, counts: Sequence[int], share: float) -> None:
    """Only the rows that some rank touched travel, and only they are stepped."""
    bounds = [0, *accumulate(counts)]
    rows = torch.empty(bounds[-1], dtype=torch.int64, device=table.device)
    values = table.new_empty(bounds[-1], *table.shape[1:])
    if table.grad is not None:
        own = slice(bounds[ranks.rank], bounds[ranks.rank + 1])
        rows[own], values[own] = table.grad.indices()[0], table.grad.values() * share
    ranks.join_rows(rows, bounds)
    ranks.join_rows(values, bounds)
    table.grad = sparse_rows(rows, values, table.shape)


def check_alike(ranks: Ranks, facts: Mapping[str, Any], device: torch.device) -> None:
    """Refuse ranks that were given other data or settings, or the same GPU."""
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    tables, gpus = zip(*ranks.gather("the settings", ({**facts, "device": device.type}, gpu)), strict=True)
    for rank, table in enumerate(tables):
        for key in {**tables[0], **table}:
            if (first := tables[0].get(key)) != (its := table.get(key)):
                hint = " In Python, give each Loader a seed." if "seed" in key else ""
                raise InputError(
                    f"The ranks disagree: {key} is {first!r} on rank 0 and {its!r} on rank {rank}. "
                    f"Give all the same data and settings.{hint}"
                )
    if gpu and len(set(gpus)) < len(gpus):
        raise InputError("Two ranks have the same GPU. Start one rank for each GPU, with device=cuda.")
