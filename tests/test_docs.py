"""The manual says what the code does.

Every code block runs, in the order of its page, on the made-up data of `examples/data.py`. Training stops
after two epochs, and an experiment's cell after one run. `examples/running.py` has the kinds of block.
"""

import re
import runpy
import sys
from itertools import islice
from types import ModuleType

import pytest

from gtrain.experiments.runner import jobs, plan, schedule
from gtrain.runs.config import RunConfig
from gtrain.training.callbacks import Hooks
from tests.examples import data
from tests.examples.pages import PAGES, ROOT, examples
from tests.examples.running import run

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_the_settings_page_is_current():
    made = runpy.run_path(str(ROOT / "docs/make_settings.py"))
    assert made["PAGE"].read_text(encoding="utf-8") == "\n".join(made["parts"]()), "run docs/make_settings.py"


@each_page
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@each_page
def test_the_keys_and_files_that_the_text_names_exist(page):
    text, keys = page.read_text(encoding="utf-8"), RunConfig.dotted_keys()
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    for code in re.findall(r"(?<!`)`([^`\n]+)`", text):
        for key in re.findall(rf"(?<![\w./])((?:{sections})\.\w+)(?=[=. ]|$)", code):
            assert key in keys or key.endswith((".json", ".toml", ".py", ".csv")), key
        for file in re.findall(r"(?<![\w./])((?:tests|benchmarks|docs|gtrain)/[\w/]+\.\w+)", code):
            assert (ROOT / file).exists(), file


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    data.write_files(folder := tmp_path_factory.mktemp("files"))
    return folder


class _InThisProcess(jobs.Executor):
    def close(self):
        pass


@pytest.fixture
def run_page(files, tmp_path, monkeypatch):
    def stop(state):
        if state.epoch >= 2:
            state.stop()

    start, repeats = Hooks.__init__, plan._repeats
    monkeypatch.setattr(Hooks, "__init__", lambda hooks, state, given: start(hooks, state, [*given, stop]))
    monkeypatch.setattr(plan, "_repeats", lambda *given: islice(repeats(*given), 1))
    monkeypatch.setattr(schedule, "Worker", _InThisProcess)
    monkeypatch.setitem(sys.modules, "mine", module := ModuleType("mine"))  # a page's Python, for `mine:Name`
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def run_page(text):
        data.fill(tmp_path, files, text)
        vars(module).update(data.names())
        for example in examples(text):
            try:
                run(example, module)
            except BaseException as error:
                error.add_note(f"In the block at line {example.line}:\n{example.text}")
                raise

    return run_page


@each_page
def test_the_examples_run(page, run_page):
    run_page(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("    gtrain train shops/ --label sort", "sort"),
        ("- A list:\n\n      gtrain train shops/ model.hiden=3", "hiden"),
        ("<!-- parsed only: needs a GPU -->\n    gtrain train device=cuda train.rate=1", "train.rate"),
        ("<!-- parsed only: long -->\n```sh\ngtrain train --config no_recipe\n```", "no_recipe"),
        ("    torchrun --standalone -m gtrain train --output a", "--output"),
        ("    python benchmarks/kills.py --deaths 3", "2"),
        ("    pip install '.[rdf,gpu]'", "gpu"),
        ("    rsync a b", "cannot check"),
        ("```\ngtrain train\n```", "Fence it"),
        ("```python\ngtrain.fit(graph)\n```", "fit"),
        ("```toml\nmodel.depth = 3\n```", "model.depth"),
    ],
)
def test_a_wrong_example_is_noticed(block, message, run_page):
    with pytest.raises((Exception, SystemExit)) as caught:
        run_page(f"# A page\n\n{block}\n")
    assert message in str(caught.value) and "line" in caught.value.__notes__[0]
