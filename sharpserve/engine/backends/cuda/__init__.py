"""The backend for NVIDIA GPUs: Triton kernels and CUDA graphs. It is imported only on a CUDA device."""
