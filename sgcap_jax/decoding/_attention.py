"""What a captioner looked at for each word of a caption."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array

from sgcap_jax.decoding._decoder import Decoder
from sgcap_jax.decoding._teacher import words_before
from sgcap_jax.structs import Regions, SceneGraph


def attention_weights(
  decoder: Decoder, regions: Regions | None, graph: SceneGraph | None, captions: Array
) -> dict[str, Array]:
  """Reads the [B, T] captions of B images, without dropout.

  Returns:
    By the name of each `models.Attention` that `step` calls, its [B, T, items] weights.
    A `TripleEncoder` adds `triple_relations`: [B, items] positions in the graph.
  """

  def run(method: str, *arguments: Any) -> tuple[Any, dict[str, Array]]:
    result, kept = decoder._apply(method, *arguments, mutable="intermediates")
    sown = traverse_util.flatten_dict(kept.get("intermediates", {}))
    found = {path[-2]: x[-1] for path, x in sown.items() if path[-1] == "weights"}
    found |= {
      path[-1]: x[-1] for path, x in sown.items() if path[-1] == "triple_relations"
    }
    return result, found

  def of_image(regions: Any, graph: Any, words: Array) -> dict[str, Array]:
    (memory, state), chosen = run("encode", regions, graph)

    def advance(state: Any, word: Array) -> Any:
      (state, _), weights = run("step", memory, state, run("embed", word)[0])
      return state, weights

    return chosen | jax.lax.scan(advance, state, words)[1]

  regions, graph = jax.tree.map(jnp.asarray, (regions, graph))
  return jax.vmap(of_image)(regions, graph, words_before(captions[:, None])[..., 0].T)
