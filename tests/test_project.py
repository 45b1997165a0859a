"""The layout and the docs stay true."""

import ast
import importlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import write_reference

from sgcap_jax import _targets, defaults, models
from sgcap_jax._pipeline.config import configs, schema

ROOT = Path(__file__).parents[1]


def page(name):
  return (ROOT / "docs" / name).read_text(encoding="utf-8")


def examples(name):
  return re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)


def test_imports_run_in_the_documented_direction():
  table = page("development.md").split("## Layout")[1].split("##")[0]
  rows = [
    re.findall(r"`(\w+)`", row) for row in re.findall(r"^\| (`.*?)\|", table, re.M)
  ]
  level = {name: number for number, row in enumerate(rows) for name in row}
  level |= {"__init__": 0, "UserError": 0}
  for file in (ROOT / "sgcap_jax").rglob("*.py"):
    own = file.relative_to(ROOT).parts[1].removesuffix(".py")
    for node in ast.walk(ast.parse(file.read_bytes())):
      if isinstance(node, ast.ImportFrom) and node.module.startswith("sgcap_jax"):
        for alias in node.names:
          other = f"{node.module}.{alias.name}".split(".")[1]
          assert other == own or level[other] < max(1, level[own]), (file, other)


def test_only_the_top_of_the_pipeline_sees_a_whole_config():
  starts_a_job = (
    "job",
    "evaluate",
    "scoring",
    "caption",
    "parse",
    "submit",
    "check",
    "programs",
  )
  top = {*starts_a_job, "startup", "run", "networks", "workdir", "trained"}
  top |= {"export", "card", "costs"}
  package = ROOT / "sgcap_jax"
  for file in package.rglob("*.py"):
    folders = file.relative_to(package).parts
    if folders[0] in ("experiment.py", "_commands.py", "defaults", "papers") or (
      folders[0] == "_pipeline" and (folders[1] == "config" or file.stem in top)
    ):
      continue
    for node in ast.walk(ast.parse(file.read_bytes())):
      name = getattr(node, "arg", None) or getattr(node, "id", None)
      assert name != "config" or "_store" in folders, (file, node.lineno)  # TFDS's own


def test_tools_and_configs_use_no_private_name():
  for file in (*ROOT.glob("tools/**/*.py"), *ROOT.glob("configs/*.py")):
    for node in ast.walk(ast.parse(file.read_bytes())):
      if isinstance(node, ast.ImportFrom) and node.module.startswith("sgcap_jax"):
        module = importlib.import_module(node.module)
        public = {*module.__all__, *write_reference.MODULES}
        assert "._" not in node.module, (file, node.module)
        assert {alias.name for alias in node.names} <= public, (file, node.lineno)
      if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
        assert ast.unparse(node.value) == "self", (file, node.lineno)


def test_shipped_code_patches_nothing():
  for file in (ROOT / "sgcap_jax").rglob("*.py"):
    assert not re.search(r"\bunittest\b", file.read_text("utf-8")), file


def test_inference_imports_neither_the_trainer_nor_tfds():
  program = (
    "import logging, sys, sgcap_jax; sgcap_jax.models, sgcap_jax.inference;"
    "print(*sys.modules); sgcap_jax.experiment; assert not logging.root.handlers"
  )
  imported = subprocess.check_output(
    [sys.executable, "-c", program], text=True, cwd=ROOT
  )
  assert "sgcap_jax.decoding" in imported.split()
  assert not {"sgcap_jax.training", "tensorflow_datasets"} & set(imported.split())


def test_the_architecture_names_code_that_exists():
  places = re.findall(r"`(\S+\.py):(\w+)`", page("architecture.md"))
  assert places
  for path, name in places:
    text = (ROOT / "sgcap_jax" / path).read_text("utf-8")
    assert re.search(rf"^( *(def|class) {name}\b|{name}[: ].*=)", text, re.M), (
      path,
      name,
    )


def test_every_package_is_installed():
  project = tomllib.loads((ROOT / "pyproject.toml").read_text())
  folders = {file.parent.relative_to(ROOT) for file in ROOT.glob("sgcap_jax/**/*.py")}
  listed = set(project["tool"]["setuptools"]["packages"]) - {"sgcap_jax._configs"}
  assert listed == {".".join(folder.parts) for folder in folders}


def test_every_config_key_is_documented():
  parsers = [
    defaults.parsing("full", name) for name in ("message_passing", "factorizable")
  ]
  for config in (defaults.captioning(), *parsers):
    for key in configs.flatten(config.to_dict()):
      stages = "cross_entropy|self_critical|proposals|relations"
      name = re.sub(rf"^parser\.|train\.({stages})\.", "", key)
      assert f"`{name}`" in page("configuration.md")
      schema.lookup(key, config.job)  # It raises for a key without a row.


def test_the_example_config_builds_its_model(tmp_path):
  (tmp_path / "mine.py").write_text(examples("configuration.md")[0])
  config = configs.override(configs.from_file(str(tmp_path / "mine.py")), {})
  assert _targets.build(config.model.to_dict(), "model", vocab_size=9) == (
    models.HierarchicalCaptioner(9, "rel", encoder=models.TripleEncoder("lstm"))
  )


def test_the_reference_has_every_public_name_as_it_is_now():
  assert page("api.md") == write_reference.render(), "Run tools/write_reference.py."
  files = (ROOT / "sgcap_jax").glob("[a-z]*")
  assert {file.stem for file in files} == set(write_reference.MODULES)
  for module, name, value in write_reference.public_names():
    assert not callable(value) or write_reference.sections(value), (module, name)


def test_links_between_pages_lead_somewhere():
  for file in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
    text = file.read_text(encoding="utf-8")
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
      target = file.parent / name if name else file
      assert target.exists(), (file, name)
      if anchor:
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
        slugs = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
        assert anchor in slugs, (file, name, anchor)
