"""Fetches an exported model from Hugging Face."""

import logging
import os
import re

from etils.epath import Path

from sgcap_jax._pipeline.runs import exports
from sgcap_jax._pipeline.runs.workdir import MANIFEST
from sgcap_jax._runtime import storage
from sgcap_jax.vision import _weights

_log = logging.getLogger(__name__)
_NAME = re.compile(r"(?P<owner>\w[\w-]*)/\w[\w.-]*(@(?P<revision>\S+))?")


def is_name(place: object) -> bool:
  """Whether it is `OWNER/MODEL[@REVISION]`, and no path.

  A missing path in `runs`, or in a folder that exists, is a slip and is not looked up.
  """
  if not (match := isinstance(place, str) and _NAME.fullmatch(place)):
    return False
  is_slip = match["owner"] == "runs" or os.path.exists(match["owner"])
  return not os.path.exists(match[0]) and bool(match["revision"] or not is_slip)


def locate(place: str | os.PathLike[str]) -> Path:
  """The folder that a user named, or the cached copy of the model of that name."""
  if not is_name(place):
    return storage.absolute(place)
  name, _, revision = str(place).partition("@")
  folder = _download(name, MANIFEST, revision or None).parent
  for file in exports.Export(folder).files():  # All of one commit, the folder's name.
    _download(name, file, folder.name)
  _log.info("%s is Hugging Face's %s@%s.", place, name, folder.name)
  return folder


def _download(name: str, file: str, revision: str | None) -> Path:
  subject = f"{name} is no folder here, and its {file} is not"
  return _weights.download(name, file, subject, revision)
