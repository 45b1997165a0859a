"""The parts of `tools/benchmark.py` and `tools/rehearse.py`."""
