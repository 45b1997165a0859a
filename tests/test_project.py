"""The layout and the docs stay true."""

import ast
import functools
import graphlib
import importlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import write_reference

from sgcap_jax import _targets, defaults, models
from sgcap_jax._pipeline.config import configs, schema

ROOT = Path(__file__).parents[1]


def page(name):
  return (ROOT / "docs" / name).read_text(encoding="utf-8")


def examples(name):
  return re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)


@functools.cache
def import_graph():
  """Maps each module to those that it imports, in functions and for types too."""
  files = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(
      ".__init__"
    ): file
    for file in (ROOT / "sgcap_jax").rglob("*.py")
  }
  graph = {name: set() for name in files}
  for name, file in files.items():
    for node in ast.walk(ast.parse(file.read_bytes())):
      if isinstance(node, ast.Import):
        graph[name] |= {alias.name for alias in node.names}
      elif isinstance(node, ast.ImportFrom):
        inner = (f"{node.module}.{alias.name}" for alias in node.names)
        graph[name] |= {x if x in files else node.module for x in inner}
  return graph


def levels(heading):
  """Numbers the names in the first column of a table in the architecture."""
  table = page("architecture.md").split(f"## {heading}\n")[1].split("\n#")[0]
  rows = re.findall(r"^\| (`.*?)\|", table, re.M)
  return {x: n for n, row in enumerate(rows) for x in re.findall(r"`(\w+)/?`", row)}


@pytest.mark.parametrize(
  "package, heading",
  [("sgcap_jax", "The layers"), ("sgcap_jax._pipeline", "The pipeline")],
)
def test_imports_run_only_downward(package, heading):
  level, depth = levels(heading), package.count(".") + 1
  bottom = max(level.values())
  for module, imported in import_graph().items():
    for other in imported:
      if module.startswith(f"{package}.") and other.startswith(f"{package}."):
        a, b = module.split(".")[depth], other.split(".")[depth]
        assert a == b or level[b] > level[a] or level[b] == bottom, (module, other)


def test_no_modules_import_each_other_in_a_circle():
  graphlib.TopologicalSorter(import_graph()).prepare()  # It raises at a circle.


def test_each_step_of_a_photograph_lies_below_its_caller():
  rows = re.findall(
    r"^\| (\d+) \| `(\S+)\.py:\w+` \| *(\d*)", page("architecture.md"), re.M
  )
  steps = {number: f"sgcap_jax.{path.replace('/', '.')}" for number, path, _ in rows}

  @functools.cache
  def below(module):
    direct = import_graph().get(module, set())
    return direct.union(*map(below, direct))

  assert len(rows) > 10
  for number, _, caller in rows[1:]:
    assert steps[number] in below(steps[caller]), number


def test_only_the_edge_of_the_package_knows_the_type_of_a_whole_config():
  """Every function is annotated, so one that took a config would have to name it."""
  lower = {"data", "models", "metrics", "decoding", "vision", "tasks", "training"}
  lower |= {"_runtime", "_text", "sources", "photos", "report"}
  for module, imported in import_graph().items():
    if lower & set(module.split(".")):
      assert "ml_collections" not in imported, module


def test_tools_and_configs_use_no_private_name():
  for file in (*ROOT.glob("tools/**/*.py"), *ROOT.glob("configs/*.py")):
    if file.name == "generated_vision.py":  # It replaces a detector, as users cannot.
      continue
    for node in ast.walk(ast.parse(file.read_bytes())):
      if isinstance(node, ast.ImportFrom) and node.module.startswith("sgcap_jax"):
        module = importlib.import_module(node.module)
        public = {*module.__all__, *write_reference.MODULES}
        assert "._" not in node.module, (file, node.module)
        assert {alias.name for alias in node.names} <= public, (file, node.lineno)
      if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
        assert ast.unparse(node.value) in ("self", "sys"), (file, node.lineno)


def test_shipped_code_patches_only_what_is_listed():
  patched = set()
  for file in (ROOT / "sgcap_jax").rglob("*.py"):
    nodes = list(ast.walk(ast.parse(file.read_bytes())))
    aliases = (x for x in nodes if isinstance(x, ast.alias))
    imported = {x.asname or x.name.partition(".")[0] for x in aliases}
    patched |= {
      ast.unparse(x)
      for x in nodes
      if isinstance(x, ast.Attribute)
      and isinstance(x.ctx, ast.Store)
      and ast.unparse(x).partition(".")[0] in imported
    }
  assert patched == {
    "sys.unraisablehook",  # A command restores it when it ends.
    "compiler.get_compile_options",  # Only in a JAX that is known to sum wrongly.
  }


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
