"""Optimisers, schedules, clipping, the moving average and mixed precision."""

import math
from functools import partial

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gtrain import Callback, InputError, Trainer
from gtrain.dataloaders import FullSampler, Loader, NeighborSampler
from tests.graphs import plain_graph, same_weights, typed_graph, weights_of
from tests.training.fixtures import fit, norm_of, noting, script_scores, small_model, step_gradients

TABLE = "encoder.types.1.embedding.weight"


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "lr": 0.1, "optimizer_options": {"momentum": 0.5}},
        {"optimizer": "torch.optim:SGD", "lr": 0.1, "optimizer_options": {"momentum": 0.5}},
        {"optimizer": partial(torch.optim.SGD, lr=0.1, momentum=0.5)},
        {"optimizer": lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.5)},
        {"optimizer": "SGD", "groups": {"stages": {"lr": 0.1, "options": {"momentum": 0.5}}}},
    ],
)
def test_an_optimiser_by_name_or_factory_equals_a_plain_torch_loop(options):
    graph = plain_graph()
    model, (batch,) = small_model(graph), Loader(graph, FullSampler(), "train")
    optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    for _ in range(3):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(batch), torch.from_numpy(batch.labels)).backward()
        optimiser.step()
    torch.testing.assert_close(
        fit(graph, sampler=FullSampler(), val_every=0, **options).weights, weights_of(model)
    )


def first_moves(**options):
    """Adam's first step moves an element by the learning rate."""
    run = fit(typed_graph(), epoch_max=1, max_batches=1, val_every=0, **options)
    return {name: float((value - run.before[name]).abs().max()) for name, value in run.weights.items()}


def test_patterns_set_rates_and_freeze():
    groups = {"embedding": {"lr": 0.5}, "stages.0": {"freeze": True}, "stages.0.*.bias": {"freeze": False}}
    moves = first_moves(lr=0.01, groups=groups)
    expected = {
        TABLE: 0.5,
        "stages.0.layer.weight": 0,
        "stages.0.layer.bias": 0.01,
        "stages.1.layer.weight": 0.01,
    }
    assert {name: moves[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_embeddings_alone_can_train_and_freezing_ends_with_the_run():
    run = fit(typed_graph(), groups={"*": {"freeze": True}, "embedding": {"freeze": False}})
    assert [name for name, value in run.weights.items() if not value.equal(run.before[name])] == [TABLE]
    assert all(parameter.requires_grad for parameter in run.model.parameters())


def test_adamw_decays_embeddings_apart_from_their_gradient():
    options = {"optimizer": "adamw", "lr": 0.01, "epoch_max": 1, "sampler": FullSampler()}
    free, decayed = (
        fit(typed_graph(), groups={"embedding": {"weight_decay": d}}, **options) for d in (0, 30)
    )
    moved = (free.weights[TABLE] != free.before[TABLE]).any(dim=1)
    torch.testing.assert_close(
        (free.weights[TABLE] - decayed.weights[TABLE])[moved], 0.3 * free.before[TABLE][moved]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": {"embedding": {"lr": 1}}}, "the pattern 'embedding' matches no parameter.*stages.0"),
        ({"groups": {"*": {"freeze": True}}}, "Every parameter is frozen"),
        ({"groups": {"bias": {"rl": 1}}}, "Unknown key 'train.groups.PATTERN.rl'"),
        ({"groups": {"bias": {"options": {"momentum": 1}}}}, "Unknown option"),
        ({"optimizer": "adamm"}, "Did you mean 'adam"),
        ({"optimizer": "lbfgs"}, "LBFGS cannot be used"),
        ({"optimizer": "sgd", "optimizer_options": {"betas": 1}}, "betas.*train.optimizer_options"),
        ({"optimizer": lambda groups: torch.optim.SGD(groups), "weight_decay": 1}, "does not take"),
        ({"schedule": "StepLR"}, "step_size.*train.schedule_options"),
        ({"schedule": "cosin"}, "Did you mean 'cosine'"),
        ({"schedule": "cosine", "schedule_options": {"a": 1}}, "takes no"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        fit(**options)


def rates_used(graph, **options):
    """Return, for each optimiser, its rate at each of three epochs' two steps."""
    rates = {}

    def note(optimiser, *_):
        rates.setdefault(type(optimiser).__name__, []).append(optimiser.param_groups[0]["lr"] / 0.008)

    with register_optimizer_step_pre_hook(note):
        fit(graph, lr=0.008, max_batches=2, **{"lr_min": 0, **options})
    return rates


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"schedule": "constant"}, [1] * 6),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"schedule": "cosine"}, [(1 + math.cos(math.pi * step / 6)) / 2 for step in range(6)]),
        ({"schedule": "linear", "schedule_unit": "epoch", "lr_min": 0.002}, [1, 1, 0.75, 0.75, 0.5, 0.5]),
        ({"schedule": "StepLR", "schedule_options": {"step_size": 1}}, [1, 1, 0.1, 0.1, 0.01, 0.01]),
        (
            {
                "schedule": partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5),
                "schedule_unit": "step",
                "warmup_steps": 2,
            },
            [0.5, 0.5, 1 / 4, 1 / 8, 1 / 16, 1 / 32],
        ),
        (
            {
                "schedule": "CyclicLR",
                "schedule_options": {"base_lr": 0.002, "max_lr": 0.006, "step_size_up": 2},
            },
            [0.25, 0.5, 0.75, 0.5, 0.25, 0.5],
        ),
        ({"schedule": "ReduceLROnPlateau", "schedule_options": {"patience": 0}}, [1, 1, 1, 1, 0.1, 0.1]),
    ],
)
def test_schedules_drive_both_optimisers(monkeypatch, options, shares):
    script_scores(monkeypatch, loss=[1.0] * 3)
    assert rates_used(typed_graph(), **options) == dict.fromkeys(["Adam", "RowAdam"], pytest.approx(shares))


def test_clipping_by_value_covers_the_embeddings():
    (free,), (clipped,) = (step_gradients(typed_graph(), max_batches=1, clip_value=v) for v in (None, 1e-3))
    assert free[TABLE].abs().max() > 2e-3
    torch.testing.assert_close(clipped, {name: value.clamp(-1e-3, 1e-3) for name, value in free.items()})


@pytest.mark.parametrize("val_every", [0, 2])
def test_the_average_of_all_steps_is_validated_and_kept(val_every):
    graph, (steps, callback) = typed_graph(), noting("on_step_end", lambda state: weights_of(state.model))
    options = {
        "model": {"norm": "batch"},
        "sampler": NeighborSampler(batch_size=2, fanouts=[1, 1]),
        "lr": 0.05,
    }
    run = fit(graph, ema_decay=0.8, epoch_max=2, val_every=val_every, callbacks=[callback], **options)
    moved = (torch.stack([step[TABLE] for step in steps]).diff(dim=0) != 0).any(dim=2).float().mean()
    assert 0 < moved < 0.5, "most rows must stand still at a step"
    shares = 0.8 ** torch.arange(len(steps)).flip(0)
    means = {
        n: torch.stack([step[n] for step in steps], dim=-1) @ (shares / shares.sum()) for n in run.weights
    }
    torch.testing.assert_close(run.weights, means)
    if val_every:
        kept = Trainer(device="cpu").full_graph_inference(run.model, graph)["val"].loss
        assert run.history[-1]["val_loss"] == pytest.approx(kept, rel=1e-6)  # the two passes have other rows


def test_validating_the_average_does_not_disturb_training():
    losses = [fit(typed_graph(), **options).column("train_loss") for options in ({}, {"ema_decay": 0.5})]
    assert losses[0] == losses[1]


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_follows_fp32_and_is_unscaled_before_clipping(precision, dtype):
    graph, kinds = typed_graph(), set()
    model, options = small_model(graph), {"max_batches": 1, "precision": precision}
    model.register_forward_hook(lambda *given: kinds.add(given[2].dtype))
    small_scale = Callback(
        on_train_start=lambda state: setattr(state.optimisation.scaler, "_init_scale", 256.0)
    )
    (exact,), (mixed,) = (
        step_gradients(graph, max_batches=1),
        step_gradients(graph, model=model, callbacks=[small_scale], **options),
    )
    assert kinds == {dtype}
    assert norm_of({name: mixed[name] - exact[name] for name in exact}) < 0.1 * norm_of(exact)
    (clipped,) = step_gradients(graph, clip_norm=0.01, callbacks=[small_scale], **options)
    assert norm_of(clipped) == pytest.approx(0.01, rel=1e-3)


def test_fp16_skips_a_step_that_overflows_and_lowers_the_scale():
    seen, callback = noting("on_step_end", lambda s: (s.optimisation.scaler.get_scale(), weights_of(s.model)))
    huge = Callback(on_train_start=lambda state: setattr(state.optimisation.scaler, "_init_scale", 2.0**22))
    run = fit(typed_graph(), precision="fp16", epoch_max=4, val_every=0, callbacks=[huge, callback])
    assert seen[0][0] == 2**21
    assert same_weights(seen[0][1], run.before)
    assert not same_weights(run.weights, run.before)
