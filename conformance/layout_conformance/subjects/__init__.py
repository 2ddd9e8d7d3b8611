"""Ways to reach a subject. They carry named arrays there and back as a `Signature` says, and know no role."""
