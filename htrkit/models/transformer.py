"""The transformer of every model: pre-norm blocks with QK-norm, RoPE, LayerScale and SwiGLU, on packed rows.

A block ends with the norm that precedes the next block, so that each residual sum, its LayerScale and the following
norm are one fused kernel. The norm of the last block is the final norm.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from htrkit.core.errors import UserError
from htrkit.models.linear import Linear, get_compute_dtype
from htrkit.settings import setting
from htrkit_kernels import Packing, attention, residual_norm, swiglu

HEAD_DIMS = (32, 64)

AttentionFunction = Callable[[Tensor, Tensor, Packing, int, bool, float], Tensor]  # the signature of `attention`


@dataclass(frozen=True)
class TransformerSettings:
    depth: int = setting(12, 1, 96)
    width: int = setting(768, 32, 4096)
    heads: int = setting(12, 1, 128)
    mlp_ratio: int = setting(4, 1, 8)
    window: int = setting(0)  # attention radius in strips; 0 attends to the whole line
    layer_scale: float = setting(0.1, 0, 1)  # initial value
    rope_base: float = setting(10_000.0, 2)


class ResidualNorm(nn.Module):
    """Add a scaled branch to the residual stream. Returns the sum and its layer normalization."""

    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.full((settings.width,), settings.layer_scale))
        self.weight = nn.Parameter(torch.ones(settings.width))
        self.bias = nn.Parameter(torch.zeros(settings.width))

    def forward(self, residual: Tensor, branch: Tensor) -> tuple[Tensor, Tensor]:
        return residual_norm(residual, branch, self.scale, self.weight, self.bias)


class Block(nn.Module):
    """Attention and an MLP. The attribute names are tensor names in stored weights."""

    def __init__(self, settings: TransformerSettings, causal: bool) -> None:
        super().__init__()
        self.settings, self.causal = settings, causal
        width, hidden_width = settings.width, settings.width * settings.mlp_ratio
        self.qkv = Linear(width, 3 * width, bias=False)
        self.query_key_gains = nn.Parameter(torch.ones(2 * width // settings.heads))
        self.mix = Linear(width, width, bias=False)  # attention output projection
        self.after_attention = ResidualNorm(settings)
        self.expand = Linear(width, 2 * hidden_width, bias=False)  # gate and up projections
        self.contract = Linear(hidden_width, width, bias=False)  # down projection
        self.after_mlp = ResidualNorm(settings)

    def forward(
        self, residual: Tensor, normalized: Tensor, packing: Packing, attention_function: AttentionFunction
    ) -> tuple[Tensor, Tensor]:
        settings = self.settings
        qkv = self.qkv(normalized).unflatten(1, (3, settings.heads, -1))
        gains = self.query_key_gains.view(2, -1)
        attention_output = attention_function(qkv, gains, packing, settings.window, self.causal, settings.rope_base)
        residual, normalized = self.after_attention(residual, self.mix(attention_output))
        return self.after_mlp(residual, self.contract(swiglu(self.expand(normalized))))


class Transformer(nn.Module):
    def __init__(self, settings: TransformerSettings, causal: bool = False) -> None:
        super().__init__()
        if settings.width / settings.heads not in HEAD_DIMS:
            raise UserError(
                f"a width of {settings.width} with {settings.heads} heads is not supported; "
                "set them so that width / heads is 32 or 64"
            )
        self.norm = nn.LayerNorm(settings.width, eps=1e-6)
        self.blocks = nn.ModuleList(Block(settings, causal) for _ in range(settings.depth))

    def iterate_block_outputs(
        self, tokens: Tensor, packing: Packing, attention_functions: Sequence[AttentionFunction] = ()
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """tokens [rows, width] → each block's output, before and after normalization.

        `attention_functions`, one per block, replace `attention`; the key-value cache uses them.
        """
        residual = tokens.to(self.norm.weight.dtype)
        normalized = self.norm(residual).to(get_compute_dtype(residual))
        for index, block in enumerate(self.blocks):
            attention_function = attention_functions[index] if attention_functions else attention
            residual, normalized = block(residual, normalized, packing, attention_function)
            yield residual, normalized

    def forward(
        self, tokens: Tensor, packing: Packing, attention_functions: Sequence[AttentionFunction] = ()
    ) -> Tensor:
        """tokens [rows, width] → features [rows, width], after the final norm."""
        if not self.blocks:
            return self.norm(tokens.to(self.norm.weight.dtype))
        for _, normalized in self.iterate_block_outputs(tokens, packing, attention_functions):
            features = normalized
        return features
