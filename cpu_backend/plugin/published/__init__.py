"""Checkpoints that were published quantized: GPTQ, AWQ, compressed-tensors and FP8."""
