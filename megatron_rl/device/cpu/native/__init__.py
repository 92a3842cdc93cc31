"""Float32 kernels for x86 processors with AVX2, in C++. Without a compiler, PyTorch's operators do their work."""
