"""What the commands say of themselves."""

import signal

import pytest

from sgcap_jax import _usage, main
from sgcap_jax._errors import Stopped


@pytest.mark.parametrize("command", _usage.COMMANDS)
def test_each_flag_is_described_in_sentences(command):
  text = _usage.help_of(command)
  assert ".;" not in text and "repeat this option" not in " ".join(text.split())


def test_the_help_of_submit_says_that_the_server_has_closed():
  assert "no submissions after 2025" in " ".join(_usage.help_of("submit").split())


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
