"""Readers for input files: segmented pages, line images, tables and benchmark corpora."""
