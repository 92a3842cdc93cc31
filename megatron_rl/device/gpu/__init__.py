"""The back end for NVIDIA GPUs. Not yet run on one."""
