"""Error rates, error analysis and feature statistics."""
