"""Telling a credential from other text, so that none is stored with a run or echoed into a log."""

import re

# A name for a credential that is given text, or text in the form of a well-known key or of a URL with a password.
_SECRET = re.compile(
    r"(?i:((hf|hub|auth|access|api|bearer|private)_?(token|key)|\btoken|secret|secret_?key|passw(or)?d|credentials?)"
    r"""['"]?\s*[=:](?!\s*(true|false|none|-?[\d.]+)\s*($|[,}]))(?!(''|"")$))"""
    r"|\b(hf_|ghp_|sk-)[A-Za-z0-9-]{30,}|://[^/\s:]+:[^/\s]+@"
)


def looks_secret(text: str) -> bool:
    return bool(_SECRET.search(text))
