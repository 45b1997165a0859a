"""The workloads, by name."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import captioning, coco, extraction, feeding, graphs, pretrained
from benchmarks.peer import Peer
from benchmarks.sizes import Sizes
from benchmarks.timing import Workload


@dataclasses.dataclass
class Catalogue:
  sizes: Sizes
  options: dict[str, Any]  # `dtype`, `skip_padding` and `unroll`
  peer: Callable[[str], Peer | None]  # by the name of its model
  folder: Path  # for stores
  with_transformers: bool = False  # as the peer of `vit_N`, `owl_N` and `vlm_*`

  def __getitem__(self, name: str) -> Workload:
    if name in graphs.CAPTIONERS:
      return graphs.captioner(name, self.sizes, self.options)
    kind = name.rstrip("_0123456789")
    number = int(name[len(kind) + 1 :] or self.sizes.stored_images)
    makers: dict[str, Callable[[], Workload]] = {
      "matmul": self._matmul,
      "xe": lambda: self._updown.cross_entropy(number),
      "scst": lambda: self._updown.self_critical(number),
      "coco_xe": lambda: self._coco.training("cross_entropy", number),
      "coco_scst": lambda: self._coco.training("self_critical", number),
      "coco_beam": lambda: self._coco.search(number),
      "beam": lambda: self._updown.beam(self.sizes.images),
      "transformer_xe": lambda: self._transformer.cross_entropy(number),
      "transformer_scst": lambda: self._transformer.self_critical(number),
      "transformer_beam": lambda: self._transformer.beam(number),
      "reward": lambda: self._updown.reward(),
      "input": lambda: feeding.workload(self.sizes, number, self.folder, False),
      "resident": lambda: feeding.workload(self.sizes, number, self.folder, True),
      "parser": graphs.parser,
      "grid": lambda: extraction.grid(number),
      "vit": lambda: extraction.vit(number, self.with_transformers),
      "owl": lambda: extraction.owl(number, self.with_transformers),
      "vlm_tower": lambda: self._pretrained.tower(number),
      "vlm_xe": lambda: self._pretrained.cross_entropy(number),
      "vlm_greedy": lambda: self._pretrained.greedy(number),
      "vlm_beam": lambda: self._pretrained.beam(number),
      "detr": lambda: extraction.detections(number, self.sizes.regions),
    }
    return makers[kind]()

  @functools.cached_property
  def _updown(self) -> captioning.CaptionerWorkloads:
    return self._beside_peer("updown")

  @functools.cached_property
  def _transformer(self) -> captioning.CaptionerWorkloads:
    return self._beside_peer("transformer")

  def _beside_peer(self, name: str) -> captioning.CaptionerWorkloads:
    return captioning.CaptionerWorkloads(
      name, self.sizes, self.options, self.peer(name)
    )

  @functools.cached_property
  def _coco(self) -> coco.CocoWorkloads:
    return coco.CocoWorkloads(self.sizes, self.options)

  @functools.cached_property
  def _pretrained(self) -> pretrained.PretrainedWorkloads:
    dtype = self.options["dtype"].name
    return pretrained.PretrainedWorkloads(dtype, self.with_transformers)

  def _matmul(self) -> Workload:
    """An accelerator needs a larger matmul than a CPU to reach its rate."""
    side = self.sizes.matrix * (1 if jax.default_backend() == "cpu" else 4)
    x = jax.random.normal(jax.random.key(0), (side, side), self.options["dtype"])
    product = jax.jit(jnp.matmul)
    return Workload(lambda: product(x, x), 1, lambda _: {"gflop": 2 * side**3 / 1e9})
