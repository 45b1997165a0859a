"""What a command shows of other libraries' complaints."""

import subprocess
import sys

# A write that Orbax has abandoned, made to fail and to be collected after the command.
PROGRAM = """
import asyncio, gc
import numpy as np
from sgcap_jax._runtime import terminal
from sgcap_jax._runtime.checkpoints import ocp

async def of_the_user():
  raise ValueError("the user's own")

class Late:
  def __init__(self, message):
    self.message = message

  def __del__(self):
    raise RuntimeError(self.message)

with terminal.owned(["train"], is_quiet=False):
  write = ocp.type_handlers.NumpyHandler()._open_and_write
  loop = asyncio.new_event_loop()
  tasks = [*map(loop.create_task, (write(np.ones(1), {}, None), of_the_user()))]
  loop.run_until_complete(asyncio.wait(tasks))
del tasks
gc.collect()
Late("Event loop is closed"), Late("another cause")
"""


def test_abandoned_writes_stay_quiet_after_the_command_and_nothing_else_does():
  done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
  assert done.returncode == 0, done.stderr
  assert "the user's own" in done.stderr and "another cause" in done.stderr
  assert "orbax" not in done.stderr and "Event loop is closed" not in done.stderr
