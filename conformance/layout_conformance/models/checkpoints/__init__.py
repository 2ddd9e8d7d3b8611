"""Checkpoints: whole models in GGUF or safetensors files, read and written a window at a time."""
