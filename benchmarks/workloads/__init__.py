"""Every training workload, timed through the public API beside plain PyTorch."""
