"""Times a config's training steps and beam search on its own data.

  python tools/benchmark.py --config=configs/demo.py [--steps=20] [--config.KEY=VALUE]

Prints one JSON object. Batches wait on the devices, so input is not timed. Sampling
and search are as quick as the captions are short: for realistic lengths, start from
trained weights with --config.train.init_from=WORKDIR.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from sgcap_jax._pipeline import configs, evaluate, training, transfer
from sgcap_jax._pipeline.assembly import Assembly
from sgcap_jax._pipeline.lexicon import Lexicon
from sgcap_jax._pipeline.prepare import prepare
from sgcap_jax._pipeline.workdir import STAGES
from sgcap_jax._training import optimizers
from sgcap_jax._training.parallel import Parallel
from sgcap_jax._training.state import TrainState
from sgcap_jax._training.step import make_step

ROUNDS = 3


def measure(call: Callable[[Any], Any], batches: Sequence[Any], size: int) -> Any:
  """The median of a few passes over the batches, after one call that compiles."""
  start = time.perf_counter()
  jax.block_until_ready(call(batches[0]))
  first_call, passes = time.perf_counter() - start, []
  for _ in range(ROUNDS):
    start = time.perf_counter()
    jax.block_until_ready([call(batch) for batch in batches])
    passes.append((time.perf_counter() - start) / len(batches))
  seconds = statistics.median(passes)
  return {
    "ms": round(1000 * seconds, 1),
    "images_per_s": round(size / seconds, 1),
    "first_call_s": round(first_call, 1),
  }


def time_stage(
  assembly: Assembly, stage: str, params: Any, parallel: Parallel, steps: int
) -> Any:
  config, task, data = assembly.config, assembly.task(stage), assembly.batches("train")
  optimizer = optimizers.make_optimizer(**config.train.optimizer)
  plan, size = training.plan_of(config, stage, len(data)), config.train.batch_size
  step = make_step(task, optimizer, plan, config.train.accumulate)
  update = parallel.map(step, is_update=True)
  state = parallel.replicate(TrainState.create(params, optimizer, stage=0))
  constants = parallel.replicate((jax.random.key(config.seed), task.constants))

  def call(batch: Any) -> Any:
    nonlocal state
    state, metrics = update(state, constants, batch)
    return metrics

  batches = list(parallel.prefetch(data.shuffled(size, config.seed)[:steps]))
  return measure(call, batches, size)


def time_search(assembly: Assembly, params: Any, parallel: Parallel) -> Any:
  size = assembly.config.evaluate.batch_size
  params = parallel.replicate(params)
  search = evaluate.make_search(assembly.config, assembly.captioning, params, parallel)
  batches = list(parallel.prefetch(assembly.batches("val").in_order(size)[:4]))
  return measure(search, batches, size)


def main() -> None:
  parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawTextHelpFormatter
  )
  parser.add_argument("--config", required=True)
  parser.add_argument("--steps", type=int, default=20, help="batches in a pass")
  arguments, overrides = parser.parse_known_args()
  config = configs.override(configs.from_file(arguments.config), overrides)
  prepared, parallel = prepare(config), Parallel(config.train.parallel)
  lexicon = Lexicon.fit(prepared.splits["train"], config)
  assembly = Assembly(config, prepared, lexicon)
  params = jax.device_get(transfer.first_params(assembly, parallel.replicated))
  report = {
    "devices": f"{len(parallel.devices)} x {parallel.devices[0].device_kind}",
    "jax": jax.__version__,
    "dtype": str(assembly.captioning.dtype),
    "skip_padding": assembly.captioning.skip_padding,
    "words": len(lexicon.words),
    "parameters": sum(x.size for x in jax.tree.leaves(params)),
  }
  for stage in STAGES:
    report[stage] = time_stage(assembly, stage, params, parallel, arguments.steps)
  report[config.decode.method] = time_search(assembly, params, parallel)
  print(json.dumps(report))


if __name__ == "__main__":
  main()
