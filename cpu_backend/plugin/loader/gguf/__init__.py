"""GGUF files, turned back into the config, tokenizer and tensors that they were made from."""
