"""The measurement of a run's speed."""

from sgcap_jax.training._logs import Throughput


def test_throughput_leaves_out_compiling_and_validation():
  time = [0]
  meter = Throughput(batch_size=8, clock=lambda: time[0])

  def batches():
    for step in range(5):
      time[0] += 1
      yield step

  expected = {"images_per_second": 2, "input_wait": 0.25}
  for step in meter.timed(batches()):
    time[0] += 3 if step else 500
    speed = meter.lap("step")
    with meter.paused():
      time[0] += 77
    assert speed == (expected if step else {})
  assert meter.lap("step") == {}
  assert meter.lap("whole") == expected
