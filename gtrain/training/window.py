"""One window's gradient: the mean over all of its scored nodes, however they are batched or split."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gtrain.graph.batch import Ahead, Batch, targets
from gtrain.inference.metrics import decide
from gtrain.kernels import buffers, transfer
from gtrain.models.sending import Sender
from gtrain.training import touched
from gtrain.training.callbacks import Hooks
from gtrain.training.hardware import DTYPES
from gtrain.training.memory import Budget
from gtrain.training.objective import Objective
from gtrain.training.replicas import Replicas
from gtrain.training.state import State, random_state, set_random_state
from gtrain.training.tally import Tally
from gtrain.training.transforms import make_transform


class DivergedError(FloatingPointError):
    @classmethod
    def at(cls, state: State, place: str, cause: BaseException) -> "DivergedError":
        advice = "" if "train.lr" in str(cause) else " Lower train.lr, or set train.clip_norm."
        advice += "" if state.config.debug else " train.debug=true finds the operation."
        return cls(f"Epoch {state.epoch}, {place}: {cause}{advice}")


class Windows:
    def __init__(
        self, state: State, objective: Objective, precision: str, budget: Budget, replicas: Replicas
    ) -> None:
        self._state, self._objective, self._precision, self._budget = state, objective, precision, budget
        self._transform, self._replicas = make_transform(state.config, state.model), replicas
        self._started = self._ended = 0  # the last batches that the hooks have heard of
        self._remote = transfer.is_remote(state.model.device)
        # Users' transforms draw from torch's generator, which only the training thread may do.
        self._sent_ahead = self._remote and not state.config.transforms

    def ahead(self) -> Ahead | None:
        """Return what the feed of `gradient`'s batches must do to them."""
        if not self._sent_ahead:
            return None
        return Sender(self._state.model, training=True, transform=self._transform, fits=self._is_whole).ahead

    def _is_whole(self, batch: Batch) -> bool:
        return (limit := self._state.batch_bytes) is None or self._budget.size(batch) <= limit

    def gradient(self, window: Sequence[Batch], hooks: Hooks) -> Tally:
        """Leave the gradient in the parameters, ready for the step. After an error, nothing has changed."""
        state = self._state
        self._started = self._ended = state.batch
        end = min(state.batch + state.config.micro_batch * state.ranks.size, state.batches)
        undo, statistics = self._undoing()
        try:
            while (own := self._attempt(window, hooks)) is None:
                undo()
                self._budget.halve()
            tally, state.batch = self._replicas.combine(*own, statistics), end
            if tally.count:
                state.optimisation.finish_gradient()
                hooks("on_step_start")
        except BaseException as error:
            undo()
            if isinstance(error, FloatingPointError) and not isinstance(error, DivergedError):
                raise DivergedError.at(state, f"batch {self._started}", error) from error
            raise
        return tally

    def _attempt(self, window: Sequence[Batch], hooks: Hooks) -> tuple[Tally, float] | None:
        """Return None after a failed allocation. By then the error no longer holds its tensors."""
        try:
            with self._replicas.drawing_apart():
                changed = window if self._sent_ahead else [self._transform(batch, None) for batch in window]
                return self._accumulate(changed, hooks)
        except (MemoryError, RuntimeError) as error:
            if not buffers.is_out_of_memory(error) or not self._budget.can_halve:
                raise
        return None

    def _accumulate(self, window: Sequence[Batch], hooks: Hooks) -> tuple[Tally, float]:
        state, tally, members = self._state, Tally(), []
        count = sum(batch.loss_count for batch in window)
        for place, batch in zip(range(state.batch, state.batches)[state.ranks.share], window, strict=False):
            state.batch, state.current, own = place, batch, Tally()
            if place >= self._started:  # a replay is not announced again
                self._started = place + 1
                hooks("on_batch_start")
            for part in self._budget.parts(batch):
                own.add(self._backward(part, count))
                if self._remote:
                    members.append(touched.members_of(part.inputs))
            if own.count:
                state.latest = own
            tally.add(own)
            state.batch += 1
            if state.batch > self._ended:
                self._ended = state.batch
                hooks("on_batch_end")
        state.current = None
        touched.merge_rows(state.model, members)
        return tally, count

    def _backward(self, batch: Batch, window_count: float) -> Tally:
        logits, labels, total = self._forward(batch)
        checks_now = not self._remote or self._state.config.debug
        if checks_now and not math.isfinite(loss := total.item()):
            raise FloatingPointError(f"The loss is {loss}.")
        self._state.optimisation.backward(total / window_count)
        right = decide(logits, batch.graph.multi_label) == labels
        correct = right.reshape(len(labels), -1).all(dim=1).sum()
        if not self._remote:
            return Tally(loss, int(correct), len(labels))
        sums = torch.stack([total.detach().double(), correct.double()])
        return Tally.on_device(self._state.batch + 1, sums, len(labels))

    def _forward(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        model, device = self._state.model, self._state.model.device
        with torch.autocast(device.type, DTYPES[self._precision], enabled=self._precision != "fp32"):
            logits = model(batch)
        rows, labels, weights = targets(batch, device)
        logits = logits.float().index_select(0, rows)
        return logits, labels, self._objective.total(logits, labels, weights)

    def rehearse(self, batch: Batch) -> None:
        """Run a batch forward and backward, and leave no trace of it."""
        model, undo, mode = self._state.model, self._undoing()[0], self._state.model.training
        try:
            model.train()
            if (changed := self._transform(batch, None)).scored.any():
                self._forward(changed)[2].requires_grad_().backward()
        finally:
            model.train(mode)
            undo()

    def _undoing(self) -> tuple[Callable[[], None], list[Tensor]]:
        """Return what takes back all that passes change from now on, and the running statistics now."""
        state, device = self._state, self._state.model.device
        batch, random = state.batch, random_state(device)
        statistics = [value.clone() for value in self._replicas.statistics]

        def undo() -> None:
            state.batch, state.current = batch, None
            state.optimisation.clear()
            set_random_state(device, random)
            for value, old in zip(self._replicas.statistics, statistics, strict=True):
                value.copy_(old)

        return undo, statistics
