"""Dimensions of line images and strips, in pixels, and the minimum contrast of a line."""

HEIGHT = 64
STRIP_WIDTH = 4
STRIP_PIXELS = HEIGHT * STRIP_WIDTH
MAX_WIDTH = 16_384
MIN_CONTRAST = 48  # gray levels; limits the gain of contrast normalization, which would amplify a blank line's noise
