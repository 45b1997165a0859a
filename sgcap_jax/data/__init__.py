"""Batches from examples in memory, and readers of users' captions and scene graphs."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
  from sgcap_jax._text.focus import FocusWords
  from sgcap_jax._text.tuples import caption_tuples
  from sgcap_jax._text.vocabulary import Vocabulary
  from sgcap_jax.data._batches.dataset import Dataset
  from sgcap_jax.data._batches.random_batches import random_batch
  from sgcap_jax.data._example import Example
  from sgcap_jax.data._readers import read_captions, read_graphs
  from sgcap_jax.data._records import Graph

__all__ = [
  "Dataset",
  "Example",
  "FocusWords",
  "Graph",
  "Vocabulary",
  "caption_tuples",
  "random_batch",
  "read_captions",
  "read_graphs",
]

# Imported at first use: every private module of this package runs this file first, and
# most need neither Grain nor the libraries of the file formats.
_MODULES = {
  "Dataset": "data._batches.dataset",
  "Example": "data._example",
  "FocusWords": "_text.focus",
  "Graph": "data._records",
  "Vocabulary": "_text.vocabulary",
  "caption_tuples": "_text.tuples",
  "random_batch": "data._batches.random_batches",
  "read_captions": "data._readers",
  "read_graphs": "data._readers",
}


def __getattr__(name: str) -> object:
  if name not in _MODULES:
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
  return getattr(importlib.import_module(f"sgcap_jax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
  return __all__
