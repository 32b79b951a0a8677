"""Two ranks over loopback, against one process. One launch plays all of `scenarios`."""

import json
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from gtrain import InputError, chunked_pass, load_graph, load_run
from gtrain.cli.main import main
from gtrain.dataloaders import Loader, NeighborSampler
from gtrain.distributed import launch
from gtrain.runs.folder import read_history
from gtrain.training.step import DivergedError
from tests.graphs import plain_graph, same_weights
from tests.training import scenarios
from tests.training.fixtures import BrokenOffError, graph_folder, small_model, without_timings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback device")
PATIENCE = 1500  # seconds; only a hang takes that long


def environment(folder, **more):
    paths = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    own = {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": paths,
    }
    return os.environ | own | {"GTRAIN_CACHE": str(folder / "cache"), "TMPDIR": str(folder)} | more


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return graph_folder(tmp_path_factory.mktemp("ranks")).parent


@pytest.fixture(scope="module")
def seen(folder):
    """Return a function from a scenario's name to what each rank got."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", scenarios.__name__, folder]
    ranks = [subprocess.Popen(command, env=environment(folder, **meeting, RANK=rank)) for rank in "01"]
    try:
        assert [rank.wait(PATIENCE) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    found = [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in "01"]

    def outcomes(name, errors=False):
        both = [its[name] for its in found if name in its]
        if not errors and (failed := [its for its in both if isinstance(its, BaseException)]):
            raise AssertionError(name) from failed[0]
        return both

    return outcomes


def test_uneven_ranks_count_each_node_once_and_have_one_writer(seen, folder):
    first, second = seen("uneven")
    assert same_weights(first["weights"], second["weights"])
    assert without_timings(first["history"]) == without_timings(second["history"])
    assert first["counted"] == second["counted"] == [9, 9, 9]
    assert [row["val_nodes"] for row in first["history"]] == [5, 5, 5]
    batches = [
        [(outputs, inputs) for epoch, outputs, inputs in r["batches"] if epoch == 1] for r in (first, second)
    ]
    assert [[len(outputs) for outputs, _ in its] for its in batches] == [[4, 1], [4]]
    assert sorted(node for its in batches for outputs, _ in its for node in outputs) == list(range(9))
    graph = scenarios.uneven_graph()
    editor = [kind.name for kind in graph.node_types].index("editor")
    assert sum(any(editor in graph.types_of(inputs) for _, inputs in its) for its in batches) == 1
    assert same_weights(load_file(folder / "uneven0/weights.safetensors"), first["weights"])
    assert read_history(folder / "uneven0") == first["history"] and not (folder / "uneven1").exists()


@pytest.mark.parametrize("name", scenarios.GRADIENTS)
def test_two_ranks_give_the_gradients_of_one_process(seen, name):
    (first, second), alone = seen(f"gradients, {name}"), scenarios.gradients(name, ranks=1)
    assert len(alone) >= 2 and all(map(same_weights, first, second))
    torch.testing.assert_close(first, alone, rtol=1e-4, atol=1e-6)  # with the same parameters left out
    if name == "uneven":
        assert len({len(step) for step in first}) == 2


@pytest.mark.parametrize("name", scenarios.INFERENCE)
def test_exact_inference_is_split(seen, name):
    (first, first_rows), (second, second_rows) = seen(f"inference, {name}")
    graph, options, nodes = scenarios.INFERENCE[name]
    assert torch.equal(first, second)
    torch.testing.assert_close(first, chunked_pass(small_model(graph(), **options), graph(), nodes))
    assert first_rows + second_rows == scenarios.inference(name)[1] and first_rows and second_rows


def test_a_spilled_table_is_joined_where_it_lies(seen):
    expected = seen(f"inference, {next(iter(scenarios.INFERENCE))}")[0][0]
    for logits, mean, taken in seen("spilled"):
        assert torch.equal(logits, expected) and mean == 0.5 and taken < 8 << 20


def test_running_statistics_are_the_mean_of_the_ranks_that_had_a_batch(seen):
    for weights in seen("statistics of one"):
        torch.testing.assert_close(weights, scenarios.statistics(1))
    expected = dict.fromkeys(["stages.0.activation.mean", "stages.0.activation.variance"], 0)
    for batch in Loader(plain_graph(), NeighborSampler(batch_size=20), seed=0):
        (model := small_model(plain_graph(), norm="batch", layers=2))(batch)
        for name in expected:
            expected[name] += model.state_dict()[name] * len(batch.output_nodes) / 30
    for weights in seen("statistics of two"):
        torch.testing.assert_close({name: weights[name] for name in expected}, expected)


def test_no_two_batches_draw_the_same_numbers(seen):
    first, second = seen("masks")
    assert len({*first, *second}) == len(first) + len(second) == 8


@pytest.mark.parametrize(
    ("name", "error"),
    [("error", BrokenOffError), ("SIGTERM", KeyboardInterrupt), ("SIGINT", KeyboardInterrupt)],
)
def test_what_breaks_off_one_rank_ends_both_and_is_resumed_exactly(seen, name, error):
    weights, history = seen("unbroken")[0]
    for raised, (its_weights, its_history) in seen(name):
        assert isinstance(raised, error)
        assert same_weights(its_weights, weights) and without_timings(its_history) == without_timings(history)


def test_a_dead_rank_ends_the_other_which_saves_first(seen, folder, caplog):
    (error,) = seen("lost", errors=True)
    assert isinstance(error, ConnectionError) and "Rank 0 has no contact" in str(error)
    caplog.set_level("INFO", "gtrain")
    assert len(scenarios.noisy(out=folder / "lost", resume=True)[1]) == 3
    assert "Resuming in epoch 2, after batch 2" in caplog.text
    assert "The number of ranks was 2 and is now 1" in caplog.text


@pytest.mark.parametrize(
    ("hook", "steps"), [("on_train_start", 0), ("on_step_end", 3), ("on_epoch_end", 2), ("on_checkpoint", 2)]
)
def test_one_rank_stops_both(seen, hook, steps):
    (first_end, first), (second_end, second) = seen(f"stop, {hook}")
    assert first_end == second_end == (steps, "enough") and same_weights(first, second)


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("nan", DivergedError, "Epoch 1, batch 2: The loss is nan. Lower"),
        ("other seed", InputError, "The ranks disagree: seed is 0 on rank 0 and 1 on rank 1."),
        ("other data", InputError, "The ranks disagree: the "),
        ("other limit", InputError, "The ranks disagree: train.epoch_max is 2"),
        ("drift", InputError, "After epoch 1, stages.0"),
        ("used folder", InputError, "/"),
    ],
)
def test_both_ranks_are_told_what_is_wrong(seen, name, kind, words):
    first, second = seen(name, errors=True)
    assert isinstance(first, kind) and str(first).startswith(words) and str(first) == str(second)


def test_ranks_with_unequal_room_find_one_batch_size(seen):
    assert same_weights(*seen("largest batches"))


def test_a_machine_reads_the_files_once_and_maps_one_copy(seen, folder):
    first, second = seen("whole run")
    assert (first["reads"], second["reads"]) == (1, 0)
    files = [{tuple(line.split()[3:]) for line in its["maps"]} for its in (first, second)]
    assert files[0] == files[1] and len(files[0]) == 1 and not list(folder.glob("gtrain-*"))
    assert first["metrics"] == second["metrics"] and first["again"] == second["again"]
    assert first["metrics"]["environment"]["hardware"]["ranks"] == 2 and not (folder / "whole1").exists()
    alone = load_run(folder / "whole0").evaluate(load_graph(folder / "data"))
    for split in ("val", "test"):
        np.testing.assert_allclose(first["metrics"][split]["loss"], alone[split]["loss"], rtol=1e-5)


def test_torchrun_restarts_a_killed_rank_and_the_run_goes_on(seen, folder):
    (folder / "runs/data-1").mkdir(parents=True)
    (folder / "runs/data-1/.launch").write_text("of another launch\n")
    torchrun = (
        "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --max-restarts 1"
    )
    settings = [f"{key}={value}" for key, value in scenarios.COMMAND.items()]
    command = [sys.executable, *torchrun.split(), "-m", "gtrain", "train", "data", *settings]
    done = subprocess.run(
        command, cwd=folder, env=environment(folder), capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Resuming ") == done.stdout.count("Best epoch") == 1
    assert sorted(run.name for run in (folder / "runs").iterdir()) == ["data-1", "data-2"]
    run, unbroken = folder / "runs/data-2", folder / "whole0"
    assert same_weights(load_file(run / "weights.safetensors"), load_file(unbroken / "weights.safetensors"))
    assert without_timings(read_history(run)) == without_timings(read_history(unbroken))
    assert (
        json.loads((run / "metrics.json").read_text())["sampled"]
        == seen("whole run")[0]["metrics"]["sampled"]
    )


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"MASTER_ADDR": "127.0.0.1", "RANK": "2", "WORLD_SIZE": "3"}, (2, 3)),
        ({"MASTER_ADDR": "127.0.0.1", "OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, (1, 2)),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, (0, 1)),  # a scheduler's separate jobs
    ],
)
def test_the_place_comes_from_the_launcher(monkeypatch, variables, place):
    monkeypatch.setattr(os, "environ", variables)
    assert launch.place() == place


@pytest.mark.parametrize(
    ("rank", "words"), [("0", "runs in one process, not 2"), ("2", "RANK='2' is no rank")]
)
def test_other_commands_refuse_a_launcher(monkeypatch, capsys, rank, words):
    for name, value in {"MASTER_ADDR": "127.0.0.1", "RANK": rank, "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "argv", ["gtrain", "inspect", "digits"])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert words in capsys.readouterr().err
