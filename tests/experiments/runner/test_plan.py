import re
import shutil

import numpy as np
import pytest

from gtrain import InputError
from gtrain.experiments.runner.plan import read_experiment
from gtrain.runs import recipes
from tests.training.fixtures import graph_folder

RECIPE = """
[recipe]
metric = "roc_auc"
published = 81.5
source = "A paper"
[train]
lr = 0.5
patience = 7
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    graph_folder(tmp_path)
    (tmp_path / "known.toml").write_text(RECIPE)
    monkeypatch.setattr(recipes, "_FOLDER", tmp_path)

    def read(text, **options):
        (tmp_path / "e.toml").write_text(text)
        return read_experiment(tmp_path / "e.toml", out=tmp_path / "out", **options).cells

    return read


def test_every_combination_is_a_cell_with_a_folder_of_its_own(plan):
    cells = plan("""
        datasets = ["data", "digits"]
        samplers = ["full", {name = "neighbor", fanouts = [3, 2]}]
        models = ["gcn", "sage"]
        seeds = 3
        grid.train.lr = [0.1, 0.2]
    """)
    assert len(cells) == 16 and len({job.folder for cell in cells for job in cell.jobs}) == 48
    assert cells[3].title == "data, gcn, neighbor fanouts=[3,2], train.lr=0.2"
    assert cells[3].jobs[2].settings == {
        "model": {"name": "gcn"},
        "sampler": {"name": "neighbor", "fanouts": [3, 2]},
        "train": {"lr": 0.2},
        "seed": 2,
    }


def test_listed_cells_take_their_defaults_from_the_top(plan):
    recipe, changed, bare, both = plan("""
        dataset = "data"
        seeds = [4, 9]
        [[cells]]
        recipe = "known"
        [[cells]]
        recipe = "known.toml"
        splits = 3
        settings.train.lr = 0.1
        [[cells]]
        [[cells]]
        name = "both"
        seeds = 2
        split_seeds = [5, 6]
    """)
    for cell in (recipe, changed):
        assert (cell.metric, cell.published, cell.source) == ("roc_auc", 81.5, "A paper")
    assert not recipe.note and "changes the recipe" in changed.note
    assert changed.jobs[2].settings == {
        "train": {"lr": 0.1, "patience": 7},
        "seed": 2,
        "data": {"split_index": 2},
    }
    assert (bare.setup, [job.settings for job in bare.jobs]) == ("defaults", [{"seed": 4}, {"seed": 9}])
    assert [job.folder.name for job in both.jobs] == [
        "seed0-draw5",
        "seed0-draw6",
        "seed1-draw5",
        "seed1-draw6",
    ]


def test_a_published_figure_is_not_shown_beside_another_metric(plan):
    assert plan('dataset = "data"\nrecipe = "known"\nmetric = "accuracy"')[0].published is None


def test_a_folder_follows_settings_and_content_but_not_names_or_places(plan, tmp_path):
    def folder(text="", **options):
        return plan(f'dataset = "data"\n{text}', **options)[0].jobs[0].folder

    first = folder('recipe = "known"')
    shutil.copytree(tmp_path / "data", tmp_path / "moved" / "data")
    assert folder('recipe = "known"', data=tmp_path / "moved") == first
    assert folder('[[cells]]\nname = "x"\nseeds = 9\nsettings.train = {patience = 7, lr = 0.5}') == first
    assert folder('recipe = "known"\nsettings.train.lr = 0.4') != first
    np.save(tmp_path / "data" / "y.npy", np.load(tmp_path / "data" / "y.npy")[::-1])
    assert folder('recipe = "known"') != first


def test_folder_names_stay_as_released_or_an_upgrade_would_repeat_every_run(plan):
    job = plan('dataset = "digits"\nmodel = "gcn"\nsettings.train.lr = 0.01\nsplits = [2]')[0].jobs[0]
    assert job.folder.parts[-2:] == ("digits-gcn-3ebfb6eb68", "seed2-split2")


def test_a_name_is_left_to_download_only_without_a_data_folder(plan, tmp_path):
    assert plan('dataset = "cora"')[0].jobs[0].source == "cora"
    with pytest.raises(InputError, match="cora does not exist"):
        plan('dataset = "cora"', data=tmp_path)


def test_results_inside_the_data_folder_do_not_count_as_data(tmp_path):
    data = graph_folder(tmp_path)
    folders = []
    for seeds in (1, 2):
        (data / "e.toml").write_text(f'dataset = "."\nseeds = {seeds}')
        folders.append(read_experiment(data / "e.toml", out=data / "out").cells[0].jobs[0].folder)
        (data / "out" / str(seeds)).mkdir(parents=True)
        (data / "out" / str(seeds) / "results.csv").write_text("a")
    assert folders[0] == folders[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('samplers = ["full", "clustr"]', "Did you mean 'cluster'"),
        ('models = ["gcn", "gnc"]', "Unknown model 'gnc'"),
        ('model = "no_such_module:Layer"', "cannot be imported"),
        ("grid.train.lr = [0.1, -1]", "train.lr=-1"),
        ("grid.train.lr = 0.1", "no list"),
        ("grid.seed = [1, 2]", "`seeds`"),
        ("seeds = 0", "count"),
        ("seeds = [1, 1]", "twice"),
        ("seed = 3", "under `settings`"),
        ("sedes = 3", "Did you mean 'seeds'"),
        ('model = "gcn"\nmodels = ["gat"]', "singular"),
        ('models = ["gcn", "gcn"]', "Two cells"),
        ('recipe = "knwon"', "Did you mean 'known'"),
        ("settings = {sampler.fanouts = [2], model.layers = 3}", "one fan-out a layer"),
        ("[cells]", "[[cells]]"),
        ('[[cells]]\n[[cells]]\ndataset = "dta"', "number 2"),
        ("compare.ibmb_node.top = [4, 0]", "top=0"),
        ("compare.ibmb_node.top = []", "empty"),
    ],
)
def test_a_fault_in_any_cell_is_refused(plan, text, message):
    with pytest.raises(InputError, match=f"e.toml.*{re.escape(message)}"):
        plan(f'dataset = "data"\n{text}')
