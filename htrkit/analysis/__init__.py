"""Pixel PCA: the basis, the probe sweep over its reconstructions, and the R²-gap of encoders."""
