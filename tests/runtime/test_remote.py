"""A run with everything in `gs://`, against an emulator of that service on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
import urllib.parse
import urllib.request

import jobs
import pytest
import runs
from PIL import Image

from sgcap_jax.data._datasets import scenes

pytest.importorskip("gcp_storage_emulator")
SERVER = """
import sys
from gcp_storage_emulator import server
from gcp_storage_emulator.handlers import objects

def download(request, response, storage, plain=objects.download):
  plain(request, response, storage)
  if response.status < 300:  # The real service sends this, and TensorStore needs it.
    found = storage.get_file_obj("bucket", request.params["object_id"])
    response["x-goog-generation"] = found["generation"]

for _, by_method in server.HANDLERS:
  by_method |= {m: download for m, x in by_method.items() if x is objects.download}
objects.download = download
port = int(sys.argv[1])
server.create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket").start()
sys.stdin.read()
"""
SETTINGS = jobs.LIGHT | {"data.source": "coco", "train.checkpoint_every": 8}


class Bucket:
  def __init__(self, port, home):
    self.url = f"http://127.0.0.1:{port}"
    # No client may look for credentials, or for any server but this one.
    self.env = {
      "STORAGE_EMULATOR_HOST": self.url,
      "TENSORSTORE_GCS_HTTP_URL": self.url,
      "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
      "GOOGLE_APPLICATION_CREDENTIALS": home / "no credentials",
      "GCE_METADATA_HOST": f"127.0.0.1:{port}",
      "GCE_METADATA_ROOT": f"127.0.0.1:{port}",
      "NO_GCE_CHECK": "true",
      "GCSFS_NO_TELEMETRY": "1",
      "FSSPEC_GCS": '{"token": "anon"}',
      "XDG_CACHE_HOME": home / "cache",
      "no_proxy": "127.0.0.1",
    }

  def request(self, path, data=None):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    kind = {"Content-Type": "application/octet-stream"} if data else {}
    with direct.open(urllib.request.Request(self.url + path, data, kind)) as answer:
      return answer.read()

  def put(self, name, data):
    name = urllib.parse.quote(name, safe="")
    self.request(f"/upload/storage/v1/b/bucket/o?uploadType=media&name={name}", data)

  def get(self, name):
    name = urllib.parse.quote(name, safe="")
    return self.request(f"/download/storage/v1/b/bucket/o/{name}?alt=media")

  def names(self):
    return [
      x["name"] for x in json.loads(self.request("/storage/v1/b/bucket/o"))["items"]
    ]


@pytest.fixture
def bucket(tmp_path):
  port = jobs.free_port()
  command = [sys.executable, "-c", SERVER, str(port)]
  with subprocess.Popen(command, stdin=subprocess.PIPE) as server:
    bucket = Bucket(port, tmp_path)
    while server.poll() is None:
      try:
        bucket.request("/storage/v1/b/bucket")
        break
      except OSError:
        time.sleep(0.1)
    yield bucket
    server.kill()


@pytest.mark.usefixtures("lengthy")
def test_a_run_in_a_bucket_is_killed_resumed_and_the_same_as_on_disk(bucket, tmp_path):
  root = scenes.write(tmp_path, 70, 0)
  for file in filter(lambda x: x.is_file(), root.glob("*/*")):
    bucket.put(f"coco/{file.parent.name}/{file.name}", file.read_bytes())
  for name in ("scene_graphs.json", "image_data.json"):
    bucket.put(f"coco/{name}", (root / name).read_bytes())
  local = SETTINGS | {"data.root": root, "data.dir": tmp_path / "data"}
  expected = jobs.run(runs.command(tmp_path / "run", local), devices=2).scores()
  shutil.rmtree(root)

  places = {"data.root": "gs://bucket/coco", "data.dir": "gs://bucket/data"}
  arguments = runs.command("gs://bucket/run", SETTINGS | places)
  stop = jobs.fault(jobs.STEP, "SIGTERM", call=3)
  for host in jobs.run_two(arguments, devices=1, faults=[(), [stop]], env=bucket.env):
    assert host.status == 143, host.err
  kill = jobs.fault(
    "_runtime.checkpoints:ocp.Checkpointer.save", "SIGKILL", 0.1, call=2
  )
  assert jobs.run(arguments, devices=2, faults=[kill], env=bucket.env).status == -9
  last = jobs.run(arguments, devices=2, env=bucket.env)
  assert last.scores() == expected and "resuming after" in last.err
  logs = bucket.get("run/metrics.jsonl"), (tmp_path / "run/metrics.jsonl").read_bytes()
  remote, on_disk = ([*map(json.loads, log.splitlines())] for log in logs)
  for ours, theirs in zip(remote, on_disk, strict=True):
    assert ours.pop("stage") == theirs.pop("stage")
    assert ours == pytest.approx(theirs, rel=1e-4)  # Two hosts round otherwise.
  stored = {name.split("/")[3] for name in bucket.names() if "/checkpoints/" in name}
  assert stored - {""} == {x.name for x in tmp_path.glob("run/checkpoints/*/*")}

  Image.new("RGB", (96, 96), "teal").save(other := tmp_path / "other.png")
  bucket.put("coco/images/000001.png", other.read_bytes())
  flags = runs.flags(runs.TINY | SETTINGS | places | {"graphs.source": "files"})
  prepared = jobs.run(["prepare", "--config=configs/demo.py", *flags], env=bucket.env)
  assert prepared.status == 0 and "changed: 000001.png" in prepared.err
  assert any(name.startswith("data/sgcap_graphs/") for name in bucket.names())


def test_inputs_are_read_where_tensorflow_is_installed(bucket, tmp_path):
  """The stand-in for TensorFlow fails on import, so etils must not use it."""
  (tmp_path / "tensorflow.py").write_text("raise RuntimeError('TensorFlow was used')")
  bucket.put("file", b"abc")
  program = (
    "from etils.epath import Path; from sgcap_jax.data._store import digests;"
    "path = Path('gs://bucket/file');"
    "print(path.exists(), *digests.of_files([path], None))"
  )
  env = bucket.env | {"PYTHONPATH": f"{tmp_path}:{jobs.ROOT}"}
  env = os.environ | {name: str(value) for name, value in env.items()}
  del env["EPATH_USE_TF"]
  printed = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
  assert printed.split() == ["True", hashlib.sha256(b"abc").hexdigest()[:24]]
