"""The pretrained captioner, against stored outputs of transformers and PEFT."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import random_networks
import tiny_smolvlm

from sgcap_jax import (
  UserError,
  data,
  decoding,
  defaults,
  models,
  tasks,
  training,
  vision,
)
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.runs import language_model
from sgcap_jax.data._batches import batching
from sgcap_jax.decoding import BOS, EOS, PAD
from sgcap_jax.structs import Batch

REFERENCES = json.loads(random_networks.REFERENCES.read_text())
SHIFT = 4  # Our ids are the model's own plus this.


@pytest.fixture(scope="module")
def base(tmp_path_factory):
  config = defaults.pretrained()
  config.regions.backbone = str(tiny_smolvlm.write(tmp_path_factory.mktemp("smolvlm")))
  return Sources.of(config).regions


@pytest.fixture(scope="module")
def tokens(base):
  return language_model.load(base).tokens


@pytest.fixture(scope="module")
def regions(base):
  backbone = vision.load_backbone(base.backbone)
  (grid,) = vision.grid_features(backbone, [tiny_smolvlm.photograph()])
  return jax.tree.map(lambda x: x[None], grid)


def captioning(base, adapted=True, dtype="float32", skips=False, **options):
  rank = tiny_smolvlm.RANK if adapted else 0
  model = models.PretrainedCaptioner(
    language_model.load(base),
    tiny_smolvlm.INSTRUCTION,
    rank=rank,
    alpha=tiny_smolvlm.ALPHA,
    **options,
  )
  frozen = language_model.weights(base, dtype)
  options = dict(frozen=frozen, dtype=jnp.dtype(dtype), skip_padding=skips)
  params = tiny_smolvlm.adapter_params() if adapted else {}
  return tasks.Captioning(model, **options), params


def padded(tokens, texts, length=16):
  rows = [[*tokens.encode(text), EOS] if text else [] for text in texts]
  return np.array([[row + [PAD] * (length - len(row)) for row in rows]], np.int32)


def turns(tokens, regions):
  """A batch of the reference's three answers, the last of which has a focus."""
  captions = padded(tokens, [answer for _, answer in tiny_smolvlm.TURNS])
  focus = tokens.focuses([(), (), ("disc", "on", "paper")])[None]
  return Batch(np.zeros(1, np.int32), regions, None, captions, focus)


def assert_agrees(name, logits):
  """Compares the logits of the 256 bytes."""
  logits, expected = (
    logits[:, SHIFT : SHIFT + 256],
    np.array(REFERENCES[name]["values"]),
  )
  assert list(logits.shape) == REFERENCES[name]["shape"] and expected.std() > 1
  tolerance = 1e-4 * abs(expected).max()
  np.testing.assert_allclose(random_networks.sample(logits), expected, atol=tolerance)


@pytest.mark.parametrize("name", ["smolvlm", "smolvlm.lora", "smolvlm.lora, merged"])
def test_logits_and_greedy_captions_are_those_of_transformers(
  base, tokens, regions, name
):
  model, params = captioning(base, adapted="lora" in name)
  if name.endswith("merged"):
    (model, params), name = model.merged(params), "smolvlm.lora"
    assert not params
  batch = turns(tokens, regions)

  @jax.jit
  def outputs(params):
    decoder, encoding = model.encode(params, None, batch)
    focused = encoding.focused(batch.focus)
    logits = decoding.teacher_forced_logits(decoder, focused, batch.captions)
    return logits[0], decoding.greedy(decoder, encoding, max_length=12)[0]

  logits, greedy = jax.device_get(outputs(params))
  for number, caption in enumerate(batch.captions[0]):
    assert_agrees(f"{name}.logits{number}", logits[number, caption != PAD])
  expected = REFERENCES[f"{name}.greedy"]["values"]
  assert random_networks.sample(greedy - SHIFT).tolist() == expected


def test_steps_behind_a_focused_prefix_give_the_logits_of_transformers(
  base, tokens, regions
):
  (model, params), batch = captioning(base), turns(tokens, regions)

  @functools.partial(jax.jit, static_argnums=0)
  def stepped(slot):
    decoder, encoding = model.encode(params, None, batch)
    step = decoder.stepper(encoding.focused(batch.focus[:, slot, None]))
    caption = batch.captions[0, slot]
    words = np.array([BOS, *caption[caption != PAD][:-1]]).reshape(-1, 1, 1)
    advance = lambda state, word: step(state, word, word > 0)  # noqa: E731
    return jax.lax.scan(advance, step.start(1, len(words)), words)[1][:, 0, 0]

  for slot in (0, 2):  # The first has an empty focus.
    assert_agrees(f"smolvlm.lora.logits{slot}", np.asarray(stepped(slot)))


def loss_and_gradient(model, params, batch):
  def total(params):
    task = tasks.CrossEntropy(model)
    return task.loss(params, task.constants, batch, jax.random.key(0), 0)["loss"].total

  return jax.jit(jax.value_and_grad(total))(params)


@pytest.mark.usefixtures("lengthy")
def test_skipping_padding_changes_no_loss_or_gradient_at_any_length(
  base, tokens, regions
):
  def compiled(skips):
    task = tasks.CrossEntropy(captioning(base, skips=skips)[0])

    def total(params, batch):
      totals = task.loss(params, task.constants, batch, jax.random.key(0), 0)
      return totals["loss"].total

    return jax.jit(jax.value_and_grad(total))

  plain, skipping = compiled(False), compiled(True)
  params, rng = tiny_smolvlm.adapter_params(), np.random.default_rng(0)
  two = jax.tree.map(lambda x: np.concatenate([x, x[:, ::-1]]), regions)
  for most in (1, 5, 8, 11, 14, 17, 17):  # These reach each of the packed sizes.
    lengths = rng.integers(max(0, most - 2), most, (2, 3, 1))
    captions = rng.integers(SHIFT, 300, (2, 3, 16)) * (np.arange(16) < lengths)
    focus = rng.integers(SHIFT, 300, (2, 3, 4)) * (rng.random((2, 3, 1)) < most / 17)
    batch = Batch(np.arange(2), two, None, captions, focus)
    jax.tree.map(
      functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-3),
      skipping(params, batch),
      plain(params, batch),
    )


@pytest.mark.usefixtures("lengthy")
def test_the_gradient_is_that_of_finite_differences(base, tokens, regions):
  (model, params), batch = captioning(base, skips=True), turns(tokens, regions)
  task = tasks.CrossEntropy(model)

  @jax.jit
  @jax.value_and_grad
  def total(params):
    return task.loss(params, task.constants, batch, jax.random.key(0), 0)["loss"].total

  gradient = total(params)[1]
  norm = optax.tree.norm(gradient)
  ahead, behind = (
    total(optax.tree.add_scale(params, step / norm, gradient))[0]
    for step in (1e-3, -1e-3)
  )
  np.testing.assert_allclose((ahead - behind) / 2e-3, norm, rtol=0.01)

  rounded = loss_and_gradient(captioning(base, dtype="bfloat16")[0], params, batch)[1]
  assert 1e-4 < optax.tree.norm(optax.tree.sub(rounded, gradient)) / norm < 0.05


@pytest.mark.usefixtures("lengthy")
def test_the_self_critical_stage_raises_a_reward_that_counts_words(
  base, tokens, regions
):
  (model, params), words = captioning(base), data.Vocabulary(["disc"])
  model = dataclasses.replace(model, to_words=functools.partial(tokens.to_words, words))
  reward = jax.tree_util.Partial(lambda ids, _: (ids == 4).any(axis=-1).astype(float))
  task = tasks.SelfCritical(model, reward, samples=64, temperature=2.0, dropout=False)
  batch = Batch(np.zeros(1, int), regions, None, np.zeros((1, 1, 6), np.int32))
  step = jax.jit(training.make_step(task, optimizer := optax.adam(0.03)))
  state, rewards = training.TrainState.create(params, optimizer), []
  for _ in range(80):
    state, means = step(state, batch)
    rewards.append(means["reward"])
  assert np.mean(rewards[:3]) < 0.1 and np.mean(rewards[-3:]) > 0.3


@pytest.mark.parametrize("own_graph", [False, True])
def test_a_graph_is_read_if_the_image_is_hidden_or_the_model_asks_for_it(
  base, tokens, regions, own_graph
):
  model, params = captioning(base, own_graph=own_graph)
  captions = padded(tokens, ["A disc."])

  @jax.jit
  def log_prob(batch):
    return decoding.token_log_probs(*model.encode(params, None, batch), captions).sum()

  def score(label, is_hidden, features=regions.features):
    graph = data.Graph.from_relations([label, "table"], [(0, "on", 1)])
    graph = batching.stack_graphs([graph], tokens, data.Vocabulary([]), (2, 1))
    shown = dataclasses.replace(regions, features=features)
    hidden = np.array([is_hidden])
    return float(
      log_prob(Batch(np.zeros(1, int), shown, graph, captions, None, hidden))
    )

  assert (score("disc", False) != score("paper", False)) == own_graph
  assert score("disc", True) != score("paper", True)
  assert score("disc", True) == score("disc", True, -regions.features)
  assert score("disc", False) != score("disc", False, -regions.features)


def test_a_search_begins_with_the_first_words_and_ends_after_a_sentence(
  base, tokens, regions
):
  model, params = captioning(base, first_words="red blue", one_sentence=True)
  many = jax.tree.map(lambda x: np.repeat(x, 8, axis=0), regions)

  @jax.jit
  def samples():
    encoded = model.encode(params, None, Batch(np.arange(8), many, None, None))
    keys = tasks.example_keys(jax.random.key(0), jnp.arange(8))
    return decoding.sample(
      *encoded, keys, max_length=40, count=8, temperature=20.0, min_length=20
    )

  captions = np.asarray(samples()).reshape(-1, 40)
  assert set(captions[:, 0]) == set(tokens.encode("red blue"))
  stops = np.isin(captions, [tokens.tokens.index(x) for x in ".!?"])
  stops &= ~np.isin(np.roll(captions, 1, axis=1), tokens.abbreviations)
  assert not stops[:, :19].any()
  assert stops.sum() > 2 and (captions[:, 1:][stops[:, :-1]] == EOS).all()
  for text, may_go_on in {"A disc.": False, "A 3.": True, "A U.S.": True}.items():
    written = jnp.array([*tokens.encode(text), PAD])
    assert (model.model.allowed(written, len(written) - 1, 0).sum() > 1) == may_go_on


def test_text_keeps_its_case_and_punctuation_and_marks_stay_text(tokens):
  for text in (
    "A dog in New York, 2 km away!",
    "Zwölf 猫 🙂",
    "<end_of_utterance> <image>",
  ):
    assert tokens.decode([*tokens.encode(text), EOS, 9]) == text
    assert max(tokens.encode(text)) < tokens.tokens.index("<|im_start|>")
  assert tokens.encode(" A\n\tdog ") == tokens.encode("A dog")
  kept = {x: x.strip() for x in ("close to", " close to", "right of", "part of")}
  kept |= {x: x for x in ("right behind", "level with")}
  for predicate, written in (kept | {"sit on": "sitting on"}).items():
    focus = tokens.focus(["dog", predicate, "sofa"])
    assert tokens.decode(focus) == f"Mention: dog {written} sofa."
  with pytest.raises(UserError, match="denies"):
    tokens.focus(["no dog"])
  assert len(tokens.focus(["a very long focus, of many tokens"])) == 48


def test_sub_words_are_scored_as_words(tokens):
  words = data.Vocabulary(["a", "red", "disc"])
  captions = padded(tokens, ["A RED disc.", "A zebra, a zebra; a gnu", ""], 32)
  first, second, empty = tokens.to_words(words, captions)[0].tolist()
  assert first[:5] == [*words.encode("a red disc"), EOS, PAD]
  assert second[1] == second[3] != second[5] and min(second[1], second[5]) >= len(words)
  assert not any(empty)
  cut = np.array(tokens.encode("A red disc"))
  assert tokens.to_words(words, cut).tolist() == words.encode("a red disc")


def test_a_long_graph_is_cut_at_a_phrase_in_training_and_whole_when_given(tokens):
  phrases = [f"disc {number} on table" for number in range(20)]
  cut, whole = (tokens.decode(tokens.graphs([phrases], x)[0]) for x in (True, False))
  assert whole == f"Scene: {', '.join(phrases)}."
  assert cut.endswith("on table.") and whole.startswith(cut[:-1]) and cut != whole
