"""The examples of docs/extending.md, as files outside the package."""

import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import runs
import samples
from PIL import Image

from sgcap_jax import decoding, experiment, inference, models
from sgcap_jax._pipeline.runs.workdir import Workdir
from sgcap_jax.data._datasets import scenes

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
FILES = {x.split()[1]: x for x in BLOCKS if x.startswith("# lab_")}


@pytest.fixture
def lab(tmp_path, monkeypatch, sgcap):
  for name, text in FILES.items():
    (tmp_path / name).write_text(text)
    monkeypatch.delitem(sys.modules, name.removesuffix(".py"), raising=False)
  monkeypatch.syspath_prepend(tmp_path)

  def run(idea, *flags):
    config = f"--config={tmp_path}/lab_config.py:{idea}"
    settings = {"train.log_every": 1, "evaluate.batch_size": 8}
    settings["train.skip_padding"] = idea == "captioner"  # It is slow to compile.
    return sgcap(config, f"--workdir={tmp_path}/run", *runs.flags(settings), *flags)

  return run


def weights(tmp_path):
  workdir = Workdir(tmp_path / "run")
  return workdir.params(workdir.best())


@pytest.mark.usefixtures("lengthy")
def test_the_captioner_trains_in_both_stages_and_decodes_by_beam_search(lab, tmp_path):
  assert len(FILES["lab_captioner.py"].splitlines()) < 80
  assert jax.device_count() == 4 or jax.default_backend() != "cpu"
  scores = lab("captioner")
  assert scores["decoding"]["method"] == "beam" and scores["CIDEr"] > 1.5
  assert "gate" in weights(tmp_path)
  assert len(runs.logged(tmp_path / "run", "reward", "self_critical")) > 20


@pytest.mark.usefixtures("lengthy")
def test_the_encoder_tells_the_captioner_the_graph(lab, tmp_path, sgcap):
  scores = lab("encoder", "--config.train.self_critical.epochs=0")
  assert set(weights(tmp_path)["encoder"]) == {"Embed_0", "Dense_0"}
  shuffled = "--config.graphs.corrupt.shuffle=1"
  other = sgcap("evaluate", f"--workdir={tmp_path}/run", shuffled)
  assert scores["CIDEr"] > 1.5 * other["CIDEr"]


@pytest.mark.usefixtures("lengthy")
def test_the_reward_shortens_the_captions(lab, tmp_path):
  quick = {"cross_entropy.epochs": 1, "self_critical.learning_rate": 0.01}
  lab("reward", *runs.flags({f"train.{key}": quick[key] for key in quick}))
  lengths = runs.logged(tmp_path / "run", "sample_length", "self_critical")
  assert lengths[-1] < lengths[0] - 2


@pytest.mark.usefixtures("lengthy")
def test_the_backbone_trains_and_captions_until_its_code_changes(lab, tmp_path, sgcap):
  assert len(FILES["lab_backbone.py"].splitlines()) < 30
  settings = {"graphs.source": "none", "train.self_critical.epochs": 0}
  flags = runs.flags(settings | {"data.scenes": 150})
  lab("backbone", *flags)
  assert weights(tmp_path)["project_regions"]["affine"]["kernel"].shape[0] == 24
  (first, *_), workdir = (
    runs.read(tmp_path / "run/results/test/captions.json"),
    tmp_path / "run",
  )
  scenes.draw(scenes.invent(0, first["image_id"])).save(photo := tmp_path / "a.png")
  assert sgcap("caption", f"--workdir={workdir}", photo)["caption"] == first["caption"]

  command = f"--config={workdir}/config.json", f"--workdir={workdir}"
  for _ in range(2):  # Such a backbone may read any file, so no note vouches for it.
    sgcap(*command)
    assert "This run is finished" not in sgcap.err

  edited = FILES["lab_backbone.py"].replace("(1 - pixels)", "(0.9 - pixels)")
  (tmp_path / "lab_backbone.py").write_text(edited)
  del sys.modules["lab_backbone"]
  assert "have changed" in sgcap(*command, fails=True)
  assert "have changed" in sgcap("evaluate", f"--workdir={workdir}", fails=True)
  assert "other features" in sgcap("caption", f"--workdir={workdir}", photo, fails=True)


def test_decoding_by_hand(lab):
  from lab_captioner import GatedGRU

  (usage,) = (x for x in BLOCKS if x not in FILES.values())
  model = GatedGRU(samples.WORDS, models.GatedGCN(samples.LABELS, 4), 4)
  regions, graph = samples.inputs("", 0)

  @jax.jit
  def run(params):
    names = dict(model=model, params=params, regions=regions, graph=graph)
    exec(usage, {"decoding": decoding}, names)
    tokens = names["tokens"][:, None]
    loss = decoding.teacher_forced_loss(names["decoder"], names["encoding"], tokens)
    return names["scores"].sum(), -loss, names["weights"]

  found, expected, looks = run(samples.params(model, regions, graph))
  np.testing.assert_allclose(found, expected, rtol=1e-5)
  assert set(looks) == {"attend_regions", "attend_nodes"}


@pytest.mark.usefixtures("lengthy")
def test_a_source_of_graphs_serves_train_caption_and_export(lab, tmp_path, sgcap):
  assert len(FILES["lab_graphs.py"].splitlines()) < 30
  settings = {"regions.source": "none", "train.self_critical.epochs": 0}
  settings |= {"data.scenes": 150, "train.cross_entropy.epochs": 4}
  lab("graphs", *runs.flags(settings))
  workdir, model = tmp_path / "run", tmp_path / "model"
  sgcap("export", f"--workdir={workdir}", f"--out={model}")

  flag = Image.new("RGB", (900, 300), "blue")
  flag.paste("red", (600, 0, 900, 300))
  flag.save(photo := tmp_path / "flag.png")
  (triple,) = (line := sgcap("caption", f"--workdir={model}", photo))["triples"]
  assert (triple["subject"], triple["object"]) == ("blue", "red")
  assert line["objects"][0]["box"] is None
  scored = runs.read(workdir / "results/test/captions.json")
  photos = [scenes.draw(scenes.invent(0, x["image_id"])) for x in scored]
  described = inference.load(model)(photos, count=1)
  assert [x.caption for x in described] == [x["caption"] for x in scored]
  prepared = [x.graph.labels for x in experiment.open(workdir).dataset("test").examples]
  assert [[item["label"] for item in x.objects] for x in described] == prepared
  # The colours say too little to change the best caption, but they change its score.
  assert np.ptp([x.captions[0]["log_prob"] for x in described]) > 1e-4

  edited = FILES["lab_graphs.py"].replace("2 * pixels", "3 * pixels")
  (tmp_path / "lab_graphs.py").write_text(edited)
  del sys.modules["lab_graphs"]
  assert "graphs.maker was" in sgcap("caption", f"--workdir={model}", photo, fails=True)
  assert "another source of graphs" in sgcap(
    f"--config={workdir}/config.json", fails=True
  )
