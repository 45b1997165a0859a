"""Decoding and training work without the package behind `skip_padding`."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
import sys
sys.path.append("tests")
sys.modules["sgcap_jax.decoding._skip_padding"] = None  # Importing it now fails.

import flax.linen as nn
import jax
import numpy as np
import samples

del nn.intercept_methods
from sgcap_jax import decoding, tasks
from sgcap_jax.structs import Batch

key, caption = jax.random.key(0), [4, decoding.EOS, decoding.PAD]
batch = Batch(np.arange(3), *samples.inputs("", 0), np.tile(caption, (3, 1, 1)))
rows = np.zeros((3, 5, 5), np.float32)
rows[0, :, 4] = rows[1, :, decoding.EOS] = 30  # It is sure of that caption.


def everything(captioning, params):
  decoder, encoding = encoded = captioning.encode(params, None, batch)
  assert decoder.precompute(5) is None
  keys = tasks.example_keys(key, batch.index)
  found = [
    decoding.greedy(*encoded, max_length=3),
    decoding.sample(*encoded, keys, max_length=3)[:, 0],
    decoding.beam_search(*encoded, max_length=3, beam_size=2)[0],
  ]
  both = (
    tasks.CrossEntropy(captioning, scheduled_sampling=0.5),
    tasks.SelfCritical(captioning, lambda x, _: x.sum(-1), baseline="greedy"),
  )

  def loss(params):
    return sum(x.loss(params, x.constants, batch, key, 99)["loss"].total for x in both)

  return found, jax.value_and_grad(loss)(params)


def run(**options):
  captioning = tasks.Captioning(samples.Table(5, 3), **options)
  return jax.jit(lambda params: everything(captioning, params))({"rows": rows})


for options in [{}, dict(skip_padding=True, dtype="bfloat16", unroll=True)]:
  found, (loss, gradients) = run(**options)
  assert np.all(np.array(found) == caption)
  assert abs(loss) < 1e-6 and abs(gradients["rows"]).max() < 1e-6

try:
  run(skip_padding=True)
except ImportError:
  print("only skip_padding needs it")
"""


def test_the_plain_path_needs_neither_that_package_nor_an_interceptor():
  result = subprocess.run(
    [sys.executable, "-c", PROGRAM],
    cwd=Path(__file__).parents[2],
    capture_output=True,
    text=True,
  )
  assert result.stdout == "only skip_padding needs it\n", result.stderr
