"""Fused operations on packed strips. Each runs as a Triton kernel or as its PyTorch reference implementation."""

from htrkit_kernels.adamw import AdamWBuffers, adamw_step
from htrkit_kernels.add_background import add_background
from htrkit_kernels.attention import attention, encode_heads, get_rope_table
from htrkit_kernels.augment import augment
from htrkit_kernels.ctc_loss import ctc_loss
from htrkit_kernels.dispatch import KernelError
from htrkit_kernels.masked_loss import masked_loss
from htrkit_kernels.normalize_contrast import normalize_contrast
from htrkit_kernels.packed_images import PackedImages
from htrkit_kernels.packing import Packing
from htrkit_kernels.random_mask import random_mask
from htrkit_kernels.residual_norm import residual_norm
from htrkit_kernels.selection import Selection, select
from htrkit_kernels.strip_embed import strip_embed
from htrkit_kernels.swiglu import swiglu
from htrkit_kernels.validation_cache import check_once

__all__ = [
    "AdamWBuffers",
    "KernelError",
    "PackedImages",
    "Packing",
    "Selection",
    "adamw_step",
    "add_background",
    "attention",
    "augment",
    "check_once",
    "ctc_loss",
    "encode_heads",
    "get_rope_table",
    "masked_loss",
    "normalize_contrast",
    "random_mask",
    "residual_norm",
    "select",
    "strip_embed",
    "swiglu",
]
