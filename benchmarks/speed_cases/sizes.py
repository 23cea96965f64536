"""How large each case is, on a CPU and on one GPU of 80 GB.

The models are cut down so that their parts keep about their published shares of the arithmetic.
A vocabulary therefore shrinks with the depth too: a whole head on a few layers would make the
baselines' logits look dearer than they are.
"""

from dataclasses import dataclass, replace
from typing import Any

Values = dict[str, Any]


@dataclass(frozen=True)
class Lumina:
    transformer: Values
    gemma: Values
    vae_width: int
    side: int
    caption_words: tuple[int, int]
    max_tokens: int
    batch_size: int


@dataclass(frozen=True)
class NanoVlm:
    vision: Values
    language: Values
    max_exchanges: int
    batch_size: int


@dataclass(frozen=True)
class Llada2:
    model: Values
    batch_size: int


@dataclass(frozen=True)
class Unified:
    language: Values
    vision: Values
    images: Values
    vae_width: int
    side: int
    batch_tokens: int


@dataclass(frozen=True)
class Sizes:
    device: str
    precision: str
    workers: int
    warm_up_steps: int
    timed_steps: int
    lumina: Lumina
    nanovlm: NanoVlm
    llada2: Llada2
    unified: Unified


def layers(width: int, count: int, heads: int, kv_heads: int, mlp_width: int) -> Values:
    """As transformers' configs name them."""
    return {
        "hidden_size": width,
        "num_hidden_layers": count,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp_width,
    }


def tower(width: int, count: int, heads: int, mlp_width: int, **others: int) -> Values:
    """As recipes name them."""
    return {"width": width, "layers": count, "heads": heads, "mlp_width": mlp_width, **others}


CPU = Sizes(
    device="cpu",
    precision="fp32",
    workers=1,
    warm_up_steps=2,
    timed_steps=16,
    lumina=Lumina(
        {"width": 288, "layers": 6, "refiner_layers": 1, "heads": 3, "kv_heads": 1},
        gemma=layers(288, 6, 4, 2, 1152) | {"head_dim": 64},
        vae_width=8,
        side=256,
        caption_words=(3, 20),
        max_tokens=64,
        batch_size=4,
    ),
    nanovlm=NanoVlm(
        tower(128, 4, 2, 512, patch_size=8, tile_size=128),
        layers(192, 6, 3, 1, 512) | {"vocab_size": 2176},
        max_exchanges=1,
        batch_size=4,
    ),
    llada2=Llada2(
        tower(256, 3, 4, 640, kv_heads=1, head_dim=64, vocabulary=3072)
        | {"experts": 64, "expert_width": 64},
        batch_size=1,
    ),
    unified=Unified(
        tower(448, 3, 7, 2368, kv_heads=1, vocabulary=2176),
        tower(144, 4, 2, 536),
        images={
            "latents": {"max_side": 384, "min_side": 192},
            "vit": {"max_side": 364, "min_side": 140},
            "vit_condition": {"max_side": 196, "min_side": 84},
        },
        vae_width=8,
        side=384,
        batch_tokens=2048,
    ),
)

CUDA = Sizes(
    device="cuda",
    precision="bf16",
    workers=8,
    warm_up_steps=4,
    timed_steps=12,
    lumina=Lumina(
        {"width": 2304, "layers": 6, "refiner_layers": 1, "heads": 24, "kv_heads": 8},
        gemma=layers(2304, 6, 8, 4, 9216),
        vae_width=64,
        side=512,
        caption_words=(10, 140),
        max_tokens=256,
        batch_size=8,
    ),
    nanovlm=NanoVlm(
        tower(768, 12, 12, 3072, patch_size=16, tile_size=512),
        layers(960, 32, 15, 5, 2560) | {"vocab_size": 49_218},
        max_exchanges=3,
        batch_size=4,
    ),
    llada2=Llada2({"layers": 4, "experts": 64, "vocabulary": 32_768}, batch_size=8),
    unified=Unified(
        tower(1536, 6, 12, 8960, kv_heads=2, vocabulary=16_384),
        {"layers": 3},
        images={},
        vae_width=32,
        side=1024,
        batch_tokens=16_384,
    ),
)

# For the GPU's own measurements. They train from a cache, so the encoders' depth plays no part.
LUMINA_2B = replace(
    CUDA.lumina,
    transformer=CUDA.lumina.transformer | {"layers": 26, "refiner_layers": 2},
    gemma=layers(2304, 2, 8, 4, 256),
    vae_width=8,
)
UNIFIED_2B = replace(
    CUDA.unified,
    language=CUDA.unified.language | {"layers": 16, "vocabulary": 32_768},
    vision={},
    vae_width=8,
    batch_tokens=65_536,
)
