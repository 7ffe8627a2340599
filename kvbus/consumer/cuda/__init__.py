"""The index in GPU memory. Only `gpu.py` uses CuPy; the rest runs on anything that is a `Device`."""
