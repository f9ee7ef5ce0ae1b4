"""What ties us to one vLLM release: its version, our patches, and stubs for its CUDA calls."""
