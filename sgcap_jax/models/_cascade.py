"""The cascaded-attention captioner of Wang, Beck and Cohn (2019)."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from sgcap_jax._errors import UserError, check_choice
from sgcap_jax.models._attention import Attention, Items, KeyedItems
from sgcap_jax.models._two_layer import TwoLayerCaptioner, TwoLayerMemory, TwoLayerState
from sgcap_jax.structs import Regions, SceneGraph


class CascadeCaptioner(TwoLayerCaptioner):
  """The cascaded-attention captioner of Wang et al. 2019 (section 2.3).

  It attends to the graph's [N + E, H + 4] nodes f_j, and with the result to the
  [R, D + 4] regions v_i. Both end in their boxes.

    h1_t = LSTM_1([h2_{t-1}; mean(v); mean(f); e(y_{t-1})])
    f_t  = Att({f_j}, h1_t)
    v_t  = Att({v_i}, [h1_t; f_t])
    h2_t = LSTM_2([h1_t; f_t; v_t])

  Attributes:
    vocab_size: V.
    hidden: width of the word embedding, both LSTMs and attention.
    dropout: the rate on the h2_t that is read out.
    variant: `i+g` is as above; `i` deletes the f terms and `g` the v terms.
    encoder: maps a graph to nodes; the paper's is `GatedGCN`.
  """

  variant: str = "i+g"
  encoder: nn.Module | None = None

  def setup(self) -> None:
    check_choice("model.variant", self.variant, ("i", "g", "i+g"))
    super().setup()
    self.attend_nodes = Attention(self.hidden, nn.relu)
    self.attend_regions = Attention(self.hidden, nn.relu)

  def encode(
    self, regions: Regions | None, graph: SceneGraph | None
  ) -> tuple[TwoLayerMemory, TwoLayerState]:
    means, items = [], {}
    if self.variant != "g":
      if regions is None:
        raise UserError(f"model.variant={self.variant} needs a regions.source.")
      with_boxes = jnp.concatenate([regions.features, regions.boxes], -1)  # [R, D + 4]
      v = Items(with_boxes, regions.mask)
      means.append(v.mean())
      items["regions"] = self.attend_regions.prepare(v)
    if self.variant != "i":
      if graph is None or self.encoder is None:
        raise UserError(
          f"model.variant={self.variant} needs a graphs.source and a model.encoder."
        )
      f = self.encoder(graph)
      means.append(f.mean())
      items["nodes"] = self.attend_nodes.prepare(f)
    return self.start(means, items)

  def contexts(self, items: dict[str, KeyedItems], h1: Array) -> list[Array]:
    """Returns f_t [H + 4] and v_t [D + 4], or the one that the variant has."""
    contexts = []
    if "nodes" in items:
      contexts.append(self.attend_nodes(items["nodes"], h1))
    if "regions" in items:
      query = jnp.concatenate([h1, *contexts])
      contexts.append(self.attend_regions(items["regions"], query))
    return contexts
