"""The attention that a report shows, and the page in a real browser."""

import base64
import json
import re
import shutil
from xml.etree import ElementTree

import equations
import jax
import little_coco
import matplotlib
import numpy as np
import pytest
import runs
import samples
from charts import vertices

from sgcap_jax import decoding, experiment, main
from sgcap_jax._pipeline import report as report_page
from sgcap_jax._pipeline.config import configs

HOSTILE = (
  '</script><script>window.hacked = 1</script><img src=x onerror="hacked=1"><!--'
)
MODELS = {
  "combined": None,
  "hierarchical": dict(target="sgcap_jax.models:HierarchicalCaptioner", hidden=8),
  "cascade": dict(
    target="sgcap_jax.models:CascadeCaptioner",
    hidden=8,
    encoder=dict(target="sgcap_jax.models:GatedGCN", hidden=4),
  ),
}
ORDERS = {
  "obj+rel-a": ("attend_objects", "attend_triples", "attend_modalities"),
  "i+g": ("attend_nodes", "attend_regions"),
  "combined": ("attend_nodes", "attend_triples", "attend_views", "attend_regions"),
}


@pytest.mark.parametrize("name", ORDERS)
def test_weights_are_those_of_the_equations(name, monkeypatch):
  model, inputs = samples.MODELS[name], samples.inputs(name, 0)
  params, captions = (
    samples.params(model, *inputs),
    samples.captions(0, [[4]] * 3, 4)[:, 0],
  )
  decoder = decoding.Decoder(model, params)
  found = jax.jit(lambda *x: decoding.attention_weights(decoder, *x))(*inputs, captions)
  seen, log_softmax = [], equations.log_softmax
  monkeypatch.setattr(
    equations, "log_softmax", lambda x: seen.append(x) or log_softmax(x)
  )
  equations.logits(model, params, inputs, 0, [decoding.BOS, *captions[0, :-1]])
  assert len(seen) == 4 * len(ORDERS[name])
  for call, scores in enumerate(seen):
    t, number = divmod(call, len(ORDERS[name]))
    weights = np.asarray(found[ORDERS[name][number]][0, t])
    np.testing.assert_allclose(weights[weights > 0], np.exp(log_softmax(scores)), 1e-4)


@pytest.fixture(scope="module", params=MODELS)
def report(request, tmp_path_factory, lengthy):
  """Its name, workdir and content. The cascade's data have no photographs."""
  root = little_coco.write(tmp_path_factory.mktemp("coco"))
  dataset = runs.read(root / "dataset_coco.json")
  for image in dataset["images"]:
    image["sentences"][0]["raw"] += f" {HOSTILE}"
    old, image["filename"] = image["filename"], f"<b>&amp;{image['filename']}"
    (root / image["filepath"] / old).rename(
      root / image["filepath"] / image["filename"]
    )
  runs.write(root / "dataset_coco.json", dataset)
  graphs = runs.read(root / "genome/scene_graphs.json")
  for graph in graphs:
    graph["objects"][0]["names"] = ["<script>"]
  runs.write(root / "genome/scene_graphs.json", graphs)

  settings = {"data.source": "coco", "data.root": root, "graphs.missing": "empty"}
  settings |= {"graphs.files": root / "genome", "train.skip_padding": False}
  settings |= {"evaluate.metrics": "CIDEr,ROUGE_L", "train.cross_entropy.epochs": 6}
  if request.param != "combined":
    settings |= {"train.self_critical.epochs": 0, "decode.method": "greedy"}
  if request.param == "cascade":
    settings |= {"regions.source": "files", "regions.files": root / "features"}
    shutil.rmtree(root / "val2014")
  values = runs.tiny_config(settings).to_dict()
  values["model"] = MODELS[request.param] or values["model"]
  (root / "own.py").write_text(
    f"from {configs.__name__} import from_values\n"
    f"def get_config(): return from_values({values!r})"
  )
  workdir = root / "<i>run"
  assert main.main([f"--config={root}/own.py", f"--workdir={workdir}"]) == 0
  captions = runs.read(file := workdir / "results/test/captions.json")
  runs.write(file, [x | {"caption": "<script> a red circle"} for x in captions])
  assert main.main(["report", f"--workdir={workdir}", f"--out={root}/page.html"]) == 0
  text = (root / "page.html").read_text("utf-8")
  return (
    request.param,
    workdir,
    json.loads(re.search('"content">(.*)</script>', text)[1]),
  )


@pytest.fixture
def page(browser, report):
  page, events = browser.new_page(), []
  page.on("pageerror", events.append)
  page.on("console", events.append)
  page.on("request", lambda x: x.url.startswith(("data:", "file:")) or events.append(x))
  page.goto((report[1].parent / "page.html").as_uri())
  yield page
  assert events == []
  page.close()


def test_text_stays_text(page, report):
  assert page.evaluate("window.hacked") is None and page.locator("script").count() == 2
  assert page.title() == page.locator("h1").inner_text() == "<i>run"
  card = page.locator('article[data-id="41"]')
  assert card.locator(".word").first.inner_text() == "<script>"
  assert card.locator("li").first.inner_text().endswith(HOSTILE)
  assert "<b>&amp;COCO_val2014" in card.locator(".about").inner_text()
  assert "<script>" in card.locator(".graph text").all_text_contents()


def test_scores_curves_and_photographs(page, report):
  name, workdir, _ = report
  cider = runs.read(workdir / "results/test/scores.json")["CIDEr"]
  assert f"{cider:.3f}" in page.locator("dd").all_inner_texts()
  curves, photographs = (
    page.locator(f"{part} img").evaluate_all("all => all.map(x => x.naturalWidth)")
    for part in ("#curves", "main")
  )
  assert len(curves) == 2 + (name == "combined") and all(curves)
  assert photographs == ([] if name == "cascade" else [96] * 8)
  assert page.locator('article[data-id="41"] .box').count() == 4
  assert page.locator('article[data-id="44"] .graph').count() == 0


def test_sorting_finds_the_failures(page, report):
  scores = {
    x["image_id"]: x for x in runs.read(report[1] / "results/test/per_image.json")
  }

  def shown(metric):
    ids = page.evaluate(
      "[...document.querySelectorAll('article')].map(x => x.dataset.id)"
    )
    return [scores[int(i)][metric] for i in ids]

  assert shown("CIDEr") == sorted((x["CIDEr"] for x in scores.values()), reverse=True)
  page.select_option("#metric", "ROUGE_L")
  page.select_option("#order", label="worst first")
  assert shown("ROUGE_L") == sorted(x["ROUGE_L"] for x in scores.values())


def test_pointing_at_a_word_shows_its_attention(page, report):
  name, _, content = report
  (image,) = (x for x in content["images"] if x["id"] == "41")
  attention = {kind: np.array(rows) for kind, rows in image["attention"].items()}
  absent = {"hierarchical": {"nodes"}, "cascade": {"triples", "choice"}}.get(
    name, set()
  )
  assert set(attention) == {"regions", "nodes", "triples", "choice"} - absent
  for rows in attention.values():
    np.testing.assert_allclose(
      rows.sum(axis=1), np.ones(len(image["words"])), atol=1e-3
    )
  card, choice = page.locator('article[data-id="41"]'), attention.pop("choice", None)

  def check_bars(values):
    shown = sorted(map(float, card.locator(".bar b").all_inner_texts()))
    np.testing.assert_allclose(
      shown, np.sort(np.concatenate(values))[-10:], atol=0.0051
    )

  check_bars(means := [rows.mean(axis=0) for rows in attention.values()])
  card.locator(".word").nth(1).hover()
  check_bars([rows[1] for rows in attention.values()])
  holes = card.locator("mask rect[opacity]").all()
  lit = [float(hole.get_attribute("opacity")) for hole in holes]
  gains = np.maximum(attention["regions"][1] * len(lit), 1)  # on uniform attention
  np.testing.assert_allclose(lit, np.log(gains) / np.log(len(lit)), atol=1e-6)
  if choice is not None:
    shares = re.findall(r"(\d+)%", card.locator(".choice").inner_text())
    np.testing.assert_allclose(np.array(shares, int), 100 * choice[1], atol=0.51)
  page.locator("h1").hover()
  check_bars(means)


def test_uniform_attention_is_not_painted(page):
  found = page.evaluate(
    "[[0.25, 0.25, 0.25, 0.25], [0, 0, 1, 0]].map(x => strength(x))"
  )
  assert found == [[0, 0, 0, 0], [0, 0, 1, 0]]


def test_a_chart_has_its_points_and_shows_any_text_as_it_is():
  names = ["_a $x^$", "<b>&猫\0"]
  long = [(x, (-1) ** x) for x in range(600)]
  lines = {names[0]: [(0, 1), (100, 4), (300, 2)], "empty": [], names[1]: long}
  svg = experiment.plot(lines, "$ a $", "</title>")
  texts = {x.text for x in ElementTree.fromstring(svg).findall(".//{*}text")}
  assert {names[0], "<b>&猫\\u0000", "$ a $", "</title>"} <= texts
  assert "empty" not in texts
  first, *others = vertices(svg, "line-0")
  np.testing.assert_allclose(np.divide(*(others - first)), [1 / 3, 3], 1e-4)
  assert np.ptp(vertices(svg, "line-2")[:, 1]) == 0  # Each pair's mean is 0.


def test_a_chart_neither_follows_nor_changes_the_settings_of_matplotlib():
  expected = experiment.plot(lines := {"a": [(1, 1)]})
  with matplotlib.rc_context({"font.size": 30, "savefig.bbox": "tight"}):
    assert experiment.plot(lines) == expected
    assert matplotlib.rcParams["font.size"] == 30


def test_the_second_stage_starts_at_the_checkpoint_that_it_began_with():
  steps = {"cross_entropy": (10, 20, 40), "self_critical": (20,)}
  log = [dict(stage=x, step=y, validation_score=1) for x in steps for y in steps[x]]
  chosen = {"checkpoint": {"stage": "self_critical", "step": 20}}
  text = report_page.render({"log": log, "scores": chosen, "firstStageStep": 20})
  svg = base64.b64decode(re.search(r'svg\+xml;base64,(.*?)"', text)[1])
  last = [vertices(svg, name)[-1, 0] for name in ("line-0", "line-1", "mark")]
  assert len(set(last)) == 1  # All three are at step 40.


def test_a_report_writes_over_no_other_kind_of_file(sgcap):
  assert "end in .html" in sgcap("report", "--workdir=w", "--out=a.json", fails=True)
