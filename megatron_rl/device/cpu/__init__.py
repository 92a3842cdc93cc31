"""The back end for a machine without a GPU, and the only package that knows of the C++ kernels."""
