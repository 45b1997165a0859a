"""What is done with trained runs: ensembles, corruption curves and submissions."""

import dataclasses
import json
import shutil
import zipfile
from xml.etree import ElementTree

import corruption
import equations
import jax
import little_coco
import numpy as np
import pytest
import runs
import samples

from sgcap_jax import decoding, main
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax.models._ensemble import Ensemble

SETTINGS = {
  "data.source": "coco",
  "graphs.missing": "empty",
  "train.cross_entropy.epochs": 16,
  "train.cross_entropy.validate_every": 16,
  "train.self_critical.epochs": 0,
  "train.skip_padding": False,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory, lengthy):
  """With the runs `a` and `b`, which differ in seed, widths and labels."""
  root = little_coco.write(tmp_path_factory.mktemp("coco"))
  shared = SETTINGS | {"data.root": root, "graphs.files": root / "genome"}
  other = {"seed": 1, "model.hidden": 12, "vectors.width": 5, "graphs.min_count": 9}
  for name, own in (("a", {}), ("b", other)):
    assert main.main(runs.command(root / name, shared | own)) == 0
  return root


def results(workdir):
  return {file: file.read_bytes() for file in workdir.glob("results/test/*")}


@pytest.mark.parametrize("skip_padding", [False, True])
def test_an_ensemble_is_the_mean_of_its_members(skip_padding):
  members = samples.MODELS["combined"], samples.MODELS["obj+rel-a"], samples.MODELS["g"]
  regions, graph = samples.inputs("", 0)
  params = [samples.params(x, regions, graph, seed) for seed, x in enumerate(members)]
  ids = np.arange(samples.LABELS)
  ids = [ids, ids, np.roll(ids, 2)]
  vectors = {
    key: np.concatenate([x := getattr(graph, key), -x], -1)
    for key in ("label_vectors", "predicate_vectors")
  }
  seen = [
    graph,
    dataclasses.replace(graph, **{key: x[..., 5:] for key, x in vectors.items()}),
    dataclasses.replace(
      graph, labels=ids[2][graph.labels], predicates=ids[2][graph.predicates]
    ),
  ]
  model = Ensemble(members, tuple(map(tuple, ids)), ((0, 5), (5, 10), (0, 5)))

  @jax.jit
  def search(params):
    decoder = decoding.Decoder(model, params, skip_padding)
    encoding = decoder.encode(regions, dataclasses.replace(graph, **vectors))
    return decoding.beam_search(decoder, encoding, max_length=4, beam_size=2)

  found = jax.device_get(search({f"members_{n}": x for n, x in enumerate(params)}))
  for image, (tokens, score) in enumerate(zip(*found, strict=True)):
    tokens = tokens[tokens != decoding.PAD]
    words = [decoding.BOS, *tokens[:-1]]
    logits = [
      equations.logits(member, own, (regions, view), image, words)
      for member, own, view in zip(members, params, seen, strict=True)
    ]
    mean = np.exp(equations.log_softmax(np.array(logits))).mean(axis=0)
    assert score == pytest.approx(np.log(mean[range(len(tokens)), tokens]).sum(), 1e-4)


def test_an_ensemble_has_results_of_its_own(sgcap, root, no_java):
  before = results(root / "a")

  def captions(first, *others):
    flags = [f"--ensemble={','.join(str(root / x) for x in others)}"] * bool(others)
    scores = sgcap("evaluate", f"--workdir={root / first}", "--split=train", *flags)
    assert len(scores.get("changes", [])) == len(others)
    return runs.read(
      root / sgcap.err.split("Wrote ")[1].rstrip(".\n") / "captions.json"
    )

  labels = [Workdir(root / name).lexicon().labels.words for name in "ab"]
  assert set(labels[1]) < set(labels[0])
  alone = captions("a")
  assert captions("a", "a") == alone != captions("a", "b") == captions("b", "a")
  assert results(root / "a") == before


def test_an_ensemble_refuses_another_vocabulary(sgcap, root, tmp_path):
  other = shutil.copytree(root / "b", tmp_path / "b")
  lists = runs.read(other / "vocabulary.json")
  runs.write(other / "vocabulary.json", lists | {"words": lists["words"][::-1]})
  flags = "evaluate", f"--workdir={root}/a"
  assert "it was edited" in sgcap(*flags, f"--ensemble={other}", fails=True)
  runs.write(other / "data.json", runs.read(other / "data.json") | {"seal": None})
  assert "another vocabulary" in sgcap(*flags, f"--ensemble={other}", fails=True)
  assert "not the workdir" in sgcap(*flags, f"--ensemble={tmp_path}", fails=True)


def test_the_corruption_curve(sgcap, root, tmp_path, capsys, no_java):
  before = results(root / "a")
  flags = [f"--workdir={root}/a", f"--out={tmp_path}/curve.svg", "--split=train"]
  corruption.main([*flags, "--kinds=shuffle,drop", "--rates=1,0.5"])
  curves = json.loads(capsys.readouterr().out)
  rates, scores = zip(*curves["shuffle"], strict=True)
  assert rates == (0, 0.5, 1) and len(set(scores)) == 3
  half = sgcap("evaluate", *flags[::2], "--config.graphs.corrupt.shuffle=0.5")
  assert half["CIDEr"] == scores[1]
  assert curves["drop"][0] == curves["shuffle"][0]
  line, _ = ElementTree.parse(tmp_path / "curve.svg").findall("{*}polyline")
  heights = [float(point.split(",")[1]) for point in line.get("points").split()]
  assert np.corrcoef(heights, scores)[0, 1] == pytest.approx(-1, abs=1e-3)
  assert results(root / "a") == before


def test_submit_writes_what_the_server_takes(sgcap, root):
  found = sgcap("submit", f"--workdir={root}/a")
  assert "expects 40,775 images of test2014" in found["warnings"][1]
  with zipfile.ZipFile(found["file"]) as archive:
    parts = {name: json.loads(archive.read(name)) for name in archive.namelist()}
  names = {x: f"captions_{x}_sgcap_results.json" for x in ("val2014", "test2014")}
  assert set(parts) == set(names.values())
  for part, name in names.items():
    assert [x["image_id"] for x in parts[name]] == list(little_coco.PARTS[part])
    assert all(set(x) == {"image_id", "caption"} and x["caption"] for x in parts[name])
  evaluated = runs.read(root / "a/results/test/captions.json")
  assert [
    x for x in parts[names["val2014"]] if x["image_id"] in little_coco.TEST
  ] == evaluated


@pytest.mark.parametrize(
  ("change", "flag", "message"),
  [
    ({"id": 58}, "", "images[1] repeats image 58"),
    ({"id": "x57"}, "", "only integer ids, and test2014 has 'x57'"),
    ({"id": 57.5}, "", "should be an integer"),
    ({"id": 40}, "", "Images 40 are in both"),
    ({"file_name": "gone.jpg"}, "", "gone.jpg is not under"),
    ({}, "--config.graphs.missing=skip", "every image of val2014, and 6 were skipped"),
    (None, "", "has no annotations/image_info_test2014.json"),
  ],
)
def test_submit_refuses(sgcap, root, tmp_path, change, flag, message):
  copy = little_coco.write(tmp_path / "coco")
  listed = runs.read(file := copy / "annotations/image_info_test2014.json")
  file.unlink()
  if change is not None:
    listed["images"][0] |= change
    runs.write(file, listed)
  flags = [f"--config.data.root={copy}", f"--out={tmp_path}/results.zip", *flag.split()]
  assert message in sgcap("submit", f"--workdir={root}/a", *flags, fails=True)
  assert not (tmp_path / "results.zip").exists()
