"""The Transformer against its equations, and its one pass against its cached steps."""

import functools
import shlex

import equations
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
import safetensors.numpy
import samples
from equations import affine

from sgcap_jax import UserError, decoding, experiment, main, models
from sgcap_jax._text.vocabulary import BOS, PAD, UNK
from sgcap_jax.decoding import _sampling

SIZES = dict(hidden=8, layers=2, heads=2, mlp_ratio=2, dropout=0.3, token_dropout=0.3)
SIZES |= dict(region_layers=1, encoder=models.GatedGCN(samples.LABELS, 4, layers=1))
MODEL = models.TransformerCaptioner(samples.WORDS, **SIZES)
SMALL = MODEL.clone(layers=1, region_layers=0)
CAPTIONS = samples.captions(0, [[5, 2]] * 3, 5)


class Stepwise(models.TransformerCaptioner):
  """Overriding `step` turns the one pass off."""

  def step(self, memory, state, embedded):
    return super().step(memory, state, embedded)


def stepwise(model):
  fields = ("vocab_size", *SIZES)
  return Stepwise(**{name: getattr(model, name) for name in fields})


@functools.partial(jax.jit, static_argnums=0)
def logits(model, params, inputs, captions=CAPTIONS):
  decoder = decoding.Decoder(model, params)
  return decoding.teacher_forced_logits(decoder, decoder.encode(*inputs), captions)


def norm(p, x):
  x = (x - x.mean()) / np.sqrt(x.var() + 1e-6)
  return x * p.get("scale", 1) + p.get("bias", 0)


def heads(query, keys, values):
  if not len(keys):
    return np.zeros(8)
  found = []
  for own in (slice(0, 4), slice(4, 8)):
    scores = np.array([query[own] @ key[own] / 2 for key in keys])
    found.append(np.exp(equations.log_softmax(scores)) @ np.array(values)[:, own])
  return np.concatenate(found)


def attend(p, x, *sets):
  """One attention for each set, with its own share of the weights, and their sum."""
  total = p["out"]["bias"]
  for number, items in enumerate(sets):
    own = slice(8 * number, 8 * number + 8)
    both = [affine(p[f"key_value{number}"], z) for z in items]
    keys, values = [z[:8] for z in both], [z[8:] for z in both]
    found = heads(affine(p["query"], x)[own], keys, values)
    total = total + found @ p["out"]["kernel"][own]
  return total


def mlp(p, x):
  hidden = equations.relu(affine(p["expand"], norm(p["mlp_norm"], x)))
  return x + affine(p["contract"], hidden)


def by_the_equations(p, regions, graph, words):
  views, whole = {}, 0
  if regions:
    whole = affine(p["project_whole"], norm({}, regions.whole))
    v = [
      affine(p["project_regions"], np.r_[norm({}, x), 4 * box - 2])
      for x, box in zip(regions.features[regions.mask], regions.boxes, strict=False)
    ] + [whole]
    block = p["region_blocks_0"]
    normed = [norm(block["self_norm"], x) for x in v]
    v = [x + attend(block["attend"], y, normed) for x, y in zip(v, normed, strict=True)]
    views["regions"] = [norm(p["region_norm"], mlp(block, x)) for x in v]
  if graph:
    nodes = equations.gcn(p["encoder"], MODEL.encoder, graph)
    views["nodes"] = [
      norm(p["node_norm"], affine(p["project_nodes"], f)) for f in nodes
    ]
  table, rates = p["embedding"]["embedding"], np.array([1, 1e-1, 1e-2, 1e-3])
  xs = [
    table[word] * 8**0.5 + np.r_[np.sin(t * rates), np.cos(t * rates)] + whole
    for t, word in enumerate(words)
  ]
  for block in (p["blocks_0"], p["blocks_1"]):
    own = block["attend_words"]
    qkv = np.array([affine(own["qkv"], norm(block["self_norm"], x)) for x in xs])
    q, k, v = np.split(qkv, 3, axis=1)
    for t, x in enumerate(xs):
      x = x + affine(own["out"], heads(q[t], k[: t + 1], v[: t + 1]))
      query = norm(block["cross_norm"], x)
      seen = attend(block["attend_image"], query, *map(views.get, sorted(views)))
      xs[t] = mlp(block, x + seen)
  return [table @ norm(p["norm"], x) + p["bias"] for x in xs]


@pytest.mark.parametrize("name", ["both", "no-graph", "no-regions"])
def test_one_pass_and_cached_steps_follow_the_equations(name):
  """Padding is noise here, and the last image has an empty graph."""
  for seed in range(3):
    inputs = samples.inputs(name, seed)
    params = samples.params(MODEL, *inputs, seed)
    found = [np.asarray(logits(x, params, inputs)) for x in (MODEL, stepwise(MODEL))]
    np.testing.assert_allclose(*found, atol=2e-5)
    for image, slot in np.ndindex(CAPTIONS.shape[:2]):
      own = jax.tree.map(lambda x, i=image: x[i], inputs)
      expected = by_the_equations(params, *own, [BOS, *CAPTIONS[image, slot, :-1]])
      np.testing.assert_allclose(found[0][image, slot], expected, atol=5e-5)


def uses_one_pass(model):
  inputs = samples.inputs("no-graph", 0)

  def check(params):
    decoder = decoding.Decoder(model, params)
    found.append(decoder.stepper(decoder.encode(*inputs))._can_use_forward())

  found = []
  jax.eval_shape(check, samples.params(model, *inputs))
  return found[0]


def test_the_one_pass_never_hides_what_a_subclass_does_in_a_step():
  class Sowing(models.TransformerCaptioner):
    def readout(self, output):
      self.sow("losses", "size", jnp.sum(output**2))
      return super().readout(output)

    def forward(self, memory, state, words):
      return super().forward(memory, state, words)

  assert uses_one_pass(MODEL)
  assert not uses_one_pass(stepwise(MODEL))
  assert not uses_one_pass(Sowing(samples.WORDS, **SIZES))
  assert not uses_one_pass(samples.MODELS["obj"])


@pytest.mark.parametrize(("dropout", "skip"), [(0, 1), (1, 0), (1, 1)])
def test_a_rollout_has_the_logits_that_chose_its_words(dropout, skip):
  """With other dropout masks, the policy gradient would be another policy's."""
  inputs, keys = samples.inputs("no-graph", 0), jax.random.split(jax.random.key(0), 3)

  @jax.jit
  def run(params):
    def loss(params):
      decoder = decoding.Decoder(SMALL, params, bool(skip))
      encoding = decoder.encode(*inputs, keys if dropout else None)
      tokens, forward = _sampling.rollout(decoder, encoding, keys, 6, 4, 1e-5)
      found = jnp.moveaxis(forward.logits, 0, 2)
      return jnp.sum(found[..., 4], where=tokens != PAD), (tokens, found)

    return jax.grad(loss, has_aux=True)(params)

  grads, (tokens, found) = jax.tree.map(np.array, run(samples.params(SMALL, *inputs)))
  found[..., [PAD, BOS, UNK]] = -np.inf
  np.testing.assert_array_equal(np.where(tokens == PAD, PAD, found.argmax(-1)), tokens)
  assert (len(np.unique(tokens[0], axis=0)) > 1) == dropout
  assert all(
    np.isfinite(x).all() and x.any()
    for x in jax.tree.leaves(grads["blocks_0"]["expand"])
  )


def test_beams_of_any_length_keep_their_caches_alone_and_in_an_ensemble():
  inputs = samples.inputs("no-graph", 0)
  params = samples.params(SMALL, *inputs)
  params["bias"][decoding.EOS] = -20  # So they pass the cache that `encode` makes.

  @functools.partial(jax.jit, static_argnums=0)
  def search(model, params):
    decoder = decoding.Decoder(model, params, skip_padding=True)
    encoded = decoder, decoder.encode(*inputs)
    tokens, scores = decoding.beam_search(*encoded, max_length=70, beam_size=3, count=2)
    return tokens, scores, decoding.token_log_probs(*encoded, tokens).sum(-1)

  tokens, scores, again = search(SMALL, params)
  assert (tokens[..., -1] != PAD).any()
  np.testing.assert_allclose(scores, again, rtol=1e-4)
  twice = search(
    models.Ensemble((SMALL, SMALL)), {"members_0": params, "members_1": params}
  )
  np.testing.assert_allclose(twice[1], scores, rtol=1e-4)


def test_a_step_past_the_cache_is_not_a_number():
  layer = models.CausalAttention(4, 2)
  variables = layer.init(jax.random.key(0), jnp.ones((1, 4)))
  step = functools.partial(layer.apply, variables, layer.empty_cache(2), method="step")
  assert np.isfinite(step(1, jnp.ones(4))[1]).all()
  assert np.isnan(step(2, jnp.ones(4))[1]).all()


def test_attention_weights_leave_out_padding():
  regions, graph = inputs = samples.inputs("", 0)
  decoder = decoding.Decoder(SMALL, samples.params(SMALL, *inputs))
  found = jax.jit(
    lambda: decoding.attention_weights(decoder, *inputs, CAPTIONS[:, 0])
  )()
  nodes = np.hstack([graph.object_mask, graph.relation_mask])
  for name, mask in {"attend_regions": regions.mask, "attend_nodes": nodes}.items():
    np.testing.assert_array_equal(found[name] > 0, mask[:, None].repeat(5, 1))
  np.testing.assert_allclose(found["attend_nodes"].sum(-1)[:, 0], [1, 1, 0], atol=1e-6)


@pytest.mark.usefixtures("lengthy")
def test_a_run_has_both_stages_every_decoding_method_and_a_report(tmp_path, sgcap):
  settings = {k: x for k, x in runs.TINY.items() if not k.startswith("model.")}
  settings |= {
    "data.source": "scenes",
    "regions.backbone": "tiny",
    "data.max_length": 12,
  }
  settings |= {"model.hidden": 16, "model.layers": 1, "model.encoder.hidden": 8}
  settings |= {"train.skip_padding": False, "train.cross_entropy.epochs": 25}
  settings |= {"train.cross_entropy.learning_rate": 0.01, "model.dropout": 0.05}
  settings |= {"train.cross_entropy.validate_every": 25}
  workdir = f"--workdir={tmp_path / 'run'}"
  sgcap("--config=configs/coco.py:small,transformer", workdir, *runs.flags(settings))
  losses = runs.logged(tmp_path / "run", "loss", "cross_entropy")
  assert losses[-1] < 0.8 * losses[0]
  assert runs.logged(tmp_path / "run", "reward", "self_critical")

  consensus = "evaluate", workdir, "--config.decode.method=consensus"
  scores = sgcap(*consensus)
  assert scores["decoding"]["voters"] == 32 and scores["CIDEr"] > 0.5
  run = experiment.open(tmp_path / "run")
  known = {
    run.vocabulary.decode(c)
    for x in run.batches("train", batch_size=8)
    for c in x.captions.reshape(-1, 12)
  }
  (file,) = tmp_path.glob("run/results/test-*/captions.json")
  is_novel = [x["caption"] not in known for x in runs.read(file)]
  assert scores["novel_captions"] == pytest.approx(np.mean(is_novel))

  stored = tmp_path / "run/document_frequencies.safetensors"
  tensors = safetensors.numpy.load_file(stored)
  safetensors.numpy.save_file(tensors | {"counts": tensors["counts"] + 1}, stored)
  assert stored.name in sgcap(*consensus, "--config.decode.voters=4", fails=True)
  stored.unlink()
  advice = sgcap(*consensus, "--config.decode.voters=4", fails=True)
  sgcap(*shlex.split(advice.split(": sgcap ")[1]))
  np.testing.assert_equal(safetensors.numpy.load_file(stored), tensors)

  diverse = sgcap("evaluate", workdir, "--config.decode.method=diverse")
  # One group is beam search.
  assert diverse["CIDEr"] == run.scores("test")["CIDEr"] > 0.5
  assert main.main(["report", workdir, f"--out={tmp_path / 'report.html'}"]) == 0
  assert '"nodes":' in (tmp_path / "report.html").read_text("utf-8")


def test_heads_must_divide_the_width():
  with pytest.raises(UserError, match=r"multiple of model\.heads, which is 3"):
    samples.params(MODEL.clone(heads=3), *samples.inputs("", 0))
