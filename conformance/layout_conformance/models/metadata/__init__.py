"""What a checkpoint says of itself, read as its loader reads it: quantization, settings and tokenizer."""
