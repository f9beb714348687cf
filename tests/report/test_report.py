import csv
import json
import shutil
from html.parser import HTMLParser

import pytest
from helpers import TINY, command, train

from samestep.report import charts, page, ranking
from samestep.report.experiment import Run, lines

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
    parsed = Page(report(tmp_path, [ODD_NAME], run.folder, "--png curves.png --x time"))
    assert ODD_NAME in parsed.texts and not {"script", "b"} & set(parsed.tags)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_long_run_makes_a_small_page_that_keeps_its_spikes():
    rows = [{"step": step, "loss": 1e4 if step == 31_337 else 2.0} for step in range(1, 100_001)]
    runs = [Run("long", rows, {}, {})]
    places, _, _, high = charts.curve(lines(runs)[0], "loss", "step", 400)
    assert len(places) == charts.MOST_POINTS and high.max() == 1e4
    html = page.render(runs)
    assert len(html) < 60_000 and "Training loss (log scale)" in html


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


def made_up(name, losses, branched_at=0, **flags):
    rows = [{"step": step, "loss": loss, "tokens_per_second": 64} for step, loss in enumerate(losses, 1)]
    return Run(
        name, rows, {}, {"batch": 4, "seq": 8, "seed": 0, "max_lr": 0.1, "min_lr": 0.01} | flags, branched_at
    )


def test_seeds_share_a_line_and_a_branch_leaves_its_parent():
    runs = [
        made_up("a", [4, 3, 2]),
        made_up("fast", [4, 1, 1], max_lr=1, min_lr=0.1),
        made_up("b", [6, 4], seed=1),
        made_up("branch", [4, 1, 9, 9], 2, max_lr=2, min_lr=0.2),
    ]
    seeds, fast, branch = lines(runs)
    labels = ["2 seeds: --max-lr 0.1", "fast: --max-lr 1", "branch, from step 2 of fast: --max-lr 2"]
    assert [line.label for line in (seeds, fast, branch)] == labels
    assert set(labels) <= set(Page(page.render(runs)).texts)
    assert charts.curve(seeds, "loss", "tokens", 1).tolist() == [[32, 64], [5, 3.5], [4, 3], [6, 4]]
    assert charts.curve(branch, "loss", "time", 1)[:2].tolist() == [[1, 1.5, 2], [1, 9, 9]]
    assert lines(runs[3:])[0].first_step == 0  # with no parent on the page, it is drawn whole


def test_the_csv_has_the_logged_numbers_and_no_formula(run, tmp_path):
    shutil.copytree(run.folder, tmp_path / '=1+1,"x"')
    for _ in range(2):
        report(tmp_path, ['=1+1,"x"'], "--csv all.csv")
    with (tmp_path / "all.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {(row["run"], row["label"]) for row in rows} == {('\'=1+1,"x"',) * 2}
    assert [(int(row["tokens"]), float(row["loss"])) for row in rows] == [
        (128 * r["step"], r["loss"]) for r in run.rows
    ]


def test_a_folder_of_runs_gets_a_table_with_the_best_first(run, tmp_path):
    for name, rate, loss in [("a", 1e-4, 3.0), ("b/seed-0", 1e-2, 2.0), ("c", 1e-3, 2.5)]:
        folder = shutil.copytree(run.folder, tmp_path / "sweep" / name)
        recipe = run.summary["recipe"] | {"max_lr": rate, "min_lr": rate / 10}
        (folder / "summary.json").write_text(json.dumps(run.summary | {"val_loss": loss, "recipe": recipe}))
    (tmp_path / "sweep/notes").mkdir()
    _, *rows = command("report sweep", cwd=tmp_path).out.partition("\n\n")[0].splitlines()
    assert [(row.split()[0], row.split()[6], row.partition("--")[2]) for row in rows] == [
        ("sweep/b/seed-0", "2.0000", "max-lr 0.01"),
        ("sweep/c", "2.5000", "max-lr 0.001"),
        ("sweep/a", "3.0000", "max-lr 0.0001"),
    ]


def test_a_run_that_overflowed_comes_last_and_other_data_is_pointed_out():
    broken = made_up("broken", [1.0, None], corpus="a")
    broken.rows[-1]["skipped"] = True
    _, first, second, remark = ranking.as_text([broken, made_up("slow", [4, 3], corpus="b")])
    assert first.startswith("slow") and second.startswith("broken") and "may not be comparable" in remark
    assert "val reward" not in ranking.as_text([broken])[0]
    broken.rows[0]["val_reward"] = 0.25
    assert "0.2500" in ranking.as_text([broken])[1]


@pytest.mark.parametrize(("peak", "title"), [(0.5, "Learning rate"), (0.01, "Learning rate (log scale)")])
def test_a_small_rate_does_not_lie_flat(peak, title):
    runs = [Run(str(top), [{"step": 1, "lr": top}, {"step": 2, "lr": 0}], {}, {}) for top in (1, peak)]
    assert title in Page(page.render(runs)).texts
