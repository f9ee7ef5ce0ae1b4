"""Speed, accuracy and memory measurements, with llama.cpp as the peer."""
