"""A stand-in for your engine. Replace the body of `logits` with calls to your own code."""

from typing import Any

from layout_conformance.selftest import model_engine


def logits(path: str, tokens: Any) -> Any:
    """[len(tokens), words] from a GGUF file or a Hugging Face folder, and int32 tokens. Add no token of your own."""
    return model_engine.logits(path, tokens)
