"""Optimisers by name, over parameters grouped by the patterns of `train.groups`."""

import inspect
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gtrain.errors import InputError, unknown
from gtrain.training import plugins
from gtrain.training.config import TrainConfig
from gtrain.training.optim.row_adam import RowAdam

Options = dict[str, Any]
_UNFIT = {
    "LBFGS": "it needs the whole loss again at each trial step",
    "SparseAdam": "it takes only sparse gradients, and embeddings have an optimiser of their own",
}


def embedding_tables(model: nn.Module) -> set[Tensor]:
    return {m.weight for m in model.modules() if isinstance(m, nn.Embedding) and m.sparse}


def make_optimisers(model: nn.Module, config: TrainConfig) -> tuple[list[Optimizer], list[Tensor]]:
    """Return the dense optimiser and the embeddings' (those that have work), and what is frozen."""
    options, tables = _options_by_parameter(model, config), embedding_tables(model)
    frozen = [p for p, chosen in options.items() if chosen.pop("freeze", False)]
    for parameter in frozen:
        del options[parameter]
    if not options:
        raise InputError("Every parameter is frozen. Leave some out of train.groups.")
    optimisers: list[Optimizer] = []
    if dense := _grouped((p, chosen) for p, chosen in options.items() if p not in tables):
        optimisers.append(_dense_optimiser(dense, config))
    if rows := _grouped((p, chosen) for p, chosen in options.items() if p in tables):
        decoupled = any(o.defaults.get("decoupled_weight_decay") for o in optimisers)
        optimisers.append(RowAdam(rows, config.lr, config.weight_decay, decoupled=decoupled))
    known = {name for optimiser in optimisers for name in optimiser.defaults}
    for pattern, group in config.groups.items():
        for name in group.options.keys() - known:
            raise unknown(f"option in train.groups.{pattern}.options:", name, sorted(known))
    return optimisers, frozen


def _options_by_parameter(model: nn.Module, config: TrainConfig) -> dict[Tensor, Options]:
    """A pattern matches whole parts of a dotted name, anywhere in it. A later pattern wins."""
    names = dict(model.named_parameters())
    options: dict[Tensor, Options] = {p: {} for p in names.values() if p.requires_grad}
    for pattern, group in config.groups.items():
        matched = [p for name, p in names.items() if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not matched:
            raise InputError(
                f"train.groups: the pattern {pattern!r} matches no parameter. "
                f"The model has: {', '.join(list(names)[:40])}."
            )
        for parameter in options.keys() & matched:
            options[parameter] |= group.model_dump(exclude_none=True, exclude={"options"}) | group.options
    return options


def _grouped(parameters: Iterable[tuple[Tensor, Options]]) -> list[Options]:
    """Those without a rate of their own come first: the history shows the first group's."""
    groups: dict[str, Options] = {}
    for parameter, options in parameters:
        groups.setdefault(repr(options), {"params": [], **options})["params"].append(parameter)
    return sorted(groups.values(), key=lambda group: "lr" in group)


def _dense_optimiser(groups: list[Options], config: TrainConfig) -> Optimizer:
    factory = find_factory(config.optimizer, "train.optimizer", torch.optim, Optimizer)
    if reason := _UNFIT.get(getattr(factory, "__name__", "")):
        raise InputError(f"train.optimizer={factory.__name__} cannot be used: {reason}. Choose another.")
    taken, bound = inspect.signature(factory).parameters, getattr(factory, "keywords", {})
    takes_any = any(p.kind is p.VAR_KEYWORD for p in taken.values())
    offered: Options = {"lr": config.lr, "weight_decay": config.weight_decay}
    options = {k: v for k, v in offered.items() if (takes_any or k in taken) and k not in bound}
    if config.weight_decay and "weight_decay" not in options:
        raise InputError("train.optimizer does not take train.weight_decay. Leave that at 0.")
    if factory in (torch.optim.Adam, torch.optim.AdamW) and "foreach" not in config.optimizer_options:
        options["fused"] = True
    return build(factory, groups, options | config.optimizer_options, "train.optimizer", Optimizer)


def find_factory(given: Any, key: str, module: Any, base: type, own: Iterable[str] = ()) -> Any:
    """Return the subclass of `base` in a torch module that has this name, or else the user's own code."""
    if not isinstance(given, str) or ":" in given:
        return plugins.load(given, key)
    classes = {
        name.lower(): kind
        for name, kind in vars(module).items()
        if isinstance(kind, type) and issubclass(kind, base) and kind is not base and name[0] != "_"
    }
    if given.lower() not in classes:
        raise unknown(key, given.lower(), [*own, *classes])
    return classes[given.lower()]


def build(factory: Callable[..., Any], first: Any, options: Options, key: str, base: type) -> Any:
    try:
        made = factory(first, **options)
    except (TypeError, ValueError) as error:
        raise InputError(f"{key} cannot be made: {error}. See {key}_options.") from error
    if not isinstance(made, base):
        raise InputError(f"{key} returned a {type(made).__name__}. It must return a torch {base.__name__}.")
    return made
