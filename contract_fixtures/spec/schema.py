"""Read JSON documents and check them against the shipped schemas."""

import json
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import ContractError, unknown_name

_PACKAGE = Path(__file__).parents[1]
SCHEMAS = _PACKAGE / "schemas" if (_PACKAGE / "schemas").is_dir() else _PACKAGE.parent / "schemas"

_ERRORS_WEIGHED = 100
_FORMS = {"array": 'a list, such as ["a", "b"]', "object": "a table (in JSON, an object)", "string": "in quotes"}


def parse_json(data: bytes, where: str) -> Any:
    try:
        return json.loads(data, object_pairs_hook=_without_repeats, parse_constant=_no_constant)
    except (ValueError, RecursionError) as error:
        raise ContractError(f"{where}: not valid JSON: {error}") from None


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is given twice")
        table[key] = value
    return table


@cache
def _validator(name: str) -> Any:
    # This is slow to import, and the built-in contract does not need it.
    from jsonschema import Draft202012Validator, validators

    # JSON Schema counts 4.0 as an integer, but a size must be one in Python too.
    whole = Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
    strict = validators.extend(Draft202012Validator, type_checker=whole)  # type: ignore[no-untyped-call]
    return strict(json.loads((SCHEMAS / f"{name}.schema.json").read_bytes()))


def check_schema(document: Any, name: str, where: str) -> None:
    """Raise one error that gives the file, the key and, for a misspelling, the nearest valid name."""
    # A misspelt key also leaves a required one missing. The misspelling is the cause, so it goes first.
    errors = islice(_validator(name).iter_errors(document), _ERRORS_WEIGHED)
    error = min(errors, key=lambda each: each.validator != "additionalProperties", default=None)
    if error is None:
        return
    path = [str(part) for part in error.absolute_path]
    message = error.message if len(error.message) < 300 else f"{error.message[:100]} ... {error.message[-100:]}"
    if error.validator == "additionalProperties":
        valid = error.schema["properties"]
        path.append(next(key for key in error.instance if key not in valid))
        misplaced = len(path) > 1 and path[-1] in _validator(name).schema["properties"]
        message = (
            "this key belongs at the top, outside any table" if misplaced else unknown_name("key", path[-1], valid)
        )
    elif error.validator == "enum":
        message = unknown_name("value", error.instance, map(str, error.validator_value))
    elif error.validator == "minProperties" and not error.instance:
        message = "it must not be empty"
    elif "examples" in error.schema:
        examples = " or ".join(map(json.dumps, error.schema["examples"]))
        message = f"{error.instance!r:.100} is not valid here; write it like {examples}"
    elif error.validator == "type" and str(error.validator_value) in _FORMS:
        message = f"{error.instance!r:.100} must be {_FORMS[error.validator_value]}"
    raise ContractError(": ".join(filter(None, [where, ".".join(path), message])))
