"""What `compile_for_gpu.py` and `compile_for_tpu.py` share."""
