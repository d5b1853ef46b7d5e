"""The page model, independent of any file format, and geometric operations on it."""
