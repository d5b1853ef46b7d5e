"""The candidate GPU tiles of the tuned kernels, and the process-wide choice among them."""

from htrkit_kernels.launcher import TileConfig

_ELEMENTWISE_TILES = (TileConfig(1024), TileConfig(2048, num_warps=8), TileConfig(2048))

# op → tile name → candidates. The first candidate is the default. `strip_embed` and `attention` use these in bf16.
TILE_CANDIDATES: dict[str, dict[str, tuple[TileConfig, ...]]] = {
    "strip_embed": {
        "forward": (TileConfig(64, 128, 64, num_stages=3), TileConfig(128, 128, 64, num_warps=8, num_stages=3)),
        "backward": (
            TileConfig(64, 128, 32, num_warps=8, num_stages=3, max_registers=128),
            TileConfig(64, 128, 64, num_stages=3),
        ),
    },
    "attention": {
        "forward": (
            TileConfig(64, 64, num_stages=3),
            TileConfig(64, 32, num_stages=2),
            TileConfig(128, 64, num_warps=8, num_stages=3),
        ),
        "backward": (
            TileConfig(64, 32, num_stages=3),
            TileConfig(64, 64, num_stages=2),
            TileConfig(128, 32, num_warps=8, num_stages=3),
        ),
    },
    "residual_norm": {  # `block_m` counts elements, and is divided by the padded width
        "forward": (TileConfig(2048, num_warps=8), TileConfig(1024), TileConfig(2048)),
        "backward": (TileConfig(2048, num_warps=8), TileConfig(1024), TileConfig(4096, num_warps=16)),
    },
    "swiglu": {"elementwise": _ELEMENTWISE_TILES},
    "adamw_step": {"elementwise": _ELEMENTWISE_TILES},
    "ctc_loss": {"lattice": (TileConfig(1, 128), TileConfig(1, 64, num_warps=2))},
}

TileChoices = dict[str, int]  # tile name → index of the candidate; a missing name means the default

_choices: dict[str, TileChoices] = {}


def get_tile(op: str, tile_name: str) -> TileConfig:
    return TILE_CANDIDATES[op][tile_name][_choices.get(op, {}).get(tile_name, 0)]


def set_tile_choices(op: str, choices: TileChoices) -> None:
    _choices[op] = choices
