"""One run: data and settings in, a run folder out."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gtrain.dataloaders.loader import Loader
from gtrain.distributed.ranks import ALONE, Ranks, join
from gtrain.errors import InputError
from gtrain.graph.graph import Graph
from gtrain.inference.needs import needs
from gtrain.models.model import Model
from gtrain.models.stack import Network
from gtrain.models.user_model import as_model
from gtrain.readers import named
from gtrain.readers.load import load_graph
from gtrain.runs import folder as run_folder
from gtrain.runs import resuming
from gtrain.runs.baselines import weight_bytes
from gtrain.runs.config import RunConfig, exists, located_files, merge, parse
from gtrain.runs.defaults import choices, resolve_with
from gtrain.runs.final import finish
from gtrain.runs.folder import is_run, read_history, read_identity, read_metrics, write_report
from gtrain.runs.recipes import read_config
from gtrain.runs.restore import load_weights, read_weights
from gtrain.runs.saved import PathLike, Run, save_inputs
from gtrain.runs.sharing import shared_graph
from gtrain.training import fingerprint, records
from gtrain.training.batch_budget import check_embeddings, training_bytes
from gtrain.training.hardware import find_device, running_with
from gtrain.training.session import Session, Setup, prepare

log = logging.getLogger("gtrain")
Ready = tuple[Path, RunConfig, Session]
_YET_TO_LOAD = 160 << 20  # the libraries and kernels that training and the final steps bring in


def train(
    source: Any = None,
    /,
    *,
    out: PathLike | None = None,
    config: PathLike | None = None,
    resume: bool = False,
    callbacks: Sequence[Any] = (),
    **settings: Any,
) -> Run:
    """Train on anything that `load_graph` takes (by default the digits demo), and write a run folder.

    `settings` are the keys of the command, with a dict for a section. They win over `config`, a TOML
    file or a recipe's name. `model` may be a torch module of your own, which is trained in place.
    With `resume`, the run in `out` goes on, or is returned if it has finished.
    Under torchrun, all ranks must call this, and train one model.
    """
    from_file, own = merge(read_config(config) if config else {}), merge(settings)
    given = merge(from_file, located_files(from_file, source), own, located_files(own))
    return start(source, given, out=out, resume=resume, callbacks=callbacks)


def start(
    source: Any,
    given: Mapping[str, Any],
    *,
    out: PathLike | None = None,
    resume: bool = False,
    callbacks: Sequence[Any] = (),
    load: Callable[..., Graph] = load_graph,
) -> Run:
    """`train` for one table of settings. `load(source, **data_keys)` may hand out a graph that it keeps."""
    with (ranks := join()).together(), ExitStack() as stack:
        job = _Job(source, merge(given), callbacks, load, ranks, records.Launch(ranks), stack)
        folder = run_folder.as_path(out)
        restarted = job.launch.find(run_folder.candidates(folder))
        found = ranks.on_first(lambda: job.run_to_resume(restarted or folder, resume, bool(restarted)))
        ready = job.resume(found) if found else job.begin(restarted or folder)
        if isinstance(ready, Run):  # it had finished
            return ready
        folder, config, session = ready
        graph, state, earlier = session.loader.graph, session.state, session.state.seconds
        session.run()
        seconds = job.seconds | {"train": earlier + time.perf_counter() - job.prepared_at}
        metrics = finish(folder, config, graph, state, seconds)
        unnamed = None if _names_data(None, config) else graph
        return Run(folder, metrics, state.history, unnamed, config.model.name)


def fit(
    config: RunConfig, graph: Graph, callbacks: Sequence[Any] = ()
) -> tuple[torch.nn.Module, list[dict[str, Any]]]:
    """Train as a run with these resolved settings does, but write nothing and score no test node."""
    with _seeded(config), _running(config):
        model = _model(config, graph)
        session = prepare(_setup(config, callbacks), model, *_loaders(config, graph, model.hops))
        session.take_initial_weights()
        session.run()
    return session.state.model, session.state.history


@dataclass(eq=False)
class _Job:
    """Gets a new or a resumed run ready to train: its settings, graph, session and folder."""

    source: Any
    given: dict[str, Any]
    callbacks: Sequence[Any]
    load: Callable[..., Graph]
    ranks: Ranks  # only the first looks at the run folder, which the others may not see
    launch: records.Launch
    stack: ExitStack  # holds the folder's lock, the back end, the memory bound and the seed
    seconds: dict[str, float] = field(default_factory=dict)
    prepared_at: float = 0.0
    reasons: Sequence[str] = ()  # for the defaults of a new run

    def run_to_resume(self, folder: Path | None, resume: bool, restarted: bool) -> Path | None:
        """Lock and return the folder of a run that goes on, or make sure that a new one can begin."""
        if folder is not None and (resume or restarted) and is_run(folder):
            self.stack.enter_context(records.locked(folder))
            return folder
        if resume and folder is None:
            raise InputError("Resuming needs the run folder. Give it: gtrain train --out RUN --resume")
        asked = parse(self.given)
        if folder is not None:
            if resume and not (records.is_free(folder) and _names_data(self.source, asked)):
                raise InputError(
                    f"There is no run to resume in {folder}: it lacks a run's {run_folder.CONFIG} or "
                    f"{run_folder.IDENTITY}. Give the run's folder as --out, or a new one without --resume."
                )
            records.check_free(folder)
        return None

    def begin(self, out: Path | None) -> Ready:
        asked = parse(self.given)
        source = self._source(asked) if _names_data(self.source, asked) else named.DIGITS
        name, graph = _dataset_name(source), self._graph(source, asked)
        acting = choices(self.given, graph)
        config = resolve_with(acting, self.given | {"dataset": name}, graph)
        self.reasons = [str(rule) for rule in acting]
        for reason in self.reasons:
            log.info(reason)
        session, data = self._session(config, graph), fingerprint.of_data(graph)
        session.take_initial_weights()
        config = _as_planned(config, session)
        config.as_toml()  # refuses settings that cannot be saved, before a folder is made
        claim = run_folder.claimed(out, Path(name or "graph").stem)
        folder = self.ranks.on_first(lambda: self.stack.enter_context(claim))
        session.write_to(folder, data)
        self._start_folder(folder, config, graph, data)
        return folder, config, session

    def resume(self, folder: Path) -> Ready | Run:
        on_first = self.ranks.on_first
        stored, moved = on_first(lambda: resuming.stored_config(folder)), _dataset_name(self.source)
        config = resuming.resumed_config(folder, stored, self.given | ({"dataset": moved} if moved else {}))
        finished = on_first((folder / run_folder.METRICS).is_file)
        done = finished and _without_place(config) == _without_place(stored)
        if done and self.source is None and config.data == stored.data:
            return self._finished(folder, config, None)
        if not _names_data(self.source, config):
            raise InputError(f"The run in {folder} was given its graph in Python. Pass the same one again.")
        graph = self._graph(self._source(config), config)
        data = fingerprint.of_data(graph)
        on_first(lambda: fingerprint.check_same(read_identity(folder).get("data", {}), data, folder))
        if done:
            return self._finished(folder, config, None if _names_data(None, config) else graph)
        session = self._session(config, graph)
        session.write_to(folder, data)
        if not session.resume() and finished:
            raise InputError(
                f"The run in {folder} has finished, and has no checkpoint to go on from. "
                f"Start a new run from its weights with train.init_from={folder}"
            )
        self._start_folder(folder, config, graph, data)
        return folder, config, session

    def _finished(self, folder: Path, config: RunConfig, unnamed: Graph | None) -> Run:
        """Return a run that has nothing left to do. A user's module gets its weights, as if just trained."""
        log.info(f"The run in {folder} has finished. A higher train.epoch_max would train it further.")
        on_first = self.ranks.on_first
        if not self.ranks.rank and not (folder / run_folder.REPORT).exists():  # written after the metrics
            write_report(folder)
        if (module := config.model.module) is not None:
            load_weights(module, on_first(lambda: read_weights(folder)), folder)
        metrics, history = on_first(lambda: (read_metrics(folder), read_history(folder)))
        return Run(folder, metrics, history, unnamed, config.model.name)

    def _source(self, config: RunConfig) -> Any:
        return config.dataset if self.source is None else self.source

    def _graph(self, source: Any, config: RunConfig) -> Graph:
        self.stack.enter_context(_running(config))
        started = time.perf_counter()
        keys = config.data.model_dump(exclude_defaults=True)
        graph = shared_graph(self.ranks, source, keys, lambda: self.load(source, **keys))
        self.seconds["load"] = time.perf_counter() - started
        sizes = ", ".join(f"{len(nodes):,} {name}" for name, nodes in graph.splits.items())
        classes = len(graph.classes)
        log.info(f"{graph.num_nodes:,} nodes, {graph.num_edges:,} edges, {classes} classes; {sizes}.")
        if not len(graph.splits["train"]):
            raise InputError("The graph has no labelled training nodes. Give labels, or a split with some.")
        return graph

    def _session(self, config: RunConfig, graph: Graph) -> Session:
        self.stack.enter_context(_seeded(config))
        started, model = time.perf_counter(), _model(config, graph)
        _check_final_pass(config, graph, model, len(self.ranks.local))
        with self.ranks.leader_first():
            loaders = _loaders(config, graph, model.hops)
        self.prepared_at = time.perf_counter()
        self.seconds["prepare"] = self.prepared_at - started
        return prepare(_setup(config, self.callbacks, self.ranks), model, *loaders)

    def _start_folder(self, folder: Path, config: RunConfig, graph: Graph, data: Mapping[str, Any]) -> None:
        if not self.ranks.rank:
            self.launch.sign(folder)
            run_folder.start(folder, config, data, self.reasons)
            save_inputs(folder, graph)


def _as_planned(config: RunConfig, session: Session) -> RunConfig:
    """Save what was worked out from the memory, so that the run can be repeated."""
    train = config.train.model_copy(
        update={"batch_bytes": session.state.batch_bytes, "find_batch_size": False}
    )
    return config.model_copy(update={"train": train, "sampler": session.loader.sampler})


def _without_place(config: RunConfig) -> dict[str, Any]:
    return {key: value for key, value in config.as_table().items() if key not in ("dataset", "data")}


def _names_data(source: Any, config: RunConfig) -> bool:
    return source is not None or bool(config.dataset or config.data.edges)


def _dataset_name(source: Any) -> str | None:
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source).expanduser()
    return str(path.resolve()) if exists(path) else str(source)


def _running(config: RunConfig) -> AbstractContextManager[None]:
    return running_with(config.backend, config.memory, find_device(config.device))


@contextmanager
def _seeded(config: RunConfig) -> Iterator[None]:
    with torch.random.fork_rng(devices=[] if config.device == "cpu" else None):
        torch.manual_seed(config.seed)
        yield


def _model(config: RunConfig, graph: Graph) -> Model:
    device = find_device(config.device)
    if (module := config.model.module) is not None:
        return as_model(module, graph, device, config.model.layers)
    check_embeddings(graph, config.model, config.train, device)
    return Network(graph, config.model).to(device)


def _check_final_pass(config: RunConfig, graph: Graph, model: Model, sharers: int) -> None:
    """Refuse now what would otherwise fail once the training is done."""
    spreading = config.final.correct_and_smooth or config.final.baselines
    needed = needs(model, graph, config.inference.chunk_bytes, spreading=spreading)
    reserved = training_bytes(model.module, config.train) if config.device == "cpu" else 0
    reserved += weight_bytes(graph, graph.num_outputs) if config.final.baselines else 0
    needed.check(reserved + _YET_TO_LOAD, sharers)


def _loaders(config: RunConfig, graph: Graph, hops: int) -> tuple[Loader, Loader | None]:
    options = {"seed": config.seed, **dict(config.loader)}
    loader = Loader(graph, config.sampler, "train", inductive=config.data.inductive, **options)
    loader.prepare(hops, training=True)
    val_loader = None
    if config.eval_sampler is not None and len(graph.splits["val"]):
        val_loader = Loader(graph, config.eval_sampler, "val", **options)
        val_loader.prepare(hops, training=False)
    return loader, val_loader


def _setup(config: RunConfig, callbacks: Sequence[Any], ranks: Ranks = ALONE) -> Setup:
    return Setup(
        config.train,
        find_device(config.device),
        config.precision,
        config.backend,
        config.inference.chunk_bytes,
        config.memory,
        callbacks,
        ranks,
    )
