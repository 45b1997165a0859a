"""A focus: its words, its draws, the models that read it, and its reward."""

import collections
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import own_photos
import pytest
import samples
import steering
from flax import struct

from sgcap_jax import (
  UserError,
  data,
  decoding,
  experiment,
  inference,
  main,
  metrics,
  models,
  tasks,
)
from sgcap_jax._pipeline.photos.descriptions import read_focus
from sgcap_jax.data._batches.focuses import CaptionTuples, Focuses
from sgcap_jax.decoding import _rules
from sgcap_jax.models._ensemble import Guided
from sgcap_jax.models._steering import Steering
from sgcap_jax.structs import Batch

WORDS = data.Vocabulary(
  "a on dog sofa dogs sitting sits red cat in front of two".split()  # noqa: SIM905
)
KEY = jax.random.key(0)
MODELS = {
  "lstm": samples.MODELS["combined-no-graph"].clone(steerable=True),
  "transformer": models.TransformerCaptioner(samples.WORDS, 8, 1, 2, steerable=True),
}
INPUTS = samples.inputs("no-graph", 0)
CAPTIONS = samples.captions(0, [[5, 3], [6, 1], [2, 4]], 6)


def spelled(focus):
  return [
    [{WORDS.tokens[i] for i in word if i} for word in part if word.any()]
    for part in focus
  ]


def random_focus(slots):
  """The last image's captions have none."""
  rng, shape = np.random.default_rng(0), (3, slots, 3, 3, 4)
  focus = rng.integers(4, samples.WORDS, shape) * (rng.random(shape) < 0.15)
  return (focus * (np.arange(3) < 2).reshape(3, 1, 1, 1, 1)).astype(np.int32)


@pytest.mark.parametrize(
  "typed",
  [
    "dog, sit on, sofa",
    " Dogs ,Sitting on,  the sofa. ",
    "(dog, sits on, sofa)",
    "dog | is sitting on | a sofa",
    "dog，sit on，sofa,",
    "dog -> sit on -> sofa",
    "A dog is sitting on the sofa.",
    ("dog", "sit on", "sofa"),
    {"subject": "dog", "predicate": "sit on", "object": "sofa", "pair": [0, 1]},
  ],
)
def test_a_triple_is_the_same_however_it_is_typed(typed):
  focus = data.FocusWords(WORDS).encode(read_focus(typed))
  assert spelled(focus) == [
    [{"dog", "dogs"}],
    [{"sitting", "sits"}, {"on"}],
    [{"sofa"}],
  ]


@pytest.mark.parametrize("typed", ["red cat", "The red cats", {"label": "red cat"}])
def test_an_object_is_the_first_part_alone(typed):
  focus = data.FocusWords(WORDS).encode(read_focus(typed))
  assert spelled(focus) == [[{"red"}, {"cat"}], [], []]


@pytest.mark.parametrize(
  ("typed", "message"),
  [
    ("dog, on, sopha", "'sopha', which this run does not know.*words are sofa"),
    ("dog, sofa", "has 2 parts"),
    ("dog, on, sofa; cat, on, sofa", "has 6 parts"),
    ("", "has 0 parts"),
    ("?", "has 0"),
    ("red " * 6 + "cat", "1 to 6 words"),
    ("no dog", "denies something"),
    ("a sofa without a dog", "denies something"),
    ("The dog isn't on the sofa.", "denies something"),
    (("dog", "not on", "sofa"), "denies something"),
    ("a dog on a sofa in front of a cat", "states 2 triples"),
    ("a mauve dog on a sofa", "'mauve', which this run does not know"),
    ("dog " * 1000, "at most 200 characters"),
    (7, "not a triple"),
  ],
)
def test_a_bad_focus_is_refused(typed, message):
  with pytest.raises(UserError, match=message):
    data.FocusWords(WORDS).encode(read_focus(typed))


@pytest.mark.parametrize(
  ("typed", "expected"),
  [
    ("a black cow in the barn", ("black cow", "in", "barn")),
    ("Two cows in a red barn", ("2 cows", "in", "red barn")),
    ("one cow in a barn", ("one cow", "in", "barn")),
    ("a few cows in a barn", ("few cows", "in", "barn")),
    ("the cow in the barn is black", ("black cow", "in", "barn")),
    ("a black cow next to a brown cow", ("black cow", "next to", "brown cow")),
    ("a black cow chased by a brown cow", ("brown cow", "chase", "black cow")),
    ("two black and white cows on hay", ("2 black and white cows", "on", "hay")),
  ],
)
def test_a_phrase_keeps_its_colours_and_numbers(typed, expected):
  assert read_focus(typed) == expected


def test_a_model_reads_the_first_and_last_words_of_a_long_end():
  words, steering = data.FocusWords(WORDS), Steering(4, 4)
  long = words.encode(["2 sitting red dogs", "on", "red sofa"])
  short = words.encode(["two red dogs", "on", "red sofa"])
  assert spelled(long)[0] == [{"two"}, {"sitting"}, {"red"}, {"dog", "dogs"}]
  table = np.random.default_rng(0).normal(size=(len(WORDS), 4))
  start = jax.jit(functools.partial(steering.init_with_output, method="start"))
  states = [start(KEY, (), x, table[x])[0] for x in (long, short)]
  jax.tree.map(lambda *x: np.testing.assert_allclose(*x, atol=1e-6), *states)


@pytest.mark.parametrize(
  ("caption", "allowed", "banned"),
  [
    ("a", "red two cat", "dog dogs sofa </s>"),
    ("a two", "red", "cat dog two </s>"),
    ("a two red", "dogs", "dog cat red sofa </s>"),
    ("a red", "cat two", "dog sofa </s>"),
    ("two red dogs on a", "red dog cat", "sofa </s>"),
    ("two red dogs on a red", "sofa", "dog cat </s>"),
    ("two red dogs on a red sofa", "dog sofa red </s>", ""),
  ],
)
def test_a_search_keeps_the_words_of_each_end_together(caption, allowed, banned):
  focus = data.FocusWords(WORDS).encode(["two red dogs", "on", "red sofa"])
  ids, tokens = WORDS.encode(caption), np.zeros((1, 1, 8), np.int32)
  tokens[..., : len(ids)] = ids
  ban = jax.jit(_rules.ban_off_focus)
  scores = ban(np.zeros((1, 1, len(WORDS))), tokens, len(ids), focus[None, None])[0, 0]
  names = dict(enumerate(WORDS.tokens)) | {decoding.EOS: "</s>"}
  is_open = {names[i] for i in np.flatnonzero(np.isfinite(scores))}
  assert is_open >= set(allowed.split()) and is_open.isdisjoint(banned.split())


@pytest.mark.parametrize(
  ("typed", "forms"),
  [
    ("two dogs", ["dogs", "dogs", "dog"]),
    ("2 dog", ["dogs", "dogs", "dog"]),
    ("one dogs", ["dog", "dog", "dogs"]),
    ("two cats", ["cat"]),
  ],
)
def test_a_counted_noun_agrees_with_its_count(typed, forms):
  words = data.Vocabulary(["one", "two", "dog", "dogs", "cat"])
  head = data.FocusWords(words).encode([typed])[0, -1]
  assert [words.tokens[i] for i in head if i] == forms


def test_a_caption_draws_only_what_it_states(tmp_path):
  captions = ["A red dog on a sofa.", "", "a zebra", "two cats in a zoo"]
  stated = CaptionTuples.cached(captions, tmp_path)
  np.testing.assert_equal(
    CaptionTuples.cached(captions, tmp_path), CaptionTuples.parse(captions)
  )
  positions, epochs = np.tile([0, 1, 2, 3, -1], (1400, 1)), np.arange(1400)
  drawn = Focuses(stated, 4, WORDS, 0.5, seed=1).load(positions, epochs)

  def counts(slot):
    texts = (str([[min(x) for x in y] for y in spelled(x)]) for x in drawn[:, slot])
    return {text: n / 1400 for text, n in collections.Counter(texts).items()}

  assert not drawn[:, [1, 2, 4]].any()
  assert counts(3) == pytest.approx(
    {"[[], [], []]": 0.5, "[['cat'], [], []]": 0.5}, abs=0.04
  )
  expected = {"[[], [], []]": 7, "[['dog'], ['on'], ['sofa']]": 4}
  expected |= {f"[{x}, [], []]": 1 for x in (["dog"], ["sofa"], ["red", "dog"])}
  assert counts(0) == pytest.approx({k: n / 14 for k, n in expected.items()}, abs=0.04)
  again = Focuses(stated, 4, WORDS, 0.5, seed=1).load(positions[:2], epochs[[9, 3]])
  np.testing.assert_equal(again, drawn[[9, 3]])


@functools.partial(jax.jit, static_argnums=0)
def logits_of(model, params, focus):
  decoder = decoding.Decoder(model, params)
  encoding = decoder.encode(*INPUTS).focused(focus)
  return decoding.teacher_forced_logits(decoder, encoding, CAPTIONS)


@pytest.mark.parametrize("name", MODELS)
def test_logits_follow_the_equations(name):
  """In NumPy, around the methods of the same model without steering."""
  model, focus = MODELS[name], random_focus(2)
  params = samples.params(model, *INPUTS)
  found = np.asarray(logits_of(model, params, focus))
  own, table = params["steering"], params["embedding"]["embedding"]
  table = table * (8**0.5 if name == "transformer" else 1)

  @jax.jit
  def plain(inputs, words, term, shifts):
    run = functools.partial(model.clone(steerable=False).apply, {"params": params})
    memory, state = run(*inputs, method="encode")

    def advance(state, now):
      word, shift = now
      state, h = run(memory, state, run(word, method="embed") + term, method="step")
      return state, (run(h + shift, method="readout"), h)

    return jax.lax.scan(advance, state, (words, shifts))[1]

  for b, k in np.ndindex(3, 2):
    parts = [[table[x[x != 0]].mean(0) for x in y if x.any()] for y in focus[b, k]]
    parts = [np.mean(x, 0) if x else 0 * table[0] for x in parts]
    term = np.tanh(np.hstack(parts) @ own["reduce"]["kernel"]) @ own["expand"]["kernel"]
    words = [decoding.BOS, *CAPTIONS[b, k, :-1]]
    forms = [x[x != 0] for x in focus[b, k].reshape(9, 4)]
    c = np.array(
      [[len(x) and not set(x) & set(words[: t + 1]) for x in forms] for t in range(6)],
      np.float32,
    )
    image = jax.tree.map(lambda x, b=b: x[b], INPUTS)
    shifts = c @ own["checklist"]["kernel"]
    logits, h = map(np.array, plain(image, np.array(words), term, shifts))
    g = np.hstack([h, c]) @ own["gates"]["kernel"] + own["gates"]["bias"]
    for t, j in np.argwhere(c):
      np.add.at(logits[t], forms[j], g[t, j])
    real = CAPTIONS[b, k] != decoding.PAD
    np.testing.assert_allclose(found[b, k][real], logits[real], atol=2e-4)
  without = np.asarray(logits_of(model, params, None))
  np.testing.assert_allclose(found[2], without[2], atol=1e-5)
  assert np.abs(found[0] - without[0]).max() > 0.1


@pytest.mark.parametrize("name", MODELS)
def test_beam_search_scores_a_focused_caption_as_teacher_forcing_does(name):
  @jax.jit
  def both(params):
    decoder = decoding.Decoder(MODELS[name], params, skip_padding=True)
    encoded = decoder, decoder.encode(*INPUTS).focused(random_focus(1))
    tokens, scores = decoding.beam_search(*encoded, max_length=6, beam_size=3, count=2)
    return scores, decoding.token_log_probs(*encoded, tokens).sum(-1)

  np.testing.assert_allclose(*both(samples.params(MODELS[name], *INPUTS)), atol=1e-4)


class Free(samples.Table):
  """It takes a focus and ignores it, so only the search can follow it."""

  def steer(self, state, focus):
    return state


@jax.jit
def best_and_sampled(rows, focus):
  decoder = decoding.Decoder(Free(7, 4), {"rows": rows})
  encoding = decoder.encode(*jax.tree.map(lambda x: x[:1], INPUTS)).focused(focus)
  best, _ = decoding.beam_search(decoder, encoding, max_length=4, beam_size=128)
  return best[0], decoding.sample(decoder, encoding, KEY[None], max_length=4, count=50)[
    0
  ]


@pytest.mark.parametrize("parts", [(4, 5), (5, 4), (6, 0), (4, 4), (0, 0)])
def test_a_search_finds_the_best_caption_that_names_its_focus_in_order(parts):
  rows = np.random.default_rng(1).normal(size=(4, 7, 7)).astype(np.float32)
  rows[..., decoding.EOS] += 3
  focus = np.zeros((1, 1, 3, 3, 4), np.int32)
  focus[0, 0, ::2, -1, 0] = subject, target = parts
  table = jax.nn.log_softmax(rows).tolist()

  def is_allowed(caption):
    before = caption[: caption.index(subject)] if subject in caption else caption
    is_whole = decoding.EOS not in caption or {*parts} - {0} <= {*caption}
    return is_whole and (target == subject or target not in before)

  def log_prob(caption):
    words = decoding.BOS, *caption
    return sum(table[t][words[t]][word] for t, word in enumerate(caption))

  best, drawn = jax.device_get(best_and_sampled(rows, focus))
  allowed = filter(is_allowed, samples.every_caption(7, 4))
  assert samples.unpadded(best) == max(allowed, key=log_prob)
  assert all(is_allowed(samples.unpadded(x)) for x in drawn)


def test_guidance_extrapolates_from_the_plain_log_probabilities():
  model, focus = MODELS["lstm"], random_focus(2)
  params = samples.params(model, *INPUTS)
  focused, plain = (
    jax.nn.log_softmax(logits_of(model, params, x)) for x in (focus, None)
  )
  found = logits_of(Guided(model, 0.5), {"model": params}, focus)
  np.testing.assert_allclose(found, 1.5 * focused - 0.5 * plain, atol=1e-4)


def test_an_ensemble_of_one_model_twice_gives_its_focused_captions():
  """Guidance runs each model both with its focus and without."""
  model = MODELS["lstm"]
  params = samples.params(model, *INPUTS)

  @functools.partial(jax.jit, static_argnums=0)
  def search(model, params):
    decoder = decoding.Decoder(Guided(model, 0.5), {"model": params})
    encoding = decoder.encode(*INPUTS).focused(random_focus(1))
    return decoding.beam_search(decoder, encoding, max_length=6, beam_size=2)

  tokens, scores = search(model, params)
  twice = models.Ensemble((model, model))
  found = search(twice, {"members_0": params, "members_1": params})
  np.testing.assert_array_equal(found[0], tokens)
  np.testing.assert_allclose(found[1], scores, atol=1e-4)


def test_an_ensemble_takes_a_focus_only_if_every_member_does():
  assert models.Ensemble(tuple(MODELS.values())).can_steer
  assert not models.Ensemble((MODELS["lstm"], samples.MODELS["obj"])).can_steer


@pytest.mark.usefixtures("lengthy")
def test_the_fast_paths_have_the_plain_gradients():
  model = MODELS["lstm"]
  batch = Batch(np.arange(3), *INPUTS, CAPTIONS, random_focus(2))

  def gradients(**options):
    task = tasks.CrossEntropy(tasks.Captioning(model, **options))
    loss = jax.grad(lambda x: task.loss(x, task.constants, batch, KEY, 0)["loss"].total)
    return jax.jit(loss)(samples.params(model, *INPUTS))

  plain = gradients()
  assert all(np.abs(x).max() > 0 for x in jax.tree.leaves(plain["steering"]))
  for found in (gradients(skip_padding=True), gradients(unroll=True)):
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, atol=1e-4), found, plain)


class Parrot(samples.Table):
  """Says its focus's first word, or else word 4, and ends."""

  def encode(self, regions, graph):
    return (), jnp.int32(4)

  def steer(self, state, focus):
    return jnp.where(focus[0, 0, 0] == 0, state, focus[0, 0, 0])

  def step(self, memory, state, word):
    return jnp.int32(decoding.EOS), 99.0 * (jnp.arange(self.vocab_size) == state)


@struct.dataclass
class Length:
  def __call__(self, captions, images):
    return 1.0 * (captions != decoding.PAD).sum(-1)


@pytest.mark.parametrize("is_cider", [True, False])
def test_a_focused_sample_is_rewarded_against_its_own_caption(is_cider):
  references = [[[5], [6, 7]], [[4], [8]], [[9], [10]]]
  cider = metrics.CiderD.from_references(references)
  captioning = tasks.Captioning(Parrot(samples.WORDS, 3))
  reward = cider if is_cider else Length()
  task = tasks.SelfCritical(captioning, reward, 2, "greedy", references=references)
  loss = jax.jit(lambda *args: task.loss({"rows": np.zeros((3, 11, 11))}, *args, 0))

  def rewards(image, captions, words):
    focus = np.zeros((1, 2, 3, 3, 4), np.int32)
    focus[0, :, 0, 0, 0] = words
    inputs = jax.tree.map(lambda x: x[:1], INPUTS)
    batch = Batch(np.array([image]), *inputs, np.array([captions]), focus)
    found = (loss(task.constants, batch, jax.random.key(n)) for n in range(40))
    return {round(float(x["reward"].total / x["reward"].count), 3) for x in found}

  # A copy has a fifth of 10 for each of its two orders of n-grams, of four. Another
  # word has 0. Half of the images go without their focus, and get the plain reward.
  first, second = (0, 2.5) if is_cider else (2, 2)
  assert rewards(0, [[5, 2, 0], [6, 7, 2]], [5, 5]) == {1, 0, first}
  assert rewards(0, [[5, 2, 0], [0, 0, 0]], [5, 0]) == {1, first}
  assert rewards(1, [[4, 2, 0], [8, 2, 0]], [0, 8]) == {1, second}


def test_a_subclass_that_reads_words_its_own_way_takes_no_focus():
  class Louder(models.CombinedCaptioner):
    def embed(self, word):
      return 2 * super().embed(word)

  model = Louder(samples.WORDS, 6, attention=3, steerable=True)
  params = samples.params(model, *INPUTS)
  assert "steering" not in params
  assert jax.eval_shape(lambda: logits_of(model, params, None)).shape == (3, 2, 6, 11)
  with pytest.raises(UserError, match="takes no focus"):
    jax.eval_shape(lambda: logits_of(model, params, random_focus(2)))


THINGS = ("paper", "glass", "sand", "stone")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
  """Each photograph has a caption for each thing, so only a focus can choose one."""
  top = tmp_path_factory.mktemp("steering")
  rows = [
    f"{path.name},{text}"
    for path, colour in own_photos.write(top / "photos", "{}", count=40).items()
    for x in THINGS
    for text in (f"a {colour} disc on the {x}", f"the {x} on a {colour} disc")
  ]
  (top / "photos/captions.csv").write_text("\n".join(["file_name,caption", *rows]))
  settings = own_photos.CHEAP | {
    "graphs.source": "captions",  # The tool takes its focuses from the graphs.
    "model.encoder.hidden": 8,
    "model.encoder.layers": 1,
    "model.dropout": 0,
    "vectors.width": 8,
    "train.cross_entropy.epochs": 40,
    "train.cross_entropy.validate_every": 40,
    "train.self_critical.epochs": 1,
  }
  assert main.main(own_photos.command(top / "photos", top / "run", settings)) == 0
  return top


@pytest.mark.usefixtures("lengthy")
def test_a_trained_run_writes_about_its_focus(home, sgcap):
  captioner, photo = inference.load(home / "run"), home / "photos/shot0.png"
  for x in THINGS:
    assert captioner(photo, focus=f"disc, on, {x}").caption == f"a red disc on the {x}"
    assert (
      captioner(photo, focus=(x, "on", "discs")).caption == f"the {x} on a red disc"
    )
  blue = captioner(photo, focus="a blue disc on the sand")
  assert blue.caption.endswith("blue disc on the sand")
  long = captioner(photo, focus=("blue red green disc", "on", "sand"))
  assert "blue red green disc" in long.caption
  command = "caption", f"--workdir={home / 'run'}", photo
  line = sgcap(*command, "--focus=sand", "--count=2")
  assert all("sand" in x["caption"] for x in line["captions"])
  assert "nearest words are sand" in sgcap(*command, "--focus=snad", fails=True)
  assert not sgcap.out


@pytest.mark.usefixtures("lengthy")
def test_only_the_training_split_has_the_captions_focuses(home):
  run = experiment.open(home / "run")
  assert all(next(run.batches(x, 4)).focus is None for x in ("val", "test"))
  focuses = run.dataset("train").load(np.arange(32)).focus
  assert focuses.any(axis=(2, 3, 4)).mean() == pytest.approx(
    run.config.train.focus, abs=0.15
  )


@pytest.mark.usefixtures("lengthy")
def test_the_tool_measures_what_the_plain_captions_lack(home, capsys):
  steering.main([f"--workdir={home / 'run'}"])
  found = json.loads(capsys.readouterr().out)
  assert found["focuses"] == 3 * found["images"]  # of the four things
  assert found["names_both"] == found["swap_changes"] == 1


def test_a_colour_before_a_noun_is_not_inflected():
  words = data.Vocabulary(["oranges", "orange", "cat"])
  cat, fruit = (data.FocusWords(words).encode([x])[0] for x in ("orange cat", "orange"))
  assert words.decode(cat[1:]) == ["orange", "cat"]
  assert words.decode(fruit[-1]) == "oranges orange"
