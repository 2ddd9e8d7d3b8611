"""A tokenizer in one form, from a folder's files or from a GGUF's keys."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..checkpoints.gguf_header import gguf_values
from ..checkpoints.tensors import Checkpoint, CheckpointError
from .files import Table, as_list, read_config, read_text, section

ROLES = ("bos", "eos", "unk", "sep", "pad", "mask")
DEFAULT_TEMPLATE = "default"
STOP = "eos"

_PIECES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_UNREAD = ("tekken.json", "tiktoken.model", "qwen.tiktoken")
_STAND_INS = {"bos": "cls", "eos": "sep"}  # as BERT's are
_GGUF_ROLES = {"unk": "unknown", "sep": "seperator", "pad": "padding"}
_NORMAL = 1  # of GGUF's types of token
_NO_VOCABULARY = ("none", "no_vocab")
# What llama.cpp takes for keys that are absent, by `tokenizer.ggml.model`; and the pre-tokenizers that add a BOS.
_GGUF_DEFAULTS: dict[str, Table] = {
    "llama": {"bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0, "add_bos_token": True},
    "gpt2": {"bos_token_id": 11, "eos_token_id": 11},
    "t5": {"eos_token_id": 1, "unknown_token_id": 2, "padding_token_id": 0, "add_eos_token": True},
    "bert": {"bos_token_id": 101, "unknown_token_id": 100, "seperator_token_id": 102, "add_bos_token": True},
}
_ADDING_BOS = (
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2", "jina-v5-nano"),
    *("tekken", "chameleon"),
)


@dataclass
class Tokenizer:
    """Some things are stated in several places. Their tables are by key, with the one that decides first."""

    kind: str = ""  # GGUF's `tokenizer.ggml.model`; nothing for a folder
    files: list[Path] = field(default_factory=list)  # that hold its vocabulary
    words: dict[int, str] = field(default_factory=dict)
    added: set[int] = field(default_factory=set)  # words that are matched whole, before any text is split
    special: set[int] = field(default_factory=set)  # those of them that are no text
    scores: list[float] = field(default_factory=list)
    merges: list[str] = field(default_factory=list)
    ids: dict[str, dict[str, list[Any]]] = field(default_factory=dict)  # by role
    adds: dict[str, dict[str, bool]] = field(default_factory=dict)  # by role
    templates: dict[str, dict[str, str]] = field(default_factory=dict)  # by name
    pre_tokenizer: str | None = None
    truncation: Any = None

    @property
    def is_left_out(self) -> bool:
        """Whether it says that there is no vocabulary."""
        return self.kind in _NO_VOCABULARY


def gguf_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    keys = gguf_values(checkpoint, "tokenizer.ggml.")
    kind = str(keys.get("model", ""))
    defaults = {"add_bos_token": keys.get("pre") in _ADDING_BOS, **_GGUF_DEFAULTS.get(kind, {})}
    if not keys.get("add_bos_token", defaults["add_bos_token"]):  # then no text gets the default one
        defaults.pop("bos_token_id", None)
    keys = defaults | keys
    tokenizer = Tokenizer(kind, pre_tokenizer=keys.get("pre"))
    tokenizer.words = dict(enumerate(map(str, as_list(keys.get("tokens")))))
    tokenizer.files = [checkpoint.paths[0]] if tokenizer.words else []
    tokenizer.special = {at for at, each in enumerate(as_list(keys.get("token_type"))) if each != _NORMAL}
    tokenizer.scores = as_list(keys.get("scores"))
    tokenizer.merges = as_list(keys.get("merges"))
    for role in (*ROLES, "eot", "eom"):
        key = f"{_GGUF_ROLES.get(role, role)}_token_id"
        tokenizer.ids[role] = {f"tokenizer.ggml.{key}": as_list(keys.get(key))}
    for role in ("bos",) if kind == "bert" else ("bos", "eos"):  # BERT's tokenizer always ends with its separator
        tokenizer.adds[role] = {f"tokenizer.ggml.add_{role}_token": bool(keys.get(f"add_{role}_token"))}
    for suffix, text in gguf_values(checkpoint, "tokenizer.chat_template").items():
        if isinstance(text, str):
            tokenizer.templates[suffix[1:] or DEFAULT_TEMPLATE] = {f"tokenizer.chat_template{suffix}": text}
    return tokenizer


def folder_tokenizer(folder: Path, settings: Table) -> Tokenizer:
    """`settings` are those of the folder's config."""
    try:
        return _folder_tokenizer(folder, settings)
    except CheckpointError:
        raise
    except (TypeError, KeyError, AttributeError, IndexError, ValueError, OverflowError) as error:
        raise CheckpointError(folder, f"its tokenizer's files are not as transformers writes them: {error!r}") from None


def _folder_tokenizer(folder: Path, settings: Table) -> Tokenizer:
    whole = read_config(folder / "tokenizer.json")
    config = read_config(folder / "special_tokens_map.json") | read_config(folder / "tokenizer_config.json")
    tokenizer = _of_whole_file(folder / "tokenizer.json", whole) if whole else _of_older_files(folder)
    added = [{"id": number, "content": word} for word, number in read_config(folder / "added_tokens.json").items()]
    added += [{"id": number, **token} for number, token in section(config, "added_tokens_decoder").items()]
    for token in [*added, *(whole.get("added_tokens") or ())] if tokenizer.words else ():
        number = int(token["id"])
        tokenizer.words[number] = token["content"]
        tokenizer.added.add(number)
        tokenizer.special |= {number} if token.get("special") else set()
    numbers = {word: number for number, word in tokenizer.words.items()}
    generation = read_config(folder / "generation_config.json")
    for role in ROLES:
        token = config.get(f"{role}_token") or config.get(f"{_STAND_INS.get(role)}_token")
        word = token["content"] if isinstance(token, dict) else token
        tokenizer.ids[role] = {
            f"generation_config.{role}_token_id": _numbers(generation.get(f"{role}_token_id")),
            f"{role}_token_id": _numbers(settings.get(f"{role}_token_id")),
            f"tokenizer.{role}_token": as_list(numbers.get(word, word) if numbers and word else None),
        }
    for role, end in (("bos", 0), ("eos", -1)):
        stated = {"tokenizer.post_processor": _adds(whole.get("post_processor"), end) if whole else None}
        stated[f"tokenizer.add_{role}_token"] = config.get(f"add_{role}_token")
        tokenizer.adds[role] = {key: flag for key, flag in stated.items() if isinstance(flag, bool)}
    for name, file, text in _templates(folder, config):
        tokenizer.templates.setdefault(name, {})[file] = text
    return tokenizer


def _numbers(value: Any) -> list[int]:
    """Returns the ids that a key states. Configs write -1 for none."""
    return [number for number in (int(float(each)) for each in as_list(value)) if number >= 0]


def _of_whole_file(path: Path, whole: Table) -> Tokenizer:
    tokenizer = Tokenizer(files=[path], truncation=section(whole, "truncation").get("max_length"))
    tokenizer.pre_tokenizer = section(whole, "pre_tokenizer").get("type")
    vocabulary = whole["model"]["vocab"]
    if isinstance(vocabulary, list):
        tokenizer.words = {number: word for number, (word, _) in enumerate(vocabulary)}
        tokenizer.scores = [float(score) for _, score in vocabulary]
    else:
        tokenizer.words = {int(number): word for word, number in vocabulary.items()}
    for merge in whole["model"].get("merges") or ():  # where a pair is one string, its own spaces are written Ġ
        tokenizer.merges.append(merge if isinstance(merge, str) else " ".join(each.replace(" ", "Ġ") for each in merge))
    return tokenizer


def _of_older_files(folder: Path) -> Tokenizer:
    names = ("vocab.json", "vocab.txt", *_PIECES, *_UNREAD)
    tokenizer = Tokenizer(files=[folder / name for name in names if (folder / name).is_file()][:1])
    for path in tokenizer.files:
        if path.name == "vocab.json":
            tokenizer.words = {int(number): word for word, number in read_config(path).items()}
            lines = read_text(folder / "merges.txt").split("\n")
            tokenizer.merges = [line for line in lines if line and not line.startswith("#version")]
        elif path.name == "vocab.txt":
            tokenizer.words = dict(enumerate(read_text(path).rstrip("\n").split("\n")))
        elif path.name in _PIECES:
            _read_pieces(path, tokenizer)
    return tokenizer


def _read_pieces(path: Path, tokenizer: Tokenizer) -> None:
    from sentencepiece import SentencePieceProcessor  # which few models need

    try:
        pieces = SentencePieceProcessor(model_proto=path.read_bytes())
    except RuntimeError:  # tiktoken's files have the same name
        return
    tokenizer.words = {number: pieces.id_to_piece(number) for number in range(pieces.get_piece_size())}
    tokenizer.scores = [pieces.get_score(number) for number in tokenizer.words]


def _adds(processor: Table | None, end: int) -> bool:
    """Whether a post-processor puts a token at one end of a text."""
    if not processor:
        return False
    if processor["type"] == "TemplateProcessing":
        return "SpecialToken" in processor["single"][end]
    return "cls" in processor or any(_adds(each, end) for each in processor.get("processors", ()))


def _templates(folder: Path, config: Table) -> Iterator[tuple[str, str, str]]:
    """Returns each chat template's name, file and text."""
    for path in [folder / "chat_template.jinja", *sorted(folder.glob("additional_chat_templates/*.jinja"))]:
        if text := read_text(path):
            yield DEFAULT_TEMPLATE if path.parent == folder else path.stem, path.name, text
    for file, table in (
        ("tokenizer_config.json", config),
        ("chat_template.json", read_config(folder / "chat_template.json")),
    ):
        for each in as_list(table.get("chat_template") or None):
            yield (DEFAULT_TEMPLATE, file, each) if isinstance(each, str) else (each["name"], file, each["template"])
