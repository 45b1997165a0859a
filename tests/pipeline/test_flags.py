"""Flags for the arguments of a `target`, whose types no default declares."""

import pytest

from sgcap_jax import UserError
from sgcap_jax._pipeline.config import configs


@pytest.mark.parametrize("key", ["model.own_graph", "model.one_sentence"])
def test_a_switch_that_is_unset_takes_a_flag(key):
  config = configs.from_file("configs/pretrained.py")
  for text, expected in (("True", True), ("false", False), ("0", False)):
    assert configs.override(config, {key: text})[key] is expected
  with pytest.raises(UserError, match="maybe"):
    configs.override(config, {key: "maybe"})


@pytest.mark.parametrize("old", [None, [1, 2]])
@pytest.mark.parametrize(
  ("text", "expected"), [("3", 3), ("0.5", 0.5), ("[4, 5]", [4, 5]), ("relu", "relu")]
)
def test_an_argument_of_ones_own_class_takes_a_literal(old, text, expected):
  config = configs.from_file("configs/demo.py")
  config.model = {"target": "mine:Model", "option": old}
  assert configs.override(config, {"model.option": text}).model.option == expected
