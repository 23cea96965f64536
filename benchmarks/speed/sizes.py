"""How large each case is, on a CPU, on one GPU of 80 GB, and in a rehearsal of that on a CPU.

The models are cut down so that their parts keep about their published shares of the arithmetic.
A vocabulary therefore shrinks with the depth too: a whole head on a few layers would make the
baselines' logits look dearer than they are.
"""

from dataclasses import dataclass, replace
from typing import Any

Values = dict[str, Any]
RANKS, MICRO_BATCHES = 2, 4  # of the data-parallel cases; the micro-batches are per rank and step


@dataclass(frozen=True)
class Lumina:
    transformer: Values
    gemma: Values
    vae_width: int
    side: int
    caption_words: tuple[int, int] = (10, 140)
    max_tokens: int = 256
    batch_size: int = 8


@dataclass(frozen=True)
class DreamBooth:
    lumina: Lumina
    shrink: int
    """Against the published run at 512 px: of the width, the tokens and the adapters' rank."""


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
    images_per_micro_batch: int
    """In the data-parallel cases."""
    nanovlm: NanoVlm
    llada2: Llada2
    unified: Unified
    dreambooth: DreamBooth
    lumina_2b: Lumina | None = None
    unified_2b: Unified | None = None

    @property
    def is_for_gpu(self) -> bool:
        """Or for its rehearsal. The sides run one after the other, and ours picks its layout."""
        return self.lumina_2b is not None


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
    images_per_micro_batch=1,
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
    dreambooth=DreamBooth(
        Lumina(
            {"width": 576, "layers": 13, "refiner_layers": 1, "heads": 6, "kv_heads": 2},
            gemma=layers(576, 13, 2, 1, 2304),
            vae_width=20,
            side=256,
            max_tokens=64,
        ),
        shrink=4,
    ),
)

_PUBLISHED_LUMINA = Lumina(
    {"width": 2304, "layers": 26, "refiner_layers": 2, "heads": 24, "kv_heads": 8},
    gemma=layers(2304, 26, 8, 4, 9216),
    vae_width=128,
    side=512,
)
_CUDA_UNIFIED = Unified(
    tower(1536, 6, 12, 8960, kv_heads=2, vocabulary=16_384),
    {"layers": 3},
    images={},
    vae_width=32,
    side=1024,
    batch_tokens=16_384,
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
    ),
    images_per_micro_batch=4,
    nanovlm=NanoVlm(
        tower(768, 12, 12, 3072, patch_size=16, tile_size=512),
        layers(960, 32, 15, 5, 2560) | {"vocab_size": 49_218},
        max_exchanges=3,
        batch_size=4,
    ),
    llada2=Llada2({"layers": 4, "experts": 64, "vocabulary": 32_768}, batch_size=8),
    unified=_CUDA_UNIFIED,
    dreambooth=DreamBooth(_PUBLISHED_LUMINA, shrink=1),
    # These train from a cache, so the encoders' size plays no part.
    lumina_2b=replace(_PUBLISHED_LUMINA, gemma=layers(2304, 2, 8, 4, 256), vae_width=8),
    unified_2b=replace(
        _CUDA_UNIFIED,
        language=_CUDA_UNIFIED.language | {"layers": 16, "vocabulary": 32_768},
        vision={},
        vae_width=8,
        batch_tokens=65_536,
    ),
)

_TINY_LUMINA = Lumina(
    {"width": 96, "layers": 1, "refiner_layers": 1, "heads": 1, "kv_heads": 1},
    gemma=layers(32, 2, 2, 1, 64) | {"head_dim": 16},
    vae_width=4,
    side=64,
    caption_words=(3, 20),
    max_tokens=64,
    batch_size=2,
)
_TINY_UNIFIED = Unified(
    tower(64, 1, 2, 128, kv_heads=1, vocabulary=2176),
    tower(32, 2, 2, 64),
    images={
        "latents": {"max_side": 64, "min_side": 32},
        "vit": {"max_side": 56, "min_side": 28},
        "vit_condition": {"max_side": 56, "min_side": 28},
    },
    vae_width=4,
    side=64,
    batch_tokens=512,
)
REHEARSAL = replace(
    CUDA,
    device="cpu",
    warm_up_steps=2,
    timed_steps=2,
    lumina=_TINY_LUMINA,
    nanovlm=replace(
        CUDA.nanovlm,
        vision=tower(32, 1, 2, 64, patch_size=8, tile_size=32),
        language=layers(64, 1, 2, 1, 128) | {"vocab_size": 2176},
    ),
    llada2=Llada2(
        tower(32, 2, 1, 64, kv_heads=1, head_dim=32, vocabulary=2176)
        | {"experts": 16, "expert_width": 16},
        batch_size=1,
    ),
    unified=_TINY_UNIFIED,
    dreambooth=DreamBooth(_TINY_LUMINA, shrink=1),
    lumina_2b=_TINY_LUMINA,
    unified_2b=_TINY_UNIFIED,
)
