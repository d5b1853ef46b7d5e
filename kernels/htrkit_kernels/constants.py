"""Constants used by both the Triton kernels and the modules that must not import Triton."""

ADAM_EPSILON = 1e-8
NORM_EPSILON = 1e-6
PIXELS_PER_STRIP = 256
INK_SCALE = 1 / 128  # a pixel is embedded as (255 - value) * INK_SCALE, so a white background is zero
UNBOUNDED_WINDOW = 1 << 28  # exceeds every position; small multiples of it still fit in int32
LINE_HEIGHT = 64
STRIP_WIDTH = PIXELS_PER_STRIP // LINE_HEIGHT
HASH_MULTIPLIER = 0x2545F4914F6CDD1D
NOISE_TABLE_ROWS = 2048
INK_PERCENTILE, BACKGROUND_PERCENTILE = 1, 60
AUGMENT_PARAMETER_COUNT = 17  # per column; `augment_kernels` names them
