"""Keep text from outside as text on a terminal."""


def printable(text: str) -> str:
    """The text, with control characters spelt out. Line breaks and tabs stay."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)
