"""Runs per-device functions on all hosts' devices, over a batch or a whole split."""

import collections
import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import jax
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from sgcap_jax import _precision
from sgcap_jax._errors import check_choice
from sgcap_jax._pytrees import PyTree
from sgcap_jax._runtime import compiling, hardware, hosts, prefetching, terminal
from sgcap_jax._runtime.prefetching import grain

AXIS = "images"
# At most this many calls are queued on an accelerator. On CPUs the limit is one, since
# more would pile up scratch memory, and XLA's collectives could deadlock.
_QUEUED_CALLS = 8
Predict = Callable[[PyTree], PyTree]  # It maps a sharded batch to sharded results.


class Data(Protocol):
  """A data split that is read in batches, such as a `data.Dataset`.

  `rows` is the slice of each batch that the calling host reads.
  """

  def __len__(self) -> int: ...

  def shuffled(
    self, batch_size: int, seed: int, rows: slice
  ) -> grain.MapDataset[PyTree]:
    """Returns endless shuffled batches. Each depends only on `seed` and its index."""

  def in_order(self, batch_size: int, rows: slice) -> grain.MapDataset[PyTree]:
    """Returns batches that hold every example once, in order. The last is padded."""


class Mapped:
  """A compiled multi-device function. Calls are asynchronous, up to a queue limit."""

  def __init__(
    self, compiled: jax.stages.Wrapped, is_update: bool, parallel: "Parallel"
  ) -> None:
    self.lower = compiled.lower
    self._compiled = compiled
    self._is_update = is_update
    self._spans_hosts = parallel.spans_hosts
    self._most_queued = 1 if parallel.platform == "cpu" else _QUEUED_CALLS
    self._queued: collections.deque[PyTree] = collections.deque()
    self._compiling: list[concurrent.futures.Future[jax.stages.Compiled]] = []

  def compile_ahead(self, state: PyTree, constants: PyTree, batch: PyTree) -> None:
    """Starts to compile in the background, for a later call with such arguments."""
    self._compiling.append(compiling.in_background(self.lower(state, constants, batch)))

  def trace(self, *args: PyTree) -> jax.stages.Traced:
    """Traces the function, so that it can be lowered for another platform.

    Tracing is not available in `pmap` mode.
    """
    return self._compiled.trace(*args)

  def __call__(self, state: PyTree, constants: PyTree, batch: PyTree) -> PyTree:
    while self._compiling:  # If that failed, the call compiles again, and raises.
      concurrent.futures.wait([self._compiling.pop()])
    if self._spans_hosts and not self._queued:
      # A collective would time out while it waited for a host that still compiles.
      self.lower(state, constants, batch).compile()
      hosts.wait()
    if len(self._queued) == self._most_queued:
      jax.block_until_ready(self._queued.popleft())
    result = self._compiled(state, constants, batch)
    self._queued.append(result[1] if self._is_update else result)
    return result


class Parallel:
  """Data parallelism over the devices of all hosts.

  Args:
    mode: `shard_map` or `pmap`, which give the same results.
    devices: the devices to use, by default those of all hosts.

  Example:
    parallel = training.Parallel()
    double = parallel.map(lambda state, constants, x: 2 * x, is_update=False)
    double(None, None, parallel.shard(np.arange(2 * len(parallel.devices))))
  """

  axis = AXIS

  def __init__(
    self, mode: str = "shard_map", devices: Sequence[jax.Device] = ()
  ) -> None:
    check_choice("train.parallel", mode, ("shard_map", "pmap"))
    self._mode = mode
    self.devices = sorted(devices or jax.devices(), key=lambda d: d.process_index)
    # Ask the devices' backend, as a host's index may differ between TPU and CPU.
    this_host = self.devices[0].client.process_index()
    self.own_devices = [d for d in self.devices if d.process_index == this_host]
    self.platform = self.devices[0].platform
    self.spans_hosts = self.own_devices != self.devices
    if self.spans_hosts:
      hosts.check_joined()
    # `pmap` takes and returns only this host's part of each array.
    self._mesh = mesh_of(self.own_devices if mode == "pmap" else self.devices)
    self.replicated = NamedSharding(self._mesh, PartitionSpec())
    self.sharded = NamedSharding(self._mesh, PartitionSpec(AXIS))

  @property
  def compiles_ahead(self) -> bool:
    """Whether programs may be compiled while others run.

    An accelerator's compiler times kernels on the device, together with other hosts.
    """
    return self.platform == "cpu" and not self.spans_hosts

  def own_rows(self, batch_size: int) -> slice:
    """Returns the slice of each global batch that this host reads.

    If the batch does not split evenly, the last devices get fewer examples or none. A
    host that gets none still reads the last example, as padding.
    """
    rows = self._rows_per_device(batch_size)
    start = self.devices.index(self.own_devices[0]) * rows
    stop = start + len(self.own_devices) * rows
    return slice(min(start, batch_size - 1), min(stop, batch_size))

  def _rows_per_device(self, batch_size: int) -> int:
    return -(-batch_size // len(self.devices))

  def replicate(self, tree: PyTree) -> PyTree:
    """Copies arrays to every device. Every host must pass the same values."""
    return jax.tree.map(functools.partial(_place, self.replicated), tree)

  def as_replicated(self, tree: PyTree) -> PyTree:
    """Returns the shapes of what `replicate` would return, and copies nothing."""

    def placed(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
      return x.update(sharding=self.replicated)

    return jax.tree.map(placed, jax.eval_shape(lambda x: x, tree))

  def shard(self, batch: PyTree, batch_size: int | None = None) -> PyTree:
    """Puts this host's rows on its devices, as [devices, B / devices, ...] arrays.

    If `batch_size` is no multiple of the device count, the last row is repeated to pad.
    """

    def place(x: np.ndarray) -> Array:
      if batch_size and batch_size % len(self.devices):
        rows = len(self.own_devices) * self._rows_per_device(batch_size)
        x = x[np.minimum(np.arange(rows), len(x) - 1)]
      return _place(self.sharded, x.reshape(len(self.own_devices), -1, *x.shape[1:]))

    return jax.tree.map(place, batch)

  def collect(self, sharded: PyTree) -> PyTree:
    """Gathers a sharded result, so that every host can read all of it."""
    if not self.spans_hosts:
      return sharded
    # Across hosts, JAX 0.10's `pmap` fails on a tree of three arrays, so gather each.
    return jax.tree.map(lambda x: self._gather(None, None, x)[1], sharded)

  @functools.cached_property
  def _gather(self) -> Mapped:
    def gather(state: None, constants: None, part: PyTree) -> PyTree:
      return None, jax.lax.all_gather(part, AXIS)

    return self.map(gather, is_update=True)

  def prefetch(
    self, batches: grain.MapDataset[PyTree], batch_size: int | None = None
  ) -> Iterator[PyTree]:
    """Reads batches and calls `shard` on them, in the background."""
    return prefetching.in_background(batches.map(lambda x: self.shard(x, batch_size)))

  def map(self, function: Callable[..., PyTree], *, is_update: bool) -> Mapped:
    """Compiles `function(state, constants, batch)`, of which only the batch is sharded.

    With `is_update`, `function` returns the same (state, metrics) on every device, and
    the old state's buffers are donated. Otherwise its results are sharded like a batch.
    """

    @functools.wraps(function)
    def exact(*args: PyTree) -> PyTree:
      with _precision.exact_matmuls():
        return function(*args)

    return Mapped(self._compile(exact, is_update), is_update, self)

  def _compile(self, function: Callable[..., PyTree], is_update: bool) -> PyTree:
    donated = (0,) if is_update else ()
    if self._mode == "pmap":
      return jax.pmap(
        function,
        AXIS,
        in_axes=(None, None, 0),
        out_axes=None if is_update else 0,
        devices=self.devices,
        donate_argnums=donated,
      )

    def per_device(state: PyTree, constants: PyTree, batch: PyTree) -> PyTree:
      result = function(state, constants, jax.tree.map(lambda x: x[0], batch))
      return result if is_update else jax.tree.map(lambda x: x[None], result)

    shared, split = PartitionSpec(), PartitionSpec(AXIS)
    # With check_vma, autodiff would sum the gradients over devices a second time.
    mapped = jax.shard_map(
      per_device,
      mesh=self._mesh,
      in_specs=(shared, shared, split),
      out_specs=shared if is_update else split,
      check_vma=False,
    )
    return jax.jit(mapped, donate_argnums=donated)


def mesh_of(devices: Sequence[jax.Device]) -> Mesh:
  """Returns a mesh whose one axis, `AXIS`, runs over the devices."""
  return Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,))


def _place(sharding: NamedSharding, x: PyTree) -> Array:
  """Works like `jax.device_put`, but skips its check that all hosts' values match."""
  if sharding.is_fully_addressable or not getattr(x, "is_fully_addressable", True):
    return jax.device_put(x, sharding)
  if isinstance(x, Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
    return jax.random.wrap_key_data(_place(sharding, jax.random.key_data(x)))
  return jax.make_array_from_process_local_data(sharding, np.asarray(x))


def even_size(parallel: Parallel, examples: int, most: int) -> int:
  """Returns the batch size that covers `examples` with the least padding.

  It divides among the devices, and takes no more batches than a size of `most` would.
  """
  devices, batches = len(parallel.devices), -(-examples // most)
  return devices * -(-examples // (batches * devices))


def predictions(
  parallel: Parallel, predict: Predict, data: Data, batch_size: int, like: int = 0
) -> Iterator[PyTree]:
  """Runs `predict` over `data`, and yields each batch's results on every host.

  The batches are sized for `like` examples if that is within a factor of two, so that
  splits of different sizes can share one compiled program.
  """
  is_near = len(data) / 2 <= like <= 2 * len(data)
  size = even_size(parallel, like if is_near else len(data), batch_size)
  batches = data.in_order(size, parallel.own_rows(size))

  def without_padding(start: int, sharded: jax.Array) -> np.ndarray:
    return np.asarray(sharded).reshape(size, *sharded.shape[2:])[: len(data) - start]

  # Start the next batch before reading a result, so that the devices are not idle.
  collected = (parallel.collect(predict(x)) for x in parallel.prefetch(batches))
  results = itertools.pairwise(itertools.chain(collected, [None]))
  with (
    hardware.if_out_of_memory("Lower evaluate.batch_size."),
    terminal.progress_bar("predicting", len(batches), "batch", leave=False) as bar,
  ):
    for number, (result, _) in enumerate(results):
      yield jax.tree.map(functools.partial(without_padding, number * size), result)
      bar.update()


def predict_all(
  parallel: Parallel, predict: Predict, data: Data, batch_size: int, like: int = 0
) -> PyTree:
  """Runs `predict` over all batches of `data`, and concatenates the results."""
  parts = predictions(parallel, predict, data, batch_size, like)
  return jax.tree.map(lambda *rows: np.concatenate(rows), *parts)
