"""The index in GPU memory. Only `gpu.py` knows CuPy; the rest runs on any `Device`."""
