import os

# With WARPWIRE_DEVICE=cuda, the same tests run on a GPU. Their ranks are processes, so start MPS.
os.environ.setdefault("WARPWIRE_DEVICE", "cpu")
os.environ.setdefault("OMP_NUM_THREADS", "1")
