"""How detectors clean, tokenise and read a text."""
