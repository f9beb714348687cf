import json
import shutil
from html.parser import HTMLParser

import pytest
from helpers import TINY, command, train

from samestep.report import page, picture
from samestep.report.charts import MOST_POINTS, Run, charts

ODD_NAME = "_<script>alert(1)<b>&\"'$\\frac{$ 日本"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)


def report(folder, *args, **options):
    result = command("report", *args, cwd=folder, **options)
    assert result.status == 0, result.err
    return (folder / "report.html").read_text(encoding="utf-8")


def test_runs_are_overlaid_with_their_differences(run, corpus, tmp_path):
    twin = shutil.copytree(run.folder, tmp_path / "twin")
    other = train(tmp_path / "other", corpus, TINY, "--ranks 1 --seed 7 --stop-after 4")
    html = report(tmp_path, run.folder, twin, other.folder)
    parsed = Page(html)
    assert {"Training loss", "Validation loss", "Learning rate"} <= set(parsed.texts)
    assert not {"src", "href"} & dict(parsed.attributes).keys() and html.count("url(") == html.count("url(#")
    assert {"finished", "stopped", "4 of 6"} <= set(parsed.texts)
    assert run.summary["weights_sha256"] in html and other.summary["weights_sha256"] in html
    assert f"The same weights, bit for bit: {run.folder}, {twin}." in parsed.texts
    differences = Page(html[html.index("Differences") : html.index("<details>")]).texts
    assert {"--seed", "7", "tokenizer"} <= set(differences) and "--dim" not in differences


def test_a_run_under_way_has_its_recipe_but_not_an_old_hash(run, tmp_path):
    live = shutil.copytree(run.folder, tmp_path / "live")
    with (live / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 7, "loss": None, "skipped": True}) + '\n{"step": 8, "lo')
    texts = Page(report(tmp_path, live, run.folder)).texts
    assert {"running or killed, 1 skipped", "The recipes are the same."} <= set(texts)
    assert texts.count(run.summary["weights_sha256"][:16]) == 1

    (live / "metrics.jsonl").write_text("")
    shutil.rmtree(live / "checkpoints")
    assert {"No steps yet.", "--max-lr"} <= set(Page(report(tmp_path, live)).texts)


def test_names_are_only_text(run, tmp_path):
    odd = shutil.copytree(run.folder, tmp_path / ODD_NAME)
    changes = {"weights_sha256": ODD_NAME, "recipe": {ODD_NAME: ODD_NAME, "corpus": ODD_NAME}, "steps": 9}
    (odd / "summary.json").write_text(json.dumps(run.summary | changes | {"stopped_by": ODD_NAME}))
    parsed = Page(report(tmp_path, [ODD_NAME], run.folder, "--png curves.png"))
    assert ODD_NAME in parsed.texts and not {"script", "b"} & set(parsed.tags)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_long_run_makes_a_small_page_that_keeps_its_spikes():
    rows = [{"step": step, "loss": 1e4 if step == 31_337 else 2.0} for step in range(1, 100_001)]
    runs = [Run("long", rows, {}, {})]
    (chart,) = charts(runs)
    assert chart.log and len(chart.curves[0].steps) == MOST_POINTS and chart.curves[0].high.max() == 1e4
    assert len(page.render(runs)) < 60_000
    assert picture.render(runs, "png").startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "values", [[0], [3, 3], [1, 1 + 1e-15], [1e-310, 1e299], [-1, None, float("inf"), "x"]]
)
def test_any_values_can_be_drawn(values):
    rows = [{"step": step, "loss": value} for step, value in enumerate(values, 1)]
    assert any(
        text.startswith("Training loss") for text in Page(page.render([Run("odd", rows, {}, {})])).texts
    )


def test_only_a_report_is_replaced(run, tmp_path):
    assert report(tmp_path, run.folder, "--png a.png") == report(tmp_path, run.folder, "--png a.png")
    (tmp_path / "mine.html").write_text("mine")
    for args, cause in [
        ([run.folder, "--out mine.html"], "is not a report"),
        ([run.folder, "--png mine.html"], "is not a report"),
        (["nowhere"], "not a run folder"),
    ]:
        result = command("report", *args, cwd=tmp_path)
        assert result.status == 2 and cause in result.err
    assert (tmp_path / "mine.html").read_text() == "mine"
