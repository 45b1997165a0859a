"""The typed sections that a config is read into."""

import dataclasses

import pytest

from sgcap_jax import defaults, experiment
from sgcap_jax._pipeline.config.sections import CaptionerSettings, ParserSettings

PROPERTIES = (
  *("detects_regions", "runs_backbone", "computes_graphs", "retrieves_graphs"),
  *("parses_relations", "needs_parser_boxes"),
)


def keys_without_fields(values, section, prefix=""):
  """Yields the keys that a section lacks, and checks the values of all others."""
  fields = vars(section) | getattr(section, "stages", {})
  for name, value in values.items():
    if name not in fields:
      yield prefix + name
    elif dataclasses.is_dataclass(fields[name]):
      yield from keys_without_fields(value, fields[name], f"{prefix}{name}.")
    else:
      assert fields[name] == value, prefix + name


def test_a_captioners_key_has_a_field_unless_the_job_itself_reads_it():
  config = defaults.captioning()
  settings, values = CaptionerSettings.read(config), config.to_dict()
  sources = {key: values.pop(key) for key in vars(settings.sources) if key in values}
  assert set(keys_without_fields(sources, settings.sources)) == {"detector.quick"}
  assert set(keys_without_fields(values, settings)) == {
    *("job", "evaluate.show"),
    *("train.init_from", "train.accept_edited_code", "train.round_batch_size"),
  }


def test_a_parsers_key_has_a_field_unless_the_job_itself_reads_it():
  config = defaults.parsing()
  settings, values = ParserSettings.read(config), config.to_dict()
  assert set(keys_without_fields(values, settings)) == {
    "job",
    "train.accept_edited_code",
  }


def sources(regions, graphs, objects="auto"):
  config = defaults.captioning()
  config.regions.source = regions
  config.graphs.update(source=graphs, objects=objects)
  return experiment.Sources.of(config)


@pytest.mark.parametrize(
  ("names", "expected"),
  [
    (("files", "files"), ""),
    (("detr", "parser"), "detects_regions computes_graphs parses_relations"),
    (("grid", "spatial"), "runs_backbone computes_graphs"),
    (("files", "spatial", "parser"), "computes_graphs needs_parser_boxes"),
    (("files", "none", "parser"), ""),
    (("rpn", "none"), "runs_backbone needs_parser_boxes"),
    (("parser", "files"), "runs_backbone needs_parser_boxes"),
    (("none", "captions"), "runs_backbone retrieves_graphs"),
    (("files", "captions"), "retrieves_graphs"),
  ],
)
def test_the_public_sources_say_what_their_names_imply(names, expected):
  assert [x for x in PROPERTIES if getattr(sources(*names), x)] == expected.split()


@pytest.mark.parametrize(
  ("graphs", "objects", "expected"),
  [
    ("parser", "auto", [True, False]),
    ("spatial", "detr", [True, True]),
    ("parser", "parser", [False, False]),
    ("files", "detr", [False, False]),
  ],
)
def test_objects_are_detrs_unless_a_parser_finds_them(graphs, objects, expected):
  detects = sources("grid", graphs, objects).detects_objects
  assert [detects(parser_reads_pixels=x) for x in (False, True)] == expected
