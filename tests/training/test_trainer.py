import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, f1_score, log_loss

from gtrain import Callback, InputError, Trainer, chunked_pass, load_graph
from gtrain.dataloaders import FullSampler, Loader, NeighborSampler
from tests.graphs import plain_arrays, plain_graph, same_weights, typed_graph, weights_of
from tests.training.fixtures import fit, gradients_seen, norm_of, script_scores, small_model


class OneThenThree(NeighborSampler):
    def plan(self, task, rng):
        return [task.nodes[:1], task.nodes[1:]]


class Unshuffled(NeighborSampler):
    def plan(self, task, rng):
        return task.batches(self.batch_size, np.random.default_rng(0))


class Snapshots(Callback):
    def __init__(self):
        self.weights = []

    def on_epoch_end(self, state):
        self.weights.append(weights_of(state.model))


def outputs_seen(model):
    """Return the lists that get each batch's output nodes, in training and outside it."""
    seen = {True: [], False: []}
    model.register_forward_pre_hook(lambda m, given: seen[m.training].append(given[0].output_nodes))
    return seen[True], seen[False]


@pytest.mark.parametrize("window", [2, 4])
def test_a_window_weighs_its_nodes_equally(window):
    arrays = {"edge_index": [[0], [1]], "x": np.zeros((6, 2)), "y": [0, 1, 1, 1, 0, 1]}
    graph = load_graph(arrays | {"train_idx": [0, 1, 2, 3], "val_idx": [4], "test_idx": [5]})
    model = small_model(graph, name="sage", layers=1)
    with gradients_seen(model) as steps:
        fit(graph, model=model, sampler=OneThenThree(), micro_batch=window, epoch_max=1)
    assert [step["stages.0.layer.bias"].tolist() for step in steps] == [pytest.approx([0.25, -0.25])]


def test_windows_equal_one_batch_of_their_nodes():
    graph, everyone = plain_graph(), {"fanouts": [-1, -1]}
    windows = fit(graph, sampler=Unshuffled(batch_size=4, **everyone), micro_batch=3, val_every=0)
    batches = fit(graph, sampler=Unshuffled(batch_size=12, **everyone), val_every=0)
    torch.testing.assert_close(windows.weights, batches.weights, atol=1e-5, rtol=0)
    assert windows.column("train_loss") == pytest.approx(batches.column("train_loss"), rel=1e-5)


def test_full_batch_training_equals_a_plain_torch_loop():
    graph = plain_graph()
    model, (batch,) = small_model(graph), Loader(graph, FullSampler(), "train")
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.1), []
    for _ in range(3):
        optimiser.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(model(batch), torch.from_numpy(batch.labels)))
        losses[-1].backward()
        optimiser.step()
    run = fit(graph, sampler=FullSampler(), lr=0.01, weight_decay=0.1, val_every=0)
    torch.testing.assert_close(run.weights, weights_of(model))
    assert run.column("train_loss") == pytest.approx([loss.item() for loss in losses])


def test_every_batch_is_trained_on_and_every_validation_node_scored():
    graph = plain_graph(nodes=100)
    model, sampler = small_model(graph), NeighborSampler(batch_size=2)
    trained, scored = outputs_seen(model)
    with gradients_seen(model) as steps:
        fit(graph, model=model, sampler=sampler, val_sampler=sampler, micro_batch=4, epoch_max=1)
    assert (len(trained), len(steps)) == (25, 7)
    assert sorted(np.concatenate(trained)) == sorted(graph.splits["train"])
    assert sorted(np.concatenate(scored)) == sorted(graph.splits["val"])


def test_the_batch_cap_shortens_each_epoch():
    model = small_model(plain_graph())
    trained, _ = outputs_seen(model)
    fit(model=model, max_batches=2)
    assert len(trained) == 6
    assert set(trained[0]) != set(trained[2])


def test_stopping_waits_for_epoch_min_and_keeps_the_best_weights(monkeypatch):
    script_scores(monkeypatch, loss=[1.0, 1.1, 1.2, 0.9, 0.8, 0.7, 0.75, 0.76, 0.1])
    seen = Snapshots()
    run = fit(monitor="loss", patience=2, epoch_min=5, epoch_max=50, callbacks=[seen])
    assert run.column("epoch") == list(range(1, 9))
    assert [same_weights(run.weights, weights) for weights in seen.weights].index(True) == 5


def test_stopping_watches_accuracy_and_a_tie_is_no_gain(monkeypatch):
    script_scores(monkeypatch, accuracy=[0.5, 0.7, 0.7, 0.6, 0.9], loss=[5, 4, 3, 2, 1])
    seen = Snapshots()
    run = fit(patience=2, epoch_min=0, epoch_max=5, callbacks=[seen])
    assert len(run.history) == 4
    assert same_weights(run.weights, seen.weights[1])


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({"lr_patience": 0}, [8, 8, 4, 2, 1, 0.5]),
        ({"lr_patience": 1}, [8, 8, 8, 4, 4, 2]),
        ({"lr_patience": 0, "lr_factor": 0.25}, [8, 8, 2, 0.5, 0.125, 0.03125]),
        ({"lr_patience": 0, "lr_cooldown": 2}, [8, 8, 4, 4, 4, 2]),
        ({"lr_patience": 0, "lr_min": 0.003}, [8, 8, 4, 3, 3, 3]),
        ({"lr_patience": 0, "lr_factor": 1}, [8] * 6),
    ],
)
def test_a_plateau_of_the_loss_lowers_the_rate(monkeypatch, options, rates):
    script_scores(monkeypatch, loss=[1.0] * 6, accuracy=np.linspace(0.1, 0.9, 6))
    run = fit(lr=0.008, epoch_max=6, max_batches=1, **options)
    assert run.column("lr") == pytest.approx([rate / 1000 for rate in rates])


def test_weight_decay_shrinks_dense_weights_and_embeddings():
    free, decayed = (fit(typed_graph(), weight_decay=decay, val_every=0).weights for decay in (0, 100))
    matrices = [name for name in free if name.endswith("weight")]
    assert any("embedding" in name for name in matrices)
    assert all(decayed[name].norm() < free[name].norm() for name in matrices)


@pytest.mark.parametrize("make", [plain_graph, typed_graph])
def test_clipping_bounds_the_norm_at_every_step(make):
    norms = {}
    for largest in (None, 0.01):
        model = small_model(make())
        with gradients_seen(model) as steps:
            fit(make(), model=model, clip_norm=largest)
        norms[largest] = [norm_of(step) for step in steps]
    assert min(norms[None]) > 0.1
    assert norms[0.01] == pytest.approx([0.01] * len(norms[None]), rel=1e-4)


def test_validation_is_exact_unless_a_loader_is_given():
    graph, nodes = plain_graph(), plain_graph().splits["val"]
    exact, whole, thin = (
        fit(graph, epoch_max=1, val_sampler=fanouts and NeighborSampler(fanouts=fanouts, batch_size=4))
        for fanouts in (None, [-1, -1], [1, 1])
    )
    expected = log_loss(graph.labels[nodes], chunked_pass(exact.model, graph, nodes).double().softmax(dim=1))
    assert exact.column("val_loss") + whole.column("val_loss") == pytest.approx([expected] * 2, rel=1e-5)
    assert thin.column("val_loss") != pytest.approx([expected], rel=1e-3)
    assert same_weights(exact.weights, thin.weights)


def test_validation_every_few_epochs_and_at_the_end():
    losses = fit(val_every=2, epoch_max=5).column("val_loss")
    assert [loss is not None for loss in losses] == [False, True, False, True, True]


def test_without_validation_the_last_weights_are_kept():
    seen = Snapshots()
    assert same_weights(fit(val_every=0, callbacks=[seen]).weights, seen.weights[-1])


@pytest.mark.parametrize("make", [plain_graph, typed_graph])
def test_both_kinds_of_inference_agree_with_scikit_learn(make):
    graph, trainer = make(), Trainer(device="cpu")
    model, nodes = fit(graph).model, graph.splits["test"]
    predicted = chunked_pass(model, graph)[nodes].argmax(dim=1)
    sampled = trainer.inference(model, Loader(graph, FullSampler(batch_size=4), "test"))
    for scores in (sampled, trainer.full_graph_inference(model, graph)["test"]):
        assert scores.accuracy == accuracy_score(graph.labels[nodes], predicted)
        assert scores.macro_f1 == pytest.approx(f1_score(graph.labels[nodes], predicted, average="macro"))
        assert scores.seconds > 0


def test_asked_nodes_come_back_in_their_order():
    graph, asked = plain_graph(), [5, 1, 5, 3]
    model = small_model(graph)
    scores = Trainer(device="cpu").inference(model, Loader(graph, FullSampler(batch_size=2), asked))
    torch.testing.assert_close(scores.logits, chunked_pass(model, graph)[asked])
    assert scores.count == 3
    with pytest.raises(InputError, match="no node 60"):
        Loader(graph, FullSampler(), [5, 60])


def test_the_order_of_a_split_and_the_shape_of_labels_change_nothing():
    arrays = plain_arrays()
    tidy = arrays | {name: np.sort(arrays[name]) for name in ("train_idx", "val_idx", "test_idx")}
    graphs = load_graph(arrays | {"y": arrays["y"][:, None]}), load_graph(tidy)
    first, second = (Trainer(device="cpu").full_graph_inference(fit(g).model, g)["test"] for g in graphs)
    assert first.scores() == second.scores()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patiense": 3}, "Did you mean 'train.patience'"),
        ({"lr": 0}, "train.lr=0"),
        ({"epoch_min": 5, "epoch_max": 2}, "train.epoch_min=5 is above"),
        ({"device": "gpu"}, "Unknown device"),
        ({"precision": "fp8"}, "Unknown precision"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(InputError, match=message):
        Trainer(**options)
