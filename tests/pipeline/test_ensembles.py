"""Trained runs that decode together as an ensemble."""

import dataclasses
import shutil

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


@pytest.fixture(scope="module")
def root(coco_run):
  """The folder of the runs `a` and `b`, which differ in seed, widths and labels."""
  root = coco_run.parent
  other = {"seed": 1, "model.hidden": 12, "vectors.width": 5, "graphs.min_count": 9}
  assert main.main(little_coco.command(root, root / "b", other)) == 0
  return root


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
  before = runs.contents(root / "a/results/test")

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
  assert runs.contents(root / "a/results/test") == before


def test_an_ensemble_refuses_another_vocabulary(sgcap, root, tmp_path):
  other = shutil.copytree(root / "b", tmp_path / "b")
  lists = runs.read(other / "vocabulary.json")
  runs.write(other / "vocabulary.json", lists | {"words": lists["words"][::-1]})
  flags = "evaluate", f"--workdir={root}/a"
  assert "it was edited" in sgcap(*flags, f"--ensemble={other}", fails=True)
  runs.write(other / "data.json", runs.read(other / "data.json") | {"seal": None})
  assert "another vocabulary" in sgcap(*flags, f"--ensemble={other}", fails=True)
  assert "not the workdir" in sgcap(*flags, f"--ensemble={tmp_path}", fails=True)
