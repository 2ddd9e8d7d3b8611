"""A tokenizer for tiny models. The kit hands over ids, but engines and converters refuse a model without one."""

import json
import struct
from string import ascii_letters, digits

from .architectures import WORDS

UNKNOWN, BEGIN, END = range(3)
_NORMAL, _UNKNOWN, _CONTROL, _BYTE = 1, 2, 3, 6  # the types of SentencePiece, which GGUF shares

_SPECIAL = {"<unk>": _UNKNOWN, "<s>": _CONTROL, "</s>": _CONTROL}
_BYTES = {f"<0x{byte:02X}>": _BYTE for byte in range(256)}
_LETTERS = dict.fromkeys(f"▁{ascii_letters}{digits}"[: WORDS - len(_SPECIAL) - len(_BYTES)], _NORMAL)
TYPES = _SPECIAL | _BYTES | _LETTERS  # by word, in the order of their ids


def tokenizer_files() -> dict[str, bytes]:
    """Returns the files of a folder, by name."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    ids = {word: index for index, word in enumerate(TYPES)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": ids[word], "content": word, "special": True, **flags} for word in _SPECIAL],
        "model": {"type": "BPE", "unk_token": "<unk>", "byte_fallback": True, "vocab": ids, "merges": []},
    }
    config = {"tokenizer_class": "LlamaTokenizer", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return {
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
        "tokenizer.model": _sentencepiece(),
    }


def _sentencepiece() -> bytes:
    """Returns a ModelProto. Its own classes need protobuf, which nothing else here does."""

    def nested(number: int, content: bytes) -> bytes:
        return bytes([number << 3 | 2, len(content)]) + content

    score = struct.pack("<Bf", 2 << 3 | 5, 0)
    pieces = (nested(1, nested(1, word.encode()) + score + bytes([3 << 3, kind])) for word, kind in TYPES.items())
    bpe_with_byte_fallback = b"\x18\x02\x98\x02\x01"
    return b"".join(pieces) + nested(2, bpe_with_byte_fallback)
