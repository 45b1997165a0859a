"""Batches from examples in memory, and readers of users' captions and scene graphs."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
  from sgcap_jax._text.focus import FocusWords as FocusWords
  from sgcap_jax._text.tuples import caption_tuples as caption_tuples
  from sgcap_jax._text.vocabulary import Vocabulary as Vocabulary
  from sgcap_jax.data._batches.dataset import Dataset as Dataset
  from sgcap_jax.data._batches.random_batches import random_batch as random_batch
  from sgcap_jax.data._graph_source import GraphSource as GraphSource
  from sgcap_jax.data._readers import read_captions as read_captions
  from sgcap_jax.data._readers import read_graphs as read_graphs
  from sgcap_jax.data._records import Example as Example
  from sgcap_jax.data._records import Graph as Graph

# Names are imported lazily. This file runs whenever any submodule is imported, and most
# submodules need neither Grain nor the libraries that read the file formats.
_MODULES = {
  "Dataset": "data._batches.dataset",
  "Example": "data._records",
  "FocusWords": "_text.focus",
  "Graph": "data._records",
  "GraphSource": "data._graph_source",
  "Vocabulary": "_text.vocabulary",
  "caption_tuples": "_text.tuples",
  "random_batch": "data._batches.random_batches",
  "read_captions": "data._readers",
  "read_graphs": "data._readers",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
  if name not in _MODULES:
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
  return getattr(importlib.import_module(f"sgcap_jax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
  return __all__
