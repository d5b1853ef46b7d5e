"""Synthetic lines: a `render_plan` pairs text from `htrkit.text` with validated `fonts`.

Only the parent process holds the corpus. Workers receive `SyntheticPage` objects, which fully determine the output.
"""
