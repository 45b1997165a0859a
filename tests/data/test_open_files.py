"""Stores with more shards than a process may open at once."""

import subprocess
import sys

import jobs

# As on macOS, but with a lower limit. Two readers share it.
PROGRAM = """
import pathlib, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from sgcap_jax.data._store import builders

features = tfds.features.FeaturesDict({"image_id": tfds.features.Text()})
shards = [pathlib.Path(sys.argv[1], str(number)) for number in range(100)]
for shard in shards:
  writer = ArrayRecordWriter(str(shard), "group_size:1")
  writer.write(builders.serialize({"image_id": shard.name}, features))
  writer.close()
readers = [builders.RecordReader(shards, 1, features) for _ in range(2)]
print(*(one[row]["image_id"] for row in range(100) for one in readers))
"""


def test_more_shards_are_read_than_may_be_open(tmp_path):
  command = [sys.executable, "-c", PROGRAM, tmp_path]
  done = subprocess.run(command, cwd=jobs.ROOT, capture_output=True, text=True)
  assert done.stdout.split() == [str(row // 2) for row in range(200)], done.stderr
