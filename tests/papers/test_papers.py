"""The presets are the papers', and every row of their tables runs."""

import statistics
from pathlib import Path

import little_coco
import pytest
import runs
import tables

from sgcap_jax import UserError, _targets, defaults, experiment, main, models, papers
from sgcap_jax._pipeline.config import configs
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.prepare.prepare import prepare
from sgcap_jax._pipeline.runs import lexicon
from sgcap_jax.data._batches.batching import StoredExample
from sgcap_jax.data._datasets import subsets

ROWS = [(name, row) for name, table in papers._TABLES.items() for row in table.rows]
# What the papers state. Where they are silent, docs/papers.md lists our choices.
LI = {
  "data.min_count": 5,
  "data.count_val_words": True,
  "train.optimizer.name": "adam",
  "train.optimizer.b1": 0.8,  # its "momentum"
  "train.optimizer.b2": 0.999,  # its "weight decay"
  "train.cross_entropy.learning_rate": 5e-4,
  "train.cross_entropy.epochs": 50,
  "vectors.width": 300,
  "parser.model.target": "sgcap_jax.models:MessagePassing",
  "evaluate.metrics": "Bleu,METEOR,ROUGE_L,CIDEr,SPICE,WMD",
}
WANG = {
  "data.min_count": 5,
  "train.batch_size": 256 // 5,  # It counts captions, five to an image.
  "train.optimizer.name": "adamax",
  "train.cross_entropy.learning_rate": 1e-3,
  "train.cross_entropy.schedule": "plateau",
  "train.cross_entropy.decay": 0.8,
  "train.cross_entropy.decay_every": 5,
  "train.cross_entropy.epochs": 100,
  "train.cross_entropy.patience": 10,
  "train.cross_entropy.validate_every": 1,  # So the two above count epochs.
  "train.cross_entropy.task.scheduled_sampling": 0,
  "decode.method": "beam",
  "decode.beam_size": 5,
  "parser.model.target": "sgcap_jax.models:FactorizableNet",
  "evaluate.metrics": "Bleu,METEOR,ROUGE_L,CIDEr,SPICE",
}
SUBSETS = {"li-coco": "no_restval", "wang-coco": "all", "wang-coco-gt": "coco_gt"}


def li(variant, regions, graphs="parser", backbone="vgg16", **triples):
  encoder = models.TripleEncoder(**{"pooling": "mean", "count": 10} | triples)
  model = models.HierarchicalCaptioner(9, variant, 512, encoder=encoder)
  return model, regions, graphs, backbone


def wang(variant, regions, graphs, gated=True):
  encoder = None if variant == "i" else models.GatedGCN(7, 1024, 2, gated)
  model = models.CascadeCaptioner(9, 1024, variant=variant, encoder=encoder)
  return model, regions, graphs, ""


EXPECTED = {
  "NIC": li("nic", "grid", "none"),
  "Obj": li("obj", "parser", "none"),
  "Rel": li("rel", "none"),
  **{
    f"Rel ({x})": li("rel", "none", pooling=x.lower()) for x in ("LSTM", "max", "mean")
  },
  **{f"Rel (N={n})": li("rel", "none", count=n) for n in (5, 10, 15)},
  "Obj+Rel-C": li("obj+rel-c", "parser"),
  "Obj+Rel-A": li("obj+rel-a", "parser"),
  "Obj-R+Rel-A": li("obj+rel-a", "parser", backbone="resnet101"),
  "Obj-R+Rel-A+CIDEr": li("obj+rel-a", "parser", backbone="resnet101"),
  "I": wang("i", "files", "none"),
  "G ungated": wang("g", "none", "parser", gated=False),
  "I+G ungated": wang("i+g", "files", "parser", gated=False),
  **dict.fromkeys(("G gated", "G pred"), wang("g", "none", "parser")),
  **dict.fromkeys(("I+G gated", "I+G pred"), wang("i+g", "files", "parser")),
  "G truth": wang("g", "none", "files"),
  "I+G truth": wang("i+g", "files", "files"),
}


@pytest.mark.parametrize(("table", "row"), ROWS)
def test_settings_are_the_papers(table, row):
  (planned,) = papers._plan(papers._TABLES[table], [row], {}, Path())
  config = experiment.load_config(planned.config)
  model, regions, graphs, backbone = EXPECTED[row]
  built = _targets.build(config.model.to_dict(), "model", vocab_size=9, num_labels=7)
  assert built == model.clone(dropout=built.dropout)  # Neither paper gives a rate.
  assert (config.regions.source, config.graphs.source) == (regions, graphs)
  assert config.data.subset == SUBSETS.get(table, "vg_coco")
  found = configs.flatten(config.to_dict())
  expected = LI if table.startswith("li") else WANG
  assert {key: found[key] for key in expected} == expected
  assert bool(config.train.self_critical.epochs) == row.endswith("CIDEr")
  if table.startswith("li"):
    assert backbone in config.regions.backbone and config.regions.count == 30
    assert "vgg16" in config.parser.regions.backbone
  else:
    assert config.decode.length_penalty > 0  # It normalises, by an unstated power.


@pytest.mark.parametrize("preset", [defaults.li2019, defaults.wang2019])
def test_our_own_recipe_stays_out_of_the_presets(preset):
  train = preset().train
  assert train.cross_entropy.task.label_smoothing == 0
  for stage in (train.cross_entropy, train.self_critical):
    assert stage.warmup_epochs == 0 and stage.schedule != "cosine"


def test_our_choices_where_the_papers_are_silent():
  li = defaults.li2019("obj-r+rel-a+cider")
  assert (li.decode.beam_size, li.train.batch_size, li.data.max_length) == (3, 13, 16)
  assert (li.model.dropout, li.train.optimizer.clip_value) == (0.5, 0.1)
  assert li.train.cross_entropy.patience == 5
  assert li.train.self_critical.learning_rate == 5e-5
  assert li.train.self_critical.task.baseline == "greedy"
  wang = defaults.wang2019("g-truth")
  assert (wang.model.dropout, wang.train.optimizer.clip_norm) == (0.5, 0.25)
  assert wang.decode.length_penalty == 0.7


@pytest.mark.parametrize(
  ("name", "message"),
  [
    ("li2019.py:objects", "Choose one of: nic, obj, rel, rel-lstm"),
    ("li2019.py:obj,flickr", "Choose one of: coco, vg-coco"),
    ("coco.py:small,objects", "Choose one of: combined, transformer, nic, obj"),
    ("wang2019.py:x", "Choose one of: i, g, g-gated"),
    ("wang2019.py:g-truth,coco", "Choose one of: coco-gt"),
  ],
)
def test_an_unknown_row_lists_the_known(sgcap, name, message):
  assert message in sgcap(f"--config=configs/{name}", fails=True)


@pytest.mark.parametrize(
  "row", ["NIC", "Obj", "Rel", "Obj+Rel-C", "Obj+Rel-A", "I", "G gated", "I+G gated"]
)
def test_a_papers_model_takes_the_place_of_ours(row):
  ours = configs.from_file("configs/coco.py:small")
  config = configs.from_file(f"configs/coco.py:small, {row.split()[0]}")
  model, regions, graphs, _ = EXPECTED[row]
  model = model.clone(hidden=ours.model.hidden, dropout=ours.model.dropout)
  if isinstance(model.encoder, models.GatedGCN):
    model = model.clone(
      encoder=model.encoder.clone(hidden=ours.model.hidden, scored=True)
    )
  built = _targets.build(config.model.to_dict(), "model", vocab_size=9, num_labels=7)
  graphs = "none" if graphs == "none" else "auto"
  assert built == model and config.graphs.source == graphs
  assert config.regions.source == ("none" if regions == "none" else "grid")
  flickr = configs.from_file(f"configs/flickr.py:small,{row.split()[0]}")
  assert flickr.graphs.source == graphs
  changed = configs.differences(ours, config).keys() - {
    "train.focus",
    "train.graph_only",
  }
  assert all(key.startswith("model.") or key.endswith(".source") for key in changed)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
  return little_coco.write(tmp_path_factory.mktemp("coco"))


def test_subsets(root):
  def ids(subset, **settings):
    settings |= {
      "data.root": root,
      "data.genome": root / "genome",
      "data.subset": subset,
    }
    config = configs.from_file("configs/wang2019.py:i")
    settings |= {"regions.files": root / "features"}
    splits = prepare(Sources.of(configs.override(config, settings))).splits.values()
    return [{int(x.image_id) for x in split} for split in splits]

  train, rest = (set(little_coco.PARTS[x]) for x in ("train2014", "val2014"))
  val, test, genome = map(
    set, (little_coco.VAL, little_coco.TEST, little_coco.IN_GENOME)
  )
  assert ids("all") == [train | (rest - val - test), val, test]
  assert ids("no_restval") == [train, val, test]
  assert ids("coco_gt") == [train & genome, val & genome, test & genome]
  drawn = ids("vg_coco")
  assert drawn[0] == train & genome and drawn[1] | drawn[2] == rest & genome
  assert len(drawn[1]) == len(drawn[2]) == 9
  assert ids("vg_coco", seed=1) == drawn != ids("vg_coco", **{"data.split_seed": 1})


def test_vg_coco_holds_out_two_thousand_twice():
  def image(i, part):
    return dict(file_name=f"COCO_{part}_{i:012d}.jpg", coco_id=str(i), split="train")

  images = {str(i): image(i, "val2014" if i else "train2014") for i in range(5000)}
  splits = [x["split"] for x in subsets.select(images, "vg_coco", images, 0).values()]
  assert [*map(splits.count, ("train", "val", "test"))] == [1, 2000, 2000]
  with pytest.raises(UserError, match=r"train2014.*data\.subset=all"):
    subsets.select({"1": images["1"]}, "no_restval", (), 0)


def test_validation_words_count_only_if_asked():
  config = configs.from_file("configs/li2019.py")
  splits = {
    name: [StoredExample("1", [], [text], None, None)]
    for name, text in dict(train="a a a a a b b b", val="b b", test="c c c c c").items()
  }
  assert lexicon.count_words(splits, config.data).words == ("a", "b")
  config.data.count_val_words = False
  assert lexicon.count_words(splits, config.data).words == ("a",)


@pytest.fixture(scope="module")
def tiny(root):
  """The flags that shrink any row."""
  brief = {"data.scenes": 40, "train.max_steps": 1, "model.hidden": 8}
  parser = ["--config=configs/parser.py:scenes", f"--workdir={root}/parser"]
  assert main.main([*parser, *runs.flags(brief)]) == 0
  return runs.flags(
    {
      "data.root": root,
      "data.genome": root / "genome",
      "regions.files": root / "features",
      "regions.backbone": "tiny",
      "regions.image_size": 32,
      "graphs.files": root / "genome",
      "graphs.parser": root / "parser",
      "parser.regions.backbone": "tiny",
      "graphs.min_count": 1,
      "vectors.width": 4,
      "model.hidden": 8,
      "model.encoder.hidden": 4,
      "train.max_steps": 3,
      "train.log_every": 1,
      "train.skip_padding": False,
      "evaluate.metrics": "Bleu,CIDEr",
      "evaluate.batch_size": 8,
    }
  )


ONE_OF_EACH_KIND = (
  ("li-vg-coco", "NIC"),
  ("li-coco", "Rel"),
  ("li-vg-coco", "Obj+Rel-C"),
  ("li-vg-coco", "Obj-R+Rel-A+CIDEr"),
  ("wang-coco", "G ungated"),
  ("wang-coco-gt", "I+G truth"),
)


@pytest.mark.parametrize(
  ("table", "row"),
  [
    pytest.param(*x, marks=() if x in ONE_OF_EACH_KIND else runs.exhaustive)
    for x in ROWS
  ],
)
@pytest.mark.usefixtures("lengthy")
def test_every_row_trains_and_scores(sgcap, tiny, tmp_path, no_java, table, row):
  flags = [x for x in tiny if "encoder.hidden" not in x or "G" in row]
  flags = [x for x in flags if "regions.files" not in x or table.startswith("wang")]
  settings = dict(x.removeprefix("--config.").split("=") for x in flags)
  (planned,) = papers._plan(papers._TABLES[table], [row], settings, tmp_path)
  scores = sgcap(
    f"--config={planned.config}", *runs.flags(planned.settings), f"--workdir={tmp_path}"
  )
  assert scores["images"] == scores["splits"]["test"] > 0 and "CIDEr" in scores
  losses = runs.logged(tmp_path, "loss", "cross_entropy")
  assert len(losses) == 3 and min(losses) > 1
  assert len(runs.logged(tmp_path, "reward", "self_critical")) == 3 * ("CIDEr" in row)


@pytest.mark.usefixtures("lengthy")
def test_a_table_is_run_resumed_and_says_how_it_differs(tiny, tmp_path, no_java):
  command = ["wang-coco-gt", f"--out={tmp_path}", *tiny]
  command.append("--config.decode.method=sample")  # Untrained, a beam ends at once.
  tables.main([*command, "--rows=I, G truth", "--seeds=1"])
  markdown = (tmp_path / "wang-coco-gt.md").read_text()
  assert "24 / 6 / 6 images" in markdown and "33,569 / 2,108 / 2,116" in markdown
  assert "- G truth: Unlike the preset, model.encoder.hidden is 4." in markdown

  first = tmp_path / "wang-coco-gt/i/seed1/metrics.jsonl"
  written = first.stat().st_mtime_ns
  tables.main([*command, "--rows=I", "--seeds=1,2"])
  assert first.stat().st_mtime_ns == written
  files = tmp_path.glob("wang-coco-gt/i/*/results/test/scores.json")
  a, b = (100 * runs.read(file)["CIDEr"] for file in files)
  cell = f"{(a + b) / 2:.1f} ± {statistics.stdev([a, b]):.1f} (102.2)"
  markdown, latex = (
    (tmp_path / f"wang-coco-gt.{x}").read_text() for x in ("md", "tex")
  )
  assert f"| n/a (54.3) | {cell} | n/a (19.0) |" in markdown and a != b
  assert cell.replace("±", r"$\pm$") in latex and r"train.max\_steps is 3" in latex

  settings = dict(x.removeprefix("--config.").split("=") for x in tiny)
  settings |= {"decode.method": "sample", "decode.max_length": 2}
  short = papers.table("wang-coco-gt", tmp_path, settings, seeds=[1], rows=["I"])
  results = tmp_path / "wang-coco-gt/i/seed1/results"
  old, new = (
    f"| {100 * runs.read(next(results.glob(f'{x}/scores.json')))['CIDEr']:.1f} (102.2)"
    for x in ("test", "test-*")
  )
  assert new in short and old not in short


@pytest.mark.parametrize(
  "flag", ["--config.model.hiden=3", "--config.seed=1", "--rows=x"]
)
def test_a_table_refuses_mistakes_before_it_runs(tmp_path, flag):
  with pytest.raises(UserError, match=r"hiden is not|with --seeds|choose one of: I, G"):
    tables.main(["wang-coco", f"--out={tmp_path}", flag])


@pytest.mark.parametrize(
  ("name", "chosen", "message"),
  [
    ("wang", {}, "choose one of: li-vg-coco"),
    ("wang-coco", {"seeds": []}, "at least one seed"),
    ("wang-coco", {"rows": []}, "at least one row"),
    ("wang-coco", {"rows": iter([])}, "at least one row"),
    ("wang-coco", {"seeds": [4]}, "I, seed 4: .*data.root"),
  ],
)
def test_a_tables_error_names_its_cause(tmp_path, name, chosen, message):
  with pytest.raises(UserError, match=message):
    papers.table(name, tmp_path, **chosen)
