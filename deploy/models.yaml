# For `cpu-backend serve --models`: each name takes the keys of `vllm serve --config`.
chat:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  quantization: cpu_int4
  idle-seconds: 600
embed:
  model: sentence-transformers/all-MiniLM-L6-v2
rerank:
  model: cross-encoder/ms-marco-MiniLM-L6-v2
