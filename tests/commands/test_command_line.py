"""Flags, configs and the messages for mistakes in them."""

import re
import shlex
import signal
import subprocess
import sys

import pytest
import runs

from sgcap_jax import UserError, defaults, main
from sgcap_jax._errors import Stopped
from sgcap_jax._pipeline.config import configs

DEMO = "--config=configs/demo.py"


@pytest.mark.parametrize("words", [["--help"], ["help", "submit"], ["train", "-h"]])
def test_help_imports_nothing_heavy(words):
  command = [sys.executable, "-X", "importtime", "-m", "sgcap_jax.main", *words]
  done = subprocess.run(command, capture_output=True, text=True, check=True)
  assert "--workdir" in done.stdout
  imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
  assert "argparse" in imported
  assert not imported & {"jax", "numpy", "tensorflow_datasets"}


def test_without_data_it_says_what_to_get_and_how_to_point_at_it(
  sgcap, tmp_path, monkeypatch
):
  monkeypatch.chdir(tmp_path)
  error = sgcap("--config=configs/coco.py", fails=True)
  for part in ("dataset_coco.json", "images.cocodataset.org", "--config.data.root="):
    assert part in error
  assert "Visual Genome" not in error
  assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
  ("arguments", "message"),
  [
    (["fit", DEMO], "choose one of: train, prepare, evaluate, caption, parse, serve"),
    (["caption", "--workdir=nowhere"], "needs photographs or folders"),
    (["--config=configs/parser.py"], "Set data.root to a folder with one of"),
    (["--config=configs/parser.py:labels,factorizable"], "reads pixels"),
    (["--config=configs/parser.py:big"], "labels, full, small, detector, scenes"),
    (["--config=parser.py", "--config.model.inputs=sound"], "pixels, labels, geometry"),
    (["--config=parser.py", "--config.proposals.sizes=8;16"], "Write positive numbers"),
    ([DEMO, "--config.job=parsing"], "job is not a config key"),
    (["evaluate"], "needs --workdir"),
    (["evaluate", "--workdir=nowhere"], "it has no config.json"),
    ([DEMO, "--split=val"], "takes no --split"),
    ([DEMO, "--wrokdir", "x"], "--wrokdir is not a flag"),
    ([DEMO, "--work=x"], "--work is not a flag"),
    ([DEMO, "--workdir"], "--workdir needs a value"),
    (["--workdir", DEMO], "--workdir needs a value"),
    (["evaluate", "--workdir="], "needs --workdir"),
    (["evaluate", "runs/a"], "takes only flags, but was given 'runs/a'"),
    (["compare", "runs/a"], "needs two workdirs"),
    (["check", "--config.seed=1"], "takes no --config.seed"),
    (["check", "--dead_after", "-1"], "--dead_after: '-1' is not a whole number"),
    (["caption", "--workdir=w", "a.jpg", "--count=257"], "at most 256"),
    (["caption", "--workdir=w", "a.jpg", "--svg"], "--svg needs --draw"),
    ([DEMO, "--workdir=other://bucket/run"], "nor in gs://"),
    ([DEMO, "--process_id=0"], "--process_id needs --coordinator"),
    (
      [DEMO, "--coordinator=127.0.0.1", "--num_processes=2", "--process_id=0"],
      "not HOST:PORT",
    ),
    (
      [DEMO, "--coordinator=127.0.0.1:1", "--num_processes=2", "--process_id=2"],
      "counts from 0",
    ),
    (["--config=configs/cocoa.py"], "Shipped ones: coco.py"),
    (["--config=configs/coco.py:tiny"], "full and small"),
    (["--config=configs/coco.py", "--config.data.root=nowhere"], "is not a folder"),
    ([DEMO, "--config.train.batchsize=8"], "Did you mean train.batch_size?"),
    ([DEMO, "--config.seed"], "needs a value"),
    ([DEMO, "--config.seed=one"], "seed"),
    ([DEMO, "--config.model.dropout=1"], "must be below 1"),
    (["--config=li2019.py", "--config.model.encoder.count=0"], "must be above 0"),
    (
      ["--config=parser.py:small,factorizable", "--config.model.subgraphs=0"],
      "above 0",
    ),
    ([DEMO, "--config.train.cross_entropy.epochs=nan"], "must be finite"),
    (
      [DEMO, "--config.data.val_fraction=.6", "--config.data.test_fraction=.6"],
      "data.val_fraction and data.test_fraction add up to 1.2",
    ),
    ([DEMO, "--config.train.cross_entropy.validate_every=1e-9"], "validate_every is"),
    ([DEMO, "--config.decode.length_penalty=1000"], "length_penalty is 1000"),
    ([DEMO, "--config.train.optimizer.name=lion"], "adam, adamax"),
    ([DEMO, "--config.train.self_critical.schedule=linear"], "cosine, plateau"),
    ([DEMO, "--config.train.init_from=nowhere"], "not the workdir of a run"),
    ([DEMO, "--config.evaluate.metrics=cidre"], "choose one of: Bleu"),
    ([DEMO, "--config.regions.source=yolo"], "choose one of: grid"),
    (["--config=configs/demo.py:graph", "--config.graphs.source=none"], "both none"),
    ([DEMO, "--config.model.target=my_lab:Model"], "cannot be imported"),
    (
      [DEMO, "--config.model.target=sgcap_jax.models:CascadeCaptioner"],
      "model.attention is not an argument",
    ),
  ],
)
def test_a_mistake_is_named_before_any_work(
  sgcap, tmp_path, monkeypatch, arguments, message
):
  monkeypatch.chdir(tmp_path)
  monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
  assert message in sgcap(*arguments, fails=True)
  assert "usage:" not in sgcap.err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["config.json", "data.json", "metrics.jsonl"])
def test_a_folder_of_other_files_is_not_taken_for_a_workdir(sgcap, tmp_path, name):
  file = runs.write(tmp_path / name, {"format_version": 1})
  assert f"write over its {name}" in sgcap(DEMO, f"--workdir={tmp_path}", fails=True)
  assert runs.read(file) == {"format_version": 1}


def test_overrides_have_the_types_of_their_keys(monkeypatch, tmp_path):
  monkeypatch.setenv("HOME", str(tmp_path))
  settings = {"train.max_steps": 7, "train.skip_padding": "false", "data.root": "~/a b"}
  settings["train.cross_entropy.epochs"] = 0.5
  config = configs.override(configs.from_file("coco.py:small"), settings)
  assert [config[key] for key in settings] == [7, False, str(tmp_path / "a b"), 0.5]


@pytest.mark.parametrize(
  ("hidden", "message"), [(None, "needs a value"), (0, "above 0"), (-1, "not negative")]
)
def test_only_our_own_targets_have_their_arguments_checked(hidden, message):
  config = defaults.captioning()
  config.model.encoder = dict(target="sgcap_jax.models:GatedGCN", hidden=hidden)
  with pytest.raises(UserError, match=f"model.encoder.hidden .*{message}"):
    configs.override(config, {})
  config.model.encoder.target = "my_lab:Encoder"
  assert configs.override(config, {}).model.encoder.hidden == hidden


@pytest.mark.usefixtures("lengthy")
def test_a_users_model_trains_from_a_users_config(sgcap, tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  (tmp_path / "mine.py").write_text(
    "import runs\n"
    "def get_config():\n"
    "  config = runs.tiny_config({'graphs.source': 'none'})\n"
    "  config.model = dict(target='samples:Unusual', hidden=16)\n"
    "  return config\n"
  )
  assert sgcap("--config", "mine.py", "--config.seed", "3")["split"] == "test"
  losses = runs.logged(tmp_path / "runs" / "mine", "loss", "cross_entropy")
  assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("name", ["coco.py", "custom.py", "parser.py"])
def test_every_unset_key_takes_a_flag(name):
  texts = {"detector.image_size": "64", "train.graph_only": "0.5"}
  texts["regions.dtype"] = "auto"
  for key, value in configs.flatten(configs.from_file(name).to_dict()).items():
    if value is None:
      assert configs.override(configs.from_file(name), {key: texts.get(key, "1")})[key]


@pytest.mark.parametrize(
  ("line", "command", "expected"),
  [
    ("--config c.py --workdir=a=b", "train", {"config": "c.py", "workdir": "a=b"}),
    (
      "--workdir parse caption a --draw d --svg 'b c' --count 2 -- -e --svg",
      "caption",
      {"workdir": "parse", "draw": "d", "svg": True, "count": 2}
      | {"paths": ["a", "b c", "-e", "--svg"]},
    ),
    (
      "caption a --workdir -w --focus=--x --config.a.b -1e-3 --config.c= --config.d==",
      "caption",
      {"workdir": "-w", "focus": "--x", "paths": ["a"]}
      | {"settings": {"a.b": "-1e-3", "c": "", "d": "="}},
    ),
    (
      "caption a --workdir=v --workdir=w '--ensemble=x, y' --trust=m,n --trust o",
      "caption",
      {"workdir": "w", "ensemble": ["x", "y"], "trust": ["m,n", "o"], "paths": ["a"]},
    ),
    (
      "check --coordinator=[::1]:80 --num_processes 2 --process_id 0",
      "check",
      {"coordinator": "[::1]:80", "num_processes": 2, "process_id": 0},
    ),
  ],
)
def test_each_spelling_of_a_flag_is_read(line, command, expected):
  name, flags = main._parse(shlex.split(line))
  absent = dict.fromkeys(main._FLAGS) | {"paths": [], "settings": {}}
  assert (name, vars(flags)) == (command, absent | expected)


@pytest.mark.parametrize("name", main.COMMANDS)
def test_each_commands_help_has_its_flags_and_an_example_that_parses(name, capsys):
  assert main.main([name, "--help"]) == 0
  table, _, example = capsys.readouterr().out.partition("Example: sgcap ")
  assert main._parse(example.split())[0] == name
  for flag in (*main._FLAGS, "config.KEY"):
    value = "" if flag in main._SWITCHES else "=2"
    try:
      main._parse([*example.split(), f"--{flag}{value}"])
      is_taken = True
    except UserError as error:
      is_taken = "takes no" not in str(error)
    assert (f"\n  --{flag} " in table) == is_taken, flag


def test_without_arguments_the_commands_are_listed(capsys):
  assert main.main([]) == 2
  out, err = capsys.readouterr()
  assert not out and all(f"\n  {name} " in err for name in main.COMMANDS)


def test_the_version(capsys):
  assert main.main(["--version"]) == 0
  assert re.fullmatch(r"sgcap_jax \d+\.\d+\.\S+\n", capsys.readouterr().out)


@pytest.mark.parametrize(
  ("arguments", "message"),
  [
    ("parse --workdir=run hen.jpg", "Stopped."),
    ("export --workdir=run --out=model", "Stopped."),
    ("--config=demo.py", "Stopped. The same command goes on from the last save."),
  ],
)
def test_only_a_command_that_saves_speaks_of_a_save(
  arguments, message, monkeypatch, capsys
):
  def interrupted(*_):
    raise Stopped(signal.SIGINT)

  monkeypatch.setattr(main, "_run", interrupted)
  assert main.main(arguments.split()) == 130
  assert capsys.readouterr().err == message + "\n"


def test_a_run_without_data_asks_for_them_before_a_parser(sgcap, tmp_path):
  error = sgcap("--config=wang2019.py", f"--workdir={tmp_path / 'run'}", fails=True)
  assert "data.root is not set" in error and "needs a scene-graph" not in error
