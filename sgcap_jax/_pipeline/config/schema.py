"""Lists every config key, with its allowed values and the rules for changing it."""

import enum
import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from sgcap_jax._errors import UserError, check_choice

MAX_LENGTH = 256  # the most captions of an image, and the most words chosen for one
MAX_TOKENS = 1024  # the most tokens of a caption


class Effect(enum.Flag):
  """Flags that say how a config key is treated, such as when it may be changed."""

  NONE = 0
  PATH = enum.auto()  # The value is a path, and is made absolute.
  NETWORK = enum.auto()  # The value is a Hugging Face model name, or a path.
  MOVABLE = enum.auto()  # The files that the key names may be moved, but not edited.
  RESUMABLE = enum.auto()  # The value may change when training is resumed.
  NEUTRAL = enum.auto()  # The value affects no caption and no score.
  CAPTION = enum.auto()  # The value may be overridden when captioning photographs.
  FITTED = enum.auto()  # A value of None is inferred from the data.
  SEALED = enum.auto()  # A run refuses to load if its saved value was edited.
  INHERITED = enum.auto()  # Fine-tuning copies the value from `train.init_from`.
  FIXED = enum.auto()  # The value may not be overridden in evaluation.


class Bound(NamedTuple):
  words: str
  allows: Callable[[float], bool]


def _least(limit: float) -> Bound:
  return Bound(f"at least {limit:g}", lambda x: x >= limit)


def _most(limit: float) -> Bound:
  return Bound(f"at most {limit:g}", lambda x: x <= limit)


Range = tuple[Bound, ...] | tuple[str, ...]  # numeric bounds, or string choices
_ANY: Range = ()  # Every range, even this one, rejects negative numbers.
_POSITIVE = (Bound("above 0", lambda x: x > 0),)
_FRACTION = (Bound("below 1", lambda x: x < 1),)
_SHARE, _EPOCHS, _PAIR = (_most(1),), (_most(1e6),), (_least(2),)
_SMALL, _LENGTH = (_least(1e-6), _most(1e6)), (*_POSITIVE, _most(MAX_LENGTH))
_TOKENS = (*_POSITIVE, _most(MAX_TOKENS))
_OBJECTS = (*_POSITIVE, _most(512))
_SIDE = (Bound("between 32 and 2048", lambda x: 32 <= x <= 2048),)
_GRAPH_SOURCES = (
  "grounded",
  "parser",
  "captions",
  "spatial",
  "own",
  "files",
  "auto",
  "none",
)
_DTYPES = ("auto", "float32", "bfloat16")
_JOINS = ("auto", "id", "file_name", "coco_id", "imgid")

_NONE, _FITTED, _FIXED = Effect.NONE, Effect.FITTED, Effect.FIXED
_SEALED, _RESUMABLE = Effect.SEALED, Effect.RESUMABLE
_FREE = Effect.RESUMABLE | Effect.NEUTRAL
_INPUT = Effect.PATH | Effect.MOVABLE | _FREE
_NETWORK = Effect.NETWORK | Effect.MOVABLE | Effect.CAPTION | Effect.INHERITED | _FREE
_WEIGHTS = Effect.SEALED | Effect.INHERITED
_MODEL, _DECODE = _WEIGHTS | Effect.FIXED, Effect.RESUMABLE | Effect.CAPTION

# The first row whose pattern matches a key applies. A parser config's KEY is looked up
# as `parser.KEY`, then as KEY. `model.NAME` matches at any depth below `model`.
_KEYS: tuple[tuple[str, Range, Effect], ...] = (
  ("job", _ANY, _NONE),
  ("seed", (Bound("below 2**31", lambda x: x < 2**31),), Effect.CAPTION),
  ("data.source", ("coco", "flickr", "custom", "scenes"), _NONE),
  ("data.subset", ("all", "no_restval", "vg_coco", "coco_gt"), _NONE),
  ("data.deep_pixels", ("robust", "extremes", "full"), _SEALED),
  ("data.reduce_jpegs", _ANY, _SEALED),
  ("data.tokenizer.*target", _ANY, Effect.INHERITED),
  ("data.tokenizer.*", _ANY, _WEIGHTS),
  ("data.root data.captions data.photos data.dir data.genome", _ANY, _INPUT),
  ("data.file_column data.caption_column", _ANY, _NONE),
  ("data.download", _ANY, _FREE),
  ("data.skip_bad data.count_val_words data.split_seed", _ANY, _NONE),
  ("data.max_images data.max_val_images data.scenes", _POSITIVE, _NONE),
  ("data.max_train_images", _ANY, _NONE),
  ("data.val_fraction data.test_fraction", _FRACTION, _NONE),
  ("data.min_count", _POSITIVE, _FITTED),
  ("data.max_length", _TOKENS, _FITTED),
  ("regions.source", ("grid", "detr", "rpn", "parser", "files", "none"), _WEIGHTS),
  ("regions.files graphs.files", _ANY, _INPUT),
  ("regions.join_by graphs.join_by", _JOINS, _SEALED),
  ("regions.count", _POSITIVE, _WEIGHTS),
  ("regions.backbone detector.weights", _ANY, _NETWORK),
  ("regions.network.*", _ANY, _NETWORK & ~Effect.NETWORK),
  ("regions.image_size", _SIDE, _WEIGHTS),
  ("detector.image_size", _SIDE, _WEIGHTS | _FITTED),
  ("detector.quick", _ANY, _FREE),
  ("detector.threshold", _SHARE, _WEIGHTS | _FITTED),
  ("graphs.source", _GRAPH_SOURCES, _WEIGHTS),
  ("graphs.maker.*", _ANY, _NETWORK & ~Effect.NETWORK),
  ("graphs.parser graphs.root vectors.file", _ANY, _INPUT | Effect.INHERITED),
  ("graphs.objects", ("auto", "detr", "parser"), _WEIGHTS),
  ("graphs.label_map graphs.attributes", _ANY, _WEIGHTS),
  ("graphs.missing", ("error", "skip", "empty"), _SEALED),
  ("graphs.max_objects", _OBJECTS, _WEIGHTS),
  ("graphs.max_relations", _POSITIVE, _WEIGHTS),
  ("graphs.min_count", _POSITIVE, _SEALED),
  ("graphs.corrupt.*", _SHARE, _SEALED),
  ("vectors.width", _POSITIVE, Effect.INHERITED),
  ("model.target", _ANY, Effect.INHERITED | _FIXED),
  ("model.hidden model.attention model.count model.width", _POSITIVE, _MODEL),
  ("model.pool_size model.fc_width model.subgraphs", _POSITIVE, _MODEL),
  ("model.heads model.mlp_ratio", _POSITIVE, _MODEL),
  ("model.dropout model.token_dropout", _FRACTION, _MODEL),
  ("model.rank", (_most(1024),), _MODEL),
  ("model.own_graph model.one_sentence", _ANY, _MODEL | _FITTED),
  ("model.*", _ANY, _MODEL),
  ("train.init_from", _ANY, Effect.PATH | _RESUMABLE),
  ("train.focus", _SHARE, _MODEL | _FITTED),
  ("train.graph_only", _FRACTION, _MODEL | _FITTED),
  ("train.dtype", _DTYPES, Effect.CAPTION),
  ("regions.dtype", _DTYPES, Effect.CAPTION | _FITTED),
  ("train.parallel", ("shard_map", "pmap"), _FREE),
  ("train.accept_edited_code", _ANY, _FREE),
  ("train.batch_size train.max_steps", _POSITIVE, _NONE),
  ("train.accumulate train.log_every train.checkpoint_every", _POSITIVE, _RESUMABLE),
  ("train.skip_padding train.unroll train.resident_features", _ANY, _RESUMABLE),
  ("train.round_batch_size train.profile", _ANY, _RESUMABLE),
  ("train.optimizer.name", ("adam", "adamax", "momentum", "nesterov"), _NONE),
  ("train.optimizer.b1 train.optimizer.b2", _FRACTION, _NONE),
  ("train.optimizer.*", _ANY, _NONE),
  ("train.*.task.label_smoothing", _FRACTION, _NONE),
  ("train.*.task.scheduled_sampling train.*.task.hidden_labels", _SHARE, _NONE),
  ("train.*.task.background_iou", _SHARE, _NONE),
  ("train.*.task.sampling_every train.*.task.anchors", _POSITIVE, _NONE),
  ("train.*.task.temperature", _SMALL, _NONE),
  ("train.*.task.boxes", (*_PAIR, _most(512)), _NONE),
  ("train.*.task.pairs", _PAIR, _NONE),
  ("train.*.task.*", _ANY, _NONE),
  ("train.cross_entropy.epochs train.self_critical.epochs", _EPOCHS, _FITTED),
  ("train.cross_entropy.validate_every", _SMALL, _FITTED),
  ("train.cross_entropy.learning_rate", _ANY, _FITTED),
  ("train.*.epochs train.*.warmup_epochs", _EPOCHS, _NONE),
  ("train.*.validate_every", _SMALL, _NONE),
  ("train.*.schedule", ("constant", "step", "cosine", "plateau"), _NONE),
  ("train.*.decay", _SHARE, _NONE),
  ("train.*.decay_every", (*_POSITIVE, *_EPOCHS), _NONE),
  ("train.*.learning_rate train.*.patience train.*.warmup_steps", _ANY, _NONE),
  ("decode.method", ("beam", "greedy", "sample", "diverse", "consensus"), _DECODE),
  ("decode.max_length", _TOKENS, _DECODE | _FITTED),
  ("decode.min_length", (_most(MAX_LENGTH),), _DECODE | _FITTED),
  ("decode.beam_size", _LENGTH, _DECODE | _FITTED),
  ("decode.voters", (*_PAIR, _most(MAX_LENGTH)), _DECODE),
  ("decode.diversity", (_most(1e6),), _DECODE),
  ("decode.length_penalty decode.guidance", (_most(10),), _DECODE),
  ("decode.temperature decode.voter_temperature", _SMALL, _DECODE),
  ("decode.top_p", (*_POSITIVE, *_SHARE), _DECODE),
  ("decode.top_k decode.no_repeat_ngram", _ANY, _DECODE),
  ("evaluate.batch_size", _POSITIVE, _FREE),
  ("evaluate.show", _ANY, _FREE),
  ("evaluate.metrics", _ANY, _RESUMABLE),
  ("evaluate.vectors", _ANY, Effect.PATH | _RESUMABLE),
  ("evaluate.spice_jars", _ANY, _INPUT),
  ("parser.data.source", ("files", "scenes"), _NONE),
  ("parser.data.split_seed parser.data.fold", _ANY, _FIXED),
  ("parser.data.val_fraction parser.data.test_fraction", _FRACTION, _FIXED),
  ("parser.data.max_classes parser.data.max_predicates", _POSITIVE, _FIXED),
  ("parser.data.shuffle_photos", _ANY, _NONE),
  ("parser.regions.cache", _ANY, _RESUMABLE),
  ("parser.regions.image_size parser.detector.image_size", _SIDE, _SEALED | _FIXED),
  ("parser.proposals.sizes parser.proposals.ratios", _ANY, _SEALED | _FIXED),
  ("parser.proposals.width", _POSITIVE, _SEALED | _FIXED),
  ("parser.proposals.before_nms parser.proposals.count", _POSITIVE, _SEALED),
  ("parser.proposals.min_side", _ANY, _SEALED),
  ("parser.inference.max_objects", _OBJECTS, _SEALED),
  ("parser.inference.object_nms parser.inference.triple_nms", _SHARE, _SEALED),
)


class Key(NamedTuple):
  range: Range
  effects: Effect


@functools.cache
def lookup(key: str, job: str = "captioning") -> Key:
  """Returns a config key's allowed values and `Effect` flags."""
  if key.startswith("parser."):
    # A trained parser checks these keys for edits itself, so its captioner need not.
    row = lookup(key.removeprefix("parser."), "parsing")
    return Key(row.range, row.effects & ~(_SEALED | _FIXED) | Effect.INHERITED)
  name = f"model.{key.rpartition('.')[2]}" if key.startswith("model.") else key
  for spelling in (f"parser.{name}", name) if job == "parsing" else (name,):
    for patterns, values, effects in _KEYS:
      if any(fnmatch.fnmatchcase(spelling, x) for x in patterns.split()):
        return Key(values, effects)
  raise UserError(f"{key} is not a config key.")


def having(effect: Effect, keys: Iterable[str], job: str = "captioning") -> list[str]:
  """Returns the config keys in `keys` that carry the flag `effect`."""
  return [key for key in keys if effect & lookup(key, job).effects]


def lacking(effect: Effect, keys: Iterable[str], job: str = "captioning") -> list[str]:
  return [key for key in keys if not effect & lookup(key, job).effects]


def check(values: Mapping[str, object], defaults: Mapping[str, object]) -> None:
  """Raises on invalid config values. Arguments of user-defined classes are skipped."""
  for key, value in values.items():
    if _is_ours(key, values):
      row = lookup(key, str(values["job"]))
      is_optional = key.endswith("encoder") or defaults.get(key, 0) is None
      if value is not None:
        _check_value(key, value, row.range)
      elif not (is_optional or _FITTED in row.effects):
        raise UserError(f"{key} needs a value.")
  if (held_out := values["data.val_fraction"] + values["data.test_fraction"]) >= 1:  # type: ignore[operator]
    raise UserError(
      f"data.val_fraction and data.test_fraction add up to {held_out:g}, which leaves "
      "nothing to train on. Lower them."
    )
  if values.get("data.download") and values["data.source"] != "coco":
    raise UserError(
      f"data.download gets COCO, but data.source is {values['data.source']}."
    )
  if values.get("regions.source") == values.get("graphs.source") == "none":
    raise UserError("regions.source and graphs.source are both none. Set one of them.")
  source, maker = values.get("graphs.source"), values.get("graphs.maker.target")
  if source not in ("auto", "none") and (source == "own") != bool(maker):
    raise UserError("graphs.source=own and graphs.maker.target go together. Set both.")


def _check_value(key: str, value: object, allowed: Range) -> None:
  if choices := [x for x in allowed if isinstance(x, str)]:
    check_choice(key, value, choices)
  if isinstance(value, bool) or not isinstance(value, int | float):
    return
  if not 0 <= value < float("inf"):
    raise UserError(f"{key} is {value}, but must be finite and not negative.")
  for bound in allowed:
    if isinstance(bound, Bound) and not bound.allows(value):
      raise UserError(f"{key} is {value}, but must be {bound.words}.")


def _is_ours(key: str, values: Mapping[str, object]) -> bool:
  """Tells whether `key` configures this package's code, rather than a user's class."""
  while key := key.rpartition(".")[0]:
    if (target := values.get(f"{key}.target")) is not None:
      return str(target).startswith("sgcap_jax.")
  return True
