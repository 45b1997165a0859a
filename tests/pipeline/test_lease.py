"""One job to a workdir."""

import subprocess
import sys
import threading
import time

import jobs
import pytest
import runs

from sgcap_jax import UserError
from sgcap_jax._pipeline.runs import lease
from sgcap_jax._runtime import storage


def leave(folder, **fields):
  """A lease that nothing renews."""
  left = dict(job="other", machine=["far", 1], pid=1, renewed=time.time(), seconds=1e6)
  storage.write_json(folder / lease.FILE, left | fields)


def holder(folder):
  return runs.read(folder / lease.FILE)["job"]


def test_a_second_job_is_refused_and_the_first_goes_on(sgcap, tmp_path):
  with lease.held(tmp_path, seconds=12):
    first = holder(tmp_path)
    assert "is in use by process" in sgcap(*runs.command(tmp_path), fails=True)
    assert holder(tmp_path) == first
  assert not list(tmp_path.iterdir())


def test_of_jobs_that_start_together_one_runs(tmp_path):
  ends, refused = [], threading.Semaphore(0)

  def job():
    try:
      with lease.held(tmp_path, seconds=12):
        is_alone = all(refused.acquire(timeout=60) for _ in range(3))
        ends.append("ran" if is_alone else "had company")
    except UserError:
      ends.append("refused")
      refused.release()

  threads = [threading.Thread(target=job) for _ in range(4)]
  for action in (threading.Thread.start, threading.Thread.join):
    list(map(action, threads))
  assert sorted(ends) == ["ran", "refused", "refused", "refused"]


@pytest.mark.parametrize(
  "fields",
  [dict(renewed=0), dict(seconds=0.5), dict(seconds=0.5, renewed=1e12)],
  ids=["long ago", "just now", "by a clock that is ahead"],
)
def test_a_lease_that_is_not_renewed_expires(tmp_path, fields):
  leave(tmp_path, **fields)
  with lease.held(tmp_path, seconds=3):
    assert holder(tmp_path) != "other"


def test_a_killed_job_on_this_machine_is_not_waited_for(tmp_path):
  with subprocess.Popen([sys.executable, "-c", ""]) as gone:
    pass
  leave(tmp_path, machine=lease._machine(), pid=gone.pid)
  with lease.held(tmp_path, seconds=3):
    assert holder(tmp_path) != "other"


def test_a_job_may_wait_its_turn(tmp_path):
  order, has_begun = [], threading.Event()

  def first():
    with lease.held(tmp_path, seconds=6):
      has_begun.set()
      time.sleep(3)
      order.append(1)

  threading.Thread(target=first).start()
  has_begun.wait()
  with lease.held(tmp_path, seconds=6, waits=True):
    order.append(2)
  assert order == [1, 2]


@pytest.mark.usefixtures("lengthy")
def test_a_job_whose_lease_was_taken_stops(tmp_path):
  stall = jobs.fault("_pipeline.captioning.job:run", "sleep", 600)
  job = jobs.Process([*runs.command(tmp_path), "--dead_after=2"], faults=[stall])
  seen = set()
  while job.is_alive():
    if len(seen) > 1:  # It has renewed.
      leave(tmp_path)
    elif (tmp_path / lease.FILE).exists():
      seen.add(runs.read(tmp_path / lease.FILE)["renewed"])
    time.sleep(0.2)
  assert job.finish().status == 1 and "taken over by process 1 on far" in job.err
  assert holder(tmp_path) == "other"


@pytest.mark.parametrize(
  "content",
  [
    "",
    "{}",
    "[1]",
    "null",
    "\0\0",
    dict(pid=2**70),
    dict(seconds="1"),
    dict(machine=[]),
  ],
)
def test_a_damaged_lease_is_named_and_kept(tmp_path, content):
  path = tmp_path / lease.FILE
  leave(tmp_path, **content) if isinstance(content, dict) else path.write_text(content)
  before = path.read_bytes()
  refusal = pytest.raises(UserError, match=r"lease\.json .* delete it")
  with refusal, lease.held(tmp_path, seconds=3):
    pass
  assert path.read_bytes() == before


def test_a_lease_that_is_damaged_while_held_is_given_up(tmp_path):
  with lease.held(tmp_path, seconds=60):
    (tmp_path / lease.FILE).write_text("{}")
  assert not list(tmp_path.iterdir())
