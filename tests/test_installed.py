"""The README and the guides work from a fresh install, outside the checkout.

Their commands run as written, on drawn scenes, except that each stage of training is
cut to two steps. Tiny networks are served under the names of the published ones.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jobs
import little_coco
import own_photos
import pytest
import random_networks
import runs
import safetensors.numpy
import tiny_smolvlm
from PIL import Image
from stand_ins import hub

ROOT = Path(__file__).parents[1]
PACKAGED = ("pyproject.toml", "requirements.txt", "README.md", "LICENSE")
COMMIT = "a" * 40
BRIEF_DEMO = {"data.scenes": 60, "train.max_steps": 2, "parser.train.max_steps": 2}
# It shortens the README's example, and leaves its text as it is.
PRELUDE = f"""
import functools, sgcap_jax.experiment as experiment
experiment.train = functools.partial(experiment.train, settings={BRIEF_DEMO})
"""


def blocks(page, language):
  text = (ROOT / page).read_text("utf-8")
  return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(page):
  """Lists a page's `sgcap` commands. Its others install packages."""
  lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
  return [line.partition("  #")[0] for line in lines if line.startswith("sgcap ")]


def uv(*arguments):
  subprocess.run([sys.executable, "-m", "uv", "-q", *arguments], check=True)


class Shell:
  """Runs commands in a folder, with a virtual environment activated."""

  def __init__(self, folder, venv):
    self.folder = folder
    unwanted = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "HF_HUB_OFFLINE")
    self.env = {key: x for key, x in os.environ.items() if key not in unwanted} | {
      "PATH": f"{venv}/bin:{os.environ['PATH']}",
      "TFDS_DATA_DIR": f"{folder}/data",
      "XDG_CACHE_HOME": f"{folder}/cache",
      "HF_HOME": f"{folder}/cache/huggingface",
      "HF_TOKEN": "for the stand-in",
    }

  def start(self, command):
    return subprocess.Popen(
      ["bash", "-c", f"exec {command}"],
      cwd=self.folder,
      env=self.env,
      stdout=subprocess.PIPE,
      stderr=subprocess.STDOUT,
      text=True,
    )

  def __call__(self, *commands):
    """Runs commands side by side, and returns what the first printed."""
    processes = [self.start(command) for command in commands]
    outputs = [process.communicate()[0] for process in processes]
    assert not any(process.returncode for process in processes), "".join(outputs)
    return outputs[0]

  def python(self, program):
    (self.folder / "example.py").write_text(program)
    return self("python example.py")


@pytest.fixture(
  scope="module", params=["wheel", pytest.param("git", marks=runs.exhaustive)]
)
def venv(request, tmp_path_factory, lengthy):
  """An environment with the package, from a wheel or from the last commit."""
  top, source = tmp_path_factory.mktemp("install"), f"git+file://{ROOT}"
  if request.param == "wheel":  # In the checkout, a stale build/ would leak into it.
    for name in ("sgcap_jax", "configs"):
      shutil.copytree(ROOT / name, top / "source" / name)
    for name in PACKAGED:
      shutil.copy(ROOT / name, top / "source")
    uv("build", "--wheel", f"--out-dir={top}", top / "source")
    source = next(top.glob("*.whl")).as_uri()
  uv("venv", f"--python={sys.executable}", top / "venv")
  uv("pip", "install", f"--python={top}/venv", f"sgcap_jax[serve] @ {source}")
  return top / "venv"


@pytest.fixture
def shell(venv, tmp_path):
  (tmp_path / "MINE").mkdir()
  Image.new("RGB", (64, 48), "brown").save(tmp_path / "MINE/dog.jpg")
  return Shell(tmp_path, venv)


@pytest.fixture
def hub_address(tmp_path_factory):
  siglip, resnet, owl, smolvlm = (tmp_path_factory.mktemp("hub") for _ in range(4))
  tensors = random_networks.resnet(*random_networks.RESNETS["resnet18"])
  safetensors.numpy.save_file(tensors, resnet / "model.safetensors")
  folders = {
    "google/siglip2-base-patch16-224": random_networks.write_vit(siglip, "siglip"),
    "google/owlvit-base-patch32": random_networks.write_owl(owl),
    "HuggingFaceTB/SmolVLM-256M-Instruct": tiny_smolvlm.write(smolvlm),
    "timm/resnet18.a1_in1k": resnet,
  }
  models = {name: {COMMIT: folder} for name, folder in folders.items()}
  with hub.serving(models, {"main": COMMIT}) as (url, _):
    yield url


def test_the_demo_trains_and_its_model_is_used(shell):
  (example,) = blocks("README.md", "python")
  assert "'log_prob':" in shell.python(PRELUDE + example)
  shell("sgcap export --workdir=runs/demo --out=model")
  shell("sgcap caption --workdir=model --draw=drawn MINE/dog.jpg")
  shell("sgcap report --workdir=runs/demo --out=report.html")
  assert [*shell.folder.glob("drawn/*.png")] and (shell.folder / "report.html").exists()


def run_as_written(shell, command):
  if command.startswith("sgcap train"):
    command += " --config.train.max_steps=2"
  if "--coordinator" in command:
    command = command.replace("HOST:12345", f"127.0.0.1:{jobs.free_port()}")
    shell(command, command.replace("--process_id=0", "--process_id=1"))
  elif command.startswith("sgcap serve"):
    with shell.start(command) as server:
      has_started = any("http://127.0.0.1:8000" in line for line in server.stdout)
      server.send_signal(signal.SIGINT)
    assert has_started
  else:
    shell(command)


@runs.exhaustive
def test_the_guides_run_as_written(shell, hub_address):
  shell.env["HF_ENDPOINT"], folder = hub_address, shell.folder
  little_coco.write(folder / "COCO")
  for name in ("MINE", "photos", "NEW"):
    own_photos.write(folder / name, "A {} dog runs on the grass.", count=20)
  (folder / "NEW/captions.csv").unlink()
  guides = (f"docs/{name}.md" for name in ("own-photographs", "coco", "gpus"))
  for page in ("README.md", *guides):
    for command in commands(page):
      run_as_written(shell, command)
  shell.python("".join(blocks("docs/python.md", "python")))

  scored = {x.parents[2].name for x in folder.glob("**/results/test/scores.json")}
  assert scored >= {"mine", "scratch", "tuned", "coco_small", "no_graphs", "coco"}
  assert scored >= {"run", "tutorial"}
  assert len([*folder.glob("NEW/*.txt")]) == 20
  assert (folder / "my_model/export.json").exists()
