"""Runs a function of one image on many, with few compilations."""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.sharding import NamedSharding, PartitionSpec

from sgcap_jax import _jaxprs
from sgcap_jax._errors import check_choice
from sgcap_jax._pytrees import PyTree
from sgcap_jax._runtime import hardware
from sgcap_jax._runtime.parallel import AXIS, mesh_of

_MEMORY_SHARE = 0.4  # A batch may take this share of a device's memory.
_LIVE_ARRAYS = 4  # An image's scratch space is about this many times its largest array.
_MOST_IMAGES = 64  # A batch has no more, since a larger one needs more padding.
_CPU_MEMORY, _MOST_ON_A_CPU = 40 * 2**20, 8  # A CPU's batch should stay in its caches.
_Numbered = list[tuple[int, PyTree]]  # inputs of one shape, with their positions


class PerImage:
  """Compiles `function(constants, inputs)` once for each shape of the inputs.

  Batches are spread over this host's devices, and are as large as their memory allows.
  A CPU takes one image at a time, unless the network is so small that calls dominate.

  Example:
    extract = vision.PerImage(vision.grid_regions, vision.load_backbone("tiny"))
    (features, boxes, mask, whole), *_ = extract([np.zeros((32, 32, 3), np.uint8)])
  """

  def __init__(
    self, function: Callable[[PyTree, PyTree], PyTree], constants: PyTree
  ) -> None:
    def batched(constants: PyTree, inputs: PyTree) -> PyTree:
      # Stored features do not record a precision, so the user's setting is overridden.
      with jax.default_matmul_precision("highest"):
        return jax.vmap(function, in_axes=(None, 0))(constants, inputs)

    @functools.cache
    def program(*devices: jax.Device) -> jax.stages.Wrapped:
      mesh, split = mesh_of(devices), PartitionSpec(AXIS)
      specs = PartitionSpec(), split
      shard = jax.shard_map(mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
      return jax.jit(shard(batched))

    @functools.cache
    def placed(*devices: jax.Device) -> PyTree:
      return jax.device_put(constants, NamedSharding(mesh_of(devices), PartitionSpec()))

    self._function, self._constants = function, constants
    self._program, self._placed = program, placed
    self._sizes: dict[PyTree, int] = {}

  def __call__(self, inputs: Iterable[PyTree]) -> Iterator[PyTree]:
    """Yields the results in order, reading one batch behind so that no device waits."""
    results, wanted = {}, 0
    started = itertools.chain(self._start_batches(iter(inputs)), [([], None)])
    for (batch, on_devices), _ in itertools.pairwise(started):
      outputs = jax.device_get(on_devices)
      for row, (position, _) in enumerate(batch):
        results[position] = jax.tree.map(operator.itemgetter(row), outputs)
      while wanted in results:
        yield results.pop(wanted)
        wanted += 1

  def images_per_device(self, one: PyTree, memory: int | None) -> int:
    """Returns how many inputs like `one` fit in `memory` bytes, as a power of two.

    A CPU's `memory` is None.
    """
    most = _MOST_IMAGES if memory else _MOST_ON_A_CPU
    traced = jax.make_jaxpr(self._function)(self._constants, one)
    needed = _LIVE_ARRAYS * _largest_array(traced.jaxpr)
    fitting = _MEMORY_SHARE * (memory or _CPU_MEMORY) / needed
    return 2 ** int(np.log2(np.clip(fitting, 1, most)))

  def trace(
    self, one: PyTree, device: jax.Device, memory: int | None
  ) -> jax.stages.Traced:
    """Traces the program for one device's batch of inputs like `one`."""
    rows, mesh = self.images_per_device(one, memory), mesh_of([device])

    def shapes(tree: PyTree, rows: tuple[int, ...], *spec: str) -> PyTree:
      place = NamedSharding(mesh, PartitionSpec(*spec))
      return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((*rows, *x.shape), x.dtype, sharding=place), tree
      )

    arguments = shapes(self._constants, ()), shapes(one, (rows,), AXIS)
    return self._program(device).trace(*arguments)

  def _start_batches(
    self, inputs: Iterator[PyTree]
  ) -> Iterator[tuple[_Numbered, PyTree]]:
    """Groups the inputs by shape, and starts each batch as soon as it is full."""
    devices, sizes = jax.local_devices(), self._sizes
    first = list(itertools.islice(inputs, 2))
    if len(first) == 1:  # A lone input is computed once, and not as a padded batch.
      yield self._start([(0, first[0])], 1, devices[:1])
      return
    waiting: dict[PyTree, _Numbered] = collections.defaultdict(list)
    for position, one in enumerate(itertools.chain(first, inputs)):
      shape = tuple(map(np.shape, jax.tree.leaves(one)))
      if shape not in sizes:
        memory = hardware.memory_limit(devices[0])
        most = max(1, _MOST_IMAGES // len(devices))
        sizes[shape] = len(devices) * min(most, self.images_per_device(one, memory))
      waiting[shape].append((position, one))
      if len(waiting[shape]) == sizes[shape]:
        yield self._start(waiting.pop(shape), sizes[shape], devices)
    for shape, batch in waiting.items():
      yield self._start(batch, sizes[shape], devices)

  def _start(
    self, batch: _Numbered, size: int, devices: Sequence[jax.Device]
  ) -> tuple[_Numbered, PyTree]:
    """Starts a batch, padded to `size`, since that costs less than compiling again."""
    rows = itertools.islice(itertools.cycle(one for _, one in batch), size)
    stacked = jax.tree.map(lambda *rows: np.stack(rows), *rows)
    return batch, self._program(*devices)(self._placed(*devices), stacked)


def with_matmuls_in(
  dtype: str, function: Callable[[PyTree, PyTree], PyTree], network: PyTree
) -> PerImage:
  """Makes a `PerImage` whose matmuls have operands in `dtype`, and float32 results.

  `auto` is bfloat16 where that is faster, and otherwise float32.
  """
  check_choice("dtype", dtype, ("auto", "float32", "bfloat16"))
  if dtype == "float32" or (dtype == "auto" and not hardware.multiplies_bfloat16()):
    return PerImage(function, network)

  def rounded(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.Array:
    return x.astype(jnp.bfloat16) if getattr(path[-1], "key", "") == "kernel" else x

  def in_bfloat16(network: PyTree, inputs: PyTree) -> PyTree:
    call = functools.partial(function, network, inputs)
    return _jaxprs.autocast(call, jnp.bfloat16, "exact_results")

  # The matmuls' weights are rounded now, so that this is not done for each image.
  return PerImage(in_bfloat16, jax.tree.map_with_path(rounded, network))


def _largest_array(jaxpr: Jaxpr) -> int:
  """Returns the bytes, at four an element, of the largest array that a jaxpr makes."""
  sizes = [4]
  for equation in jaxpr.eqns:
    sizes += [4 * getattr(x.aval, "size", 0) for x in equation.outvars]
    sizes += map(_largest_array, jaxprs_in_params(equation.params))
  return max(sizes)
