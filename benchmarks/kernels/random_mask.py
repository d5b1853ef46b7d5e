from functools import partial

from benchmarks.kernels.image_case import generate_image_cases

generate_cases = partial(generate_image_cases, "random_mask", bytes_per_strip=1)
