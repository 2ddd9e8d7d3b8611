"""What bytes mean. `protocol` says what every family of formats offers, and each family has a folder."""
