"""Fetches the jars that SPICE needs beside pycocoevalcap's, about 380 MB, with Maven.

  python tools/fetch_spice.py [FOLDER]

By default they go to the cache in which `sgcap` looks for them.
"""

import argparse
import pathlib
import shutil
import subprocess
import sys
import tempfile

from sgcap_jax.metrics import _spice


def fetch(folder: pathlib.Path) -> None:
  """A jar takes its place only once it is whole, and matches its checksum."""
  for jar in _spice.missing(folder):
    if not (maven := shutil.which("mvn")):
      lacking = "\n  ".join(_spice.missing(folder))
      sys.exit(f"Install Maven, or put these in {folder} by other means:\n  {lacking}")
    print(f"Fetching {jar}", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
      command = [maven, "--batch-mode", "--quiet", "--strict-checksums"]
      command += ["dependency:copy", f"-Dartifact={jar}", "-DoutputDirectory=."]
      if subprocess.run(command, cwd=scratch, stdout=sys.stderr).returncode:
        sys.exit(f"Maven could not fetch {jar}.")
      name = _spice.file_name(jar)
      pathlib.Path(scratch, name).replace(folder / name)


def main() -> None:
  parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
  )
  parser.add_argument(
    "folder", nargs="?", type=pathlib.Path, default=_spice.default_folder()
  )
  fetch(folder := parser.parse_args().folder.expanduser().resolve())
  print(folder)


if __name__ == "__main__":
  main()
