"""Packages that work only on real GPUs, and their names in messages. This is read where torch is not imported."""

GPU_PACKAGES = {
    "triton": "Triton",
    "flash_attn": "flash-attention",
    "flash_attn_interface": "flash-attention",
    "flash_attn_2_cuda": "flash-attention",
    "transformer_engine": "Transformer Engine",
    "xformers": "xFormers",
    "apex": "Apex",
    "cupy": "CuPy",
    "pycuda": "PyCUDA",
    "liger_kernel": "Liger Kernel",
    "mamba_ssm": "mamba_ssm",
    "deep_ep": "DeepEP",
}
