from functools import partial

from benchmarks.kernels.image_case import generate_image_cases

generate_cases = partial(generate_image_cases, "add_background")
