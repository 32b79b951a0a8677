"""Fills in what the user left open, so that `config.toml` holds every choice."""

from collections.abc import Mapping, Sequence
from typing import Any

from gtrain.graph.graph import Graph
from gtrain.models.registry import find_layer
from gtrain.runs.config import RunConfig, merge, parse
from gtrain.runs.rules import Rule, rules
from gtrain.runs.traits import Traits
from gtrain.training.hardware import find_device, find_precision


def choices(given: Mapping[str, Any], graph: Graph) -> list[Rule]:
    """Return the rules that act, each with only the keys that neither the user nor a later rule sets."""
    given = merge(given)
    asked = parse(given)
    found = list(rules(Traits(graph), asked)) if asked.adapt else []
    if hops := asked.sampler.hops:
        found.append(Rule("the sampler's hops", {"model.layers": hops}))
    taken = {f"{name}.{key}" for name, table in given.items() if isinstance(table, dict) for key in table}
    acting: list[Rule] = []
    for rule in reversed(found):
        if left := {key: value for key, value in rule.settings.items() if key not in taken}:
            acting.insert(0, Rule(rule.reason, left))
            taken |= left.keys()
    return acting


def resolve(given: Mapping[str, Any], graph: Graph) -> RunConfig:
    return resolve_with(choices(given, graph), given, graph)


def resolve_with(acting: Sequence[Rule], given: Mapping[str, Any], graph: Graph) -> RunConfig:
    config = parse(merge(*(rule.settings for rule in acting), given))
    device = find_device(config.device)
    chosen: dict[str, Any] = {
        "adapt": False,  # the rules have acted, and must not set what a saved config leaves out
        "device": str(device),
        "precision": find_precision(config.precision, device, graph),
        "train": config.train.model_copy(update={"epoch_min": config.train.least_epochs}),
    }
    if find_layer(config.model.name).reads_edges:
        sampler = config.sampler.resolved(graph, config.model.layers)
        if not config.train.find_batch_size:  # which resolves it for each size that it tries
            chosen["sampler"] = sampler
        if evaluator := config.eval_sampler or sampler.evaluator():
            chosen["eval_sampler"] = evaluator.resolved(graph, config.model.layers)
    return config.model_copy(update=chosen)
