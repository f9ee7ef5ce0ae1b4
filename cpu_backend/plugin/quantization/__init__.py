"""Our quantization methods, and the readers of GPTQ, AWQ, compressed-tensors and FP8."""
