# Any flag of `vllm serve`. Check it with: cpu-backend doctor --config server.yaml
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
quantization: cpu_int8
# 0.0.0.0 opens the server to the network.
host: 127.0.0.1
port: 8000
shutdown-timeout: 60
disable-access-log-for-endpoints: /health,/metrics
