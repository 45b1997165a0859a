"""Hugging Face's file downloads, on loopback."""

import contextlib
import hashlib
import http.server
import re
import threading

from huggingface_hub import constants

_RESOLVE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


@contextlib.contextmanager
def serving(models, branches):
  """Serves each model's folder for each commit. Yields the address and the requests."""
  requests = []

  class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
      requests.append(self.path)
      match = _RESOLVE.fullmatch(self.path)
      commit = match and branches.get(match[2], match[2])
      if not match or (commits := models.get(match[1])) is None:
        return self.refuse("RepoNotFound")
      if commit not in commits:
        return self.refuse("RevisionNotFound")
      if not (file := commits[commit] / match[3]).is_file():
        return self.refuse("EntryNotFound")
      body = file.read_bytes()
      self.send_response(200)
      self.send_header("X-Repo-Commit", commit)
      self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
      self.send_header("Content-Length", str(len(body)))
      self.end_headers()
      return body

    def do_GET(self):
      self.wfile.write(self.do_HEAD() or b"")

    def refuse(self, code):
      self.send_response(404)
      self.send_header("X-Error-Code", code)
      self.send_header("Content-Length", "0")
      self.end_headers()

    def log_message(self, *_):
      pass

  with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
      yield f"http://127.0.0.1:{server.server_port}", requests
    finally:
      server.shutdown()


def direct_client(monkeypatch, url, cache):
  """Points Hugging Face's client at a stand-in, with a cache of its own."""
  template = url + "/{repo_id}/resolve/{revision}/{filename}"
  monkeypatch.setattr(constants, "ENDPOINT", url)
  monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
  monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
  monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
  monkeypatch.setenv("HF_TOKEN", "for the stand-in")
