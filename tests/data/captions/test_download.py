"""Downloading COCO, from a server on this machine with tiny archives."""

import concurrent.futures
import contextlib
import gc
import hashlib
import http.server
import io
import logging
import os
import shutil
import signal
import socket
import threading
import types
import zipfile

import pytest
import writers
from etils.epath import Path

from sgcap_jax import UserError
from sgcap_jax._pipeline.config.sections import Sources
from sgcap_jax._pipeline.prepare.importing import Importer
from sgcap_jax._runtime import terminal
from sgcap_jax.data._datasets import download

CONTENTS = {
  "caption_datasets.zip": {"dataset_coco.json": b"{}", "dataset_flickr8k.json": b"[]"},
  "train2014.zip": {"train2014/a.jpg": b"first", "train2014/b.jpg": b"second"},
  "val2014.zip": {"val2014/c.jpg": b"third"},
}
SPLITS = {"dataset_coco.json": b"{}"}
EXPECTED = SPLITS | CONTENTS["train2014.zip"] | CONTENTS["val2014.zip"]


def zipped(files):
  with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
    for name, content in files.items():
      archive.writestr(zipfile.ZipInfo(name), content)
  return buffer.getvalue()


class Handler(http.server.BaseHTTPRequestHandler):
  def do_GET(self):
    name = self.path.removeprefix("/")
    self.server.asked.append(name)
    body, fault = zipped(CONTENTS[name]), self.server.faults.get(name)
    if fault == "once":
      fault = 503 if self.server.asked.count(name) == 1 else None
    if isinstance(fault, int):
      return self.send_error(fault)
    self.send_response(200)
    self.send_header("Content-Length", str(len(body)))
    self.end_headers()
    if fault in (None, "changed"):
      self.wfile.write(body[::-1] if fault else body)
      return
    self.wfile.write(body[:20])
    if fault == "ctrl-c":
      signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    if fault != "cut":
      with contextlib.suppress(ConnectionResetError):
        self.rfile.read()  # Until the client hangs up.
      self.server.hung_up.set()

  def log_message(self, *_):
    pass


def serve_from(monkeypatch, port):
  parts = []
  for name, file in download._ARCHIVES.items():
    body = zipped(CONTENTS[file])
    url, sha256 = f"http://127.0.0.1:{port}/{file}", hashlib.sha256(body).hexdigest()
    parts.append(download._Part(name, file, url, len(body), sha256))
  monkeypatch.setattr(download, "_parts", lambda: parts)


@pytest.fixture
def server(monkeypatch):
  """Also fails the test if any other host is looked up."""
  hosts, look_up = set(), socket.getaddrinfo

  def only_here(host, *args, **kwargs):
    hosts.add(host)
    assert host == "127.0.0.1"
    return look_up(host, *args, **kwargs)

  monkeypatch.setattr(socket, "getaddrinfo", only_here)
  monkeypatch.setenv("no_proxy", "127.0.0.1")
  monkeypatch.setattr(os, "sync", lambda: None)
  monkeypatch.setattr(download, "_RETRIES", 0)
  with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
    server.asked, server.faults, server.hung_up = [], {}, threading.Event()
    serve_from(monkeypatch, server.server_port)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
  assert hosts <= {"127.0.0.1"}


@pytest.fixture
def root(tmp_path):
  (folder := tmp_path / "my [coco]").mkdir()
  return folder


def get(root):
  assert download.coco(Path(root.parent / "unused"), Path(root)) == Path(root)
  return files(root)


def files(root):
  paths = (p for p in root.rglob("*") if p.is_file() and p.name != download._LOCK)
  return {str(path.relative_to(root)): path.read_bytes() for path in paths}


def free_space(monkeypatch, free):
  monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=free))


def test_the_config_key_asks_for_it(server, root):
  # No key is left to be chosen from the captions, whatever the processor.
  settings = {"graphs.source": "spatial", "train.focus": 0, "regions.dtype": "float32"}
  with pytest.raises(UserError, match="holds no captions"):
    Importer(Sources.of(writers.config_for(root, settings))).subset()
  assert server.asked == []
  found = Importer(
    Sources.of(writers.config_for(root, settings | {"data.download": True}))
  )
  assert found.caption_files.captions == [Path(root / "dataset_coco.json")]
  assert files(root) == EXPECTED


def test_tfds_ships_the_official_addresses():
  assert [(p.url, p.size, p.sha256) for p in download._parts()] == [
    (
      "https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip",
      36_745_453,
      "4cfd70132527b80933105e5829dc9034eaab9573482e2e680abbab6130244817",
    ),
    (
      "http://images.cocodataset.org/zips/train2014.zip",
      13_510_573_713,
      "ede4087e640bddba550e090eae701092534b554b42b05ac33f0300b984b31775",
    ),
    (
      "http://images.cocodataset.org/zips/val2014.zip",
      6_645_013_297,
      "fe9be816052049c34717e077d9e34aa60814a55679f804cd043e3cbee3b9fde0",
    ),
  ]


def test_only_the_needed_files_are_kept_and_fetched_once(server, tmp_path):
  for _ in range(2):
    folder = download.coco(Path(tmp_path), None)
    assert folder == Path(tmp_path, "downloads", "sgcap_coco")
    assert files(tmp_path / folder.relative_to(tmp_path)) == EXPECTED
    assert server.asked == list(CONTENTS)


def test_what_is_there_stays_and_an_empty_folder_is_filled(server, root):
  (root / "train2014").mkdir()
  (root / "val2014").mkdir()
  mine = {"train2014/mine.jpg": b"mine", "dataset_coco.json": b"edited"}
  for name, content in mine.items():
    (root / name).write_bytes(content)
  assert get(root) == mine | CONTENTS["val2014.zip"]
  assert server.asked == ["val2014.zip"]


def test_the_users_own_archive_is_checked_used_and_kept(server, root):
  body = zipped(CONTENTS["train2014.zip"])
  (root / "train2014.zip").write_bytes(body[:-1])
  with pytest.raises(UserError, match=r"train2014.zip has the wrong checksum.*Remove"):
    get(root)
  (root / "train2014.zip").write_bytes(body)
  assert get(root) == EXPECTED | {"train2014.zip": body}
  assert "train2014.zip" not in server.asked


@pytest.mark.parametrize(
  ("fault", "message"),
  [
    (404, "val2014.zip.*404"),
    (503, "val2014.zip.*503"),
    ("changed", "val2014.zip has the wrong checksum"),
    ("cut", "val2014.zip"),
    ("silent", "val2014.zip.*timed out"),
  ],
)
def test_the_same_call_finishes_after_a_fault(
  server, root, monkeypatch, fault, message
):
  server.faults["val2014.zip"] = fault
  with monkeypatch.context() as patch, pytest.raises(UserError, match=message):
    if fault == "silent":
      patch.setattr(download, "_SILENT_SECONDS", 1)
    get(root)
  assert files(root) == SPLITS | CONTENTS["train2014.zip"]
  server.faults.clear()
  assert get(root) == EXPECTED
  assert server.asked.count("train2014.zip") == 1


def test_no_photograph_is_fetched_if_the_splits_cannot_be(server, root):
  server.faults["caption_datasets.zip"] = 404
  with pytest.raises(UserError, match=r"caption_datasets\.zip.*404"):
    get(root)
  assert server.asked == ["caption_datasets.zip"]


def test_a_refused_connection_is_explained(server, root, monkeypatch):
  with socket.socket() as unheard:
    unheard.bind(("127.0.0.1", 0))
    serve_from(monkeypatch, unheard.getsockname()[1])
    with pytest.raises(
      UserError, match=r"cannot fetch .*caption_datasets.zip.*refused"
    ):
      get(root)


def test_ctrl_c_ends_the_transfer(server, root):
  server.faults["train2014.zip"] = "ctrl-c"
  with pytest.raises(KeyboardInterrupt), terminal.stopping_on_signals():
    get(root)
  gc.collect()  # The connection closes when pooch's response is freed.
  assert server.hung_up.wait(30)
  assert files(root) == SPLITS
  server.faults.clear()
  assert get(root) == EXPECTED


def interrupt_unpacking(root, monkeypatch):
  copy = shutil.copyfileobj

  def once(source, *args):
    copy(source, *args)
    if source.name.endswith(".jpg"):
      raise KeyboardInterrupt

  with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
    patch.setattr(shutil, "copyfileobj", once)
    get(root)
  assert not (root / "train2014").exists()


def test_interrupted_unpacking_goes_on_from_the_archive(server, root, monkeypatch):
  interrupt_unpacking(root, monkeypatch)
  assert get(root) == EXPECTED
  assert server.asked == list(CONTENTS)


def test_a_kept_archive_that_was_damaged_is_fetched_again(server, root, monkeypatch):
  interrupt_unpacking(root, monkeypatch)
  (archive,) = root.rglob("*.zip")
  archive.write_bytes(archive.read_bytes().replace(b"second", b"\0" * 6))
  assert get(root) == EXPECTED
  assert server.asked.count("train2014.zip") == 2


def test_what_a_killed_download_of_the_first_release_left_is_used(server, root):
  (scratch := root / ".download" / "train2014").mkdir(parents=True)
  kept = scratch / "images.cocodataset.org_zips_train20147eQIfmQL3bpVDgkOrnAQ.zip"
  kept.write_bytes(zipped(CONTENTS["train2014.zip"]))
  kept.with_suffix(".zip.INFO").write_text("{}")
  (half := scratch / "unpacked" / "train2014").mkdir(parents=True)
  (half / "a.jpg").write_bytes(b"fi")
  assert get(root) == EXPECTED
  assert "train2014.zip" not in server.asked


def test_a_passing_fault_is_retried(server, root, monkeypatch):
  monkeypatch.setattr(download, "_RETRIES", 1)
  server.faults["val2014.zip"] = "once"
  assert get(root) == EXPECTED
  assert server.asked.count("val2014.zip") == 2


def test_two_jobs_download_once(server, root):
  with concurrent.futures.ThreadPoolExecutor() as pool:
    assert list(pool.map(get, [root, root])) == [EXPECTED] * 2
  assert server.asked == list(CONTENTS)


def test_the_sizes_are_told_and_a_small_disk_is_refused(root, monkeypatch, caplog):
  monkeypatch.setattr(download, "_fetch", None)
  monkeypatch.setattr(download._log, "handlers", [caplog.handler])
  caplog.set_level(logging.INFO, download.__name__)
  free_space(monkeypatch, 25 * 10**9)
  with pytest.raises(UserError, match=r"needs 27.1 GB .* 25.0 GB is free"):
    get(root)
  assert "Downloading 20.2 GB" in caplog.text
  assert "caption_datasets.zip (37 MB)" in caplog.text


def test_places_that_cannot_hold_it_are_refused_before_any_request(server, root):
  with pytest.raises(UserError, match=r"Set data\.root to a local folder"):
    download.coco(Path("gs://bucket/data"), None)
  (root / "file").touch()
  with pytest.raises(UserError, match="cannot write"):
    get(root / "file")
  (root / "val2014").symlink_to(root / "unmounted")
  with pytest.raises(UserError, match="val2014 leads to no data"):
    get(root)
  assert not server.asked
