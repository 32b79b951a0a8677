import csv
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, multilabel_confusion_matrix

import gtrain
from gtrain.runs.folder import write_report
from tests.graphs import plain_arrays, typed_graph


class Page(HTMLParser):
    """A report's tags, and under each heading its table rows and its texts."""

    def __init__(self, run):
        super().__init__()
        self.tags, self.attributes, self.rows, self.texts, self.heading = [], set(), {}, {}, None
        self.in_cell = False
        self.feed((run.path / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)
        if tag == "tr":
            self.rows.setdefault(self.heading, []).append([])
        if tag in ("td", "th"):
            self.in_cell = True
            self.rows[self.heading][-1].append("")

    def handle_endtag(self, tag):
        self.in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        if self.tags and self.tags[-1] == "h2":
            self.heading = data
        elif self.in_cell:
            self.rows[self.heading][-1][-1] += data
        else:
            self.texts.setdefault(self.heading, []).append(data)


def train(source, folder, **settings):
    return gtrain.train(source, out=folder / "run", model={"hidden": 8}, train={"epoch_max": 3}, **settings)


def predictions_of(run, nodes):
    with (run.path / "predictions.csv").open(newline="", encoding="utf-8") as file:
        return np.array([row["prediction"] for row in csv.DictReader(file)])[nodes]


def test_the_report_shows_what_the_predictions_hold(tmp_path):
    arrays = plain_arrays(nodes=200, edges=600)
    run, test = train(arrays, tmp_path, data={"directed": True}), arrays["test_idx"]
    page, truth, answers = Page(run), arrays["y"][test], predictions_of(run, test).astype(int)
    assert page.rows["Scores"][2][:3] == ["test", "50", f"{np.mean(truth == answers):.2%}"]
    counts = confusion_matrix(truth, answers)
    assert {text for text in page.texts["Confusion"] if "predicted as" in text} == {
        f"{row} predicted as {column}: {counts[row, column]} of {counts[row].sum()}"
        for row, column in np.argwhere(counts)
    }
    assert int(page.rows["Confusion"][1][2]) == (counts - np.diag(counts.diagonal())).max()
    recalls = counts.diagonal() / counts.sum(axis=1)
    assert [row[4] for row in page.rows["Classes"][1:]] == [f"{recall:.1%}" for recall in recalls]
    degrees = np.bincount(np.unique(arrays["edge_index"], axis=1)[1], minlength=200)[test]
    for ends, nodes, accuracy, _ in page.rows["Accuracy by degree"][1:]:
        within = (degrees >= int(ends.split()[0])) & (degrees <= int(ends.split()[-1]))
        assert (int(nodes), accuracy) == (within.sum(), f"{np.mean((truth == answers)[within]):.1%}")
    assert sum(int(row[1]) for row in page.rows["Accuracy by degree"][1:]) == 50
    assert sum(float(row[2][:-1]) for row in page.rows["Where the time went"][1:]) == pytest.approx(
        100, abs=1
    )
    assert page.tags.count("polyline") == 4
    assert "model.hidden" in page.texts["Settings"]


def test_it_is_drawn_again_from_the_folder_alone(tmp_path):
    run = train(plain_arrays(), tmp_path)
    moved = shutil.move(run.path, tmp_path / "moved")
    first = (moved / "report.html").read_bytes()
    (moved / "report.html").unlink()
    assert write_report(moved).read_bytes() == first


def test_users_text_stays_text(tmp_path):
    names = ["<script>a</script>", '"><img src=x>', "&amp;\x1b"]
    arrays = plain_arrays()
    page = Page(train(arrays | {"y": np.array(names)[arrays["y"]]}, tmp_path))
    assert {row[0] for row in page.rows["Classes"][1:]} == {*names[:2], "&amp;\\x1b"}
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes


def test_several_labels_get_a_confusion_row_each(tmp_path):
    graph = typed_graph(multi_label=True, papers=80)
    run, test = train(graph, tmp_path), graph.splits["test"]
    answers = [[name in answer.split("|") for name in graph.classes] for answer in predictions_of(run, test)]
    expected = multilabel_confusion_matrix(graph.labels[test], answers).reshape(3, 4)[:, ::-1]
    assert [list(map(int, row[1:])) for row in Page(run).rows["Confusion"][1:]] == expected.tolist()


def test_thousands_of_classes_keep_it_small(tmp_path):
    off = {"baselines": False, "correct_and_smooth": False}
    run = train(plain_arrays(nodes=6000, classes=2000), tmp_path, final=off)
    assert (run.path / "report.html").stat().st_size < 500_000
    assert len(Page(run).rows["Classes"]) < 60
    assert np.sum(json.loads((run.path / "report.json").read_text())["confusion"]["counts"]) == 1500


@pytest.mark.parametrize(("empty", "shown"), [(["test_idx"], "val"), (["test_idx", "val_idx"], None)])
def test_missing_splits_leave_out_what_needs_them(tmp_path, empty, shown):
    page = Page(train(plain_arrays() | {name: [] for name in empty}, tmp_path))
    assert [row[0] for row in page.rows.get("Scores", [])[1:2]] == ([shown] if shown else [])
    assert ("Classes" in page.rows) == bool(shown)
    assert page.tags.count("polyline") == (4 if shown else 2)
