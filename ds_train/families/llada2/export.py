"""LLaDA2 in the published layout, and as the transformers model that has the same layers."""

from functools import cached_property
from pathlib import Path

from ds_train.checkpoint.export.exporter import Exporter
from ds_train.checkpoint.export.folder import ExportFolder
from ds_train.checkpoint.key_map import Fusion, KeyMap
from ds_train.checkpoint.pretrained import fetch, read_config
from ds_train.checkpoint.weights import LazyTensor, Weights
from ds_train.errors import UserError
from ds_train.families import backbones
from ds_train.families.llada2.architecture import published_values, read_published_config
from ds_train.families.llada2.convert import open_published
from ds_train.families.llada2.recipe import Llada2Recipe
from ds_train.nn.decoder import DENSE_TYPES, Config

_KEY = "model.init_from"
_TO_TRANSFORMERS = {r"^(?!lm_head)": "model."}
_TO_PUBLISHED = _TO_TRANSFORMERS | {
    r"\.embed_tokens": ".word_embeddings",
    r"\.self_attn\.o_proj": ".attention.dense",
    r"\.self_attn\.q_norm": ".attention.query_layernorm",
    r"\.self_attn\.k_norm": ".attention.key_layernorm",
    r"\.self_attn\.": ".attention.",
    r"\.e_score_correction_bias": ".expert_bias",
}


class Llada2Exporter(Exporter[Llada2Recipe]):
    formats = ("upstream", "transformers")

    @cached_property
    def config(self) -> Config:
        if self.files or not self.base:
            return self.family().config
        return read_published_config(str(self.base), self.recipe.model.ignore_config_keys)

    @property
    def is_in_published_layout(self) -> bool:
        """A dense model has only the layout of the one that it started from."""
        return self.format == "upstream" and self.config.model_type not in DENSE_TYPES

    def published_weights(self, location: str, ema: bool) -> Weights:
        return open_published(location, self.config)

    def key_map(self) -> KeyMap:
        if not self.is_in_published_layout:
            return KeyMap(_TO_TRANSFORMERS)
        config = self.config
        heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
        rows = {f"{x}_proj": n * config.head_dim for x, n in zip("qkv", heads, strict=True)}
        return KeyMap(_TO_PUBLISHED, joined=Fusion("query_key_value", rows))

    def write(self, weights: Weights, out: ExportFolder) -> None:
        out.sharded("model.safetensors", self.key_map().weights(_experts_apart(weights)))
        padding = {}
        if family := self.family_or_note(out):
            out.tokenizer(tokenizer := family.chat.tokenizer)
            padding["pad_token_id"] = tokenizer.pad_token_id
        if self.is_in_published_layout:
            values = self._with_code(out) | padding | published_values(self.config)
            out.json("config.json", values | {"torch_dtype": out.dtype_name})
        else:
            stem = DENSE_TYPES.get(self.config.model_type, "Glm4Moe")
            own = {"architectures": [f"{stem}ForCausalLM"], "dtype": out.dtype_name}
            out.json("config.json", backbones.values_of(self.config) | own)
            out.notes.append("It is a diffusion model: give it a 4-D mask, or it attends causally.")

    def _with_code(self, out: ExportFolder) -> dict[str, object]:
        """Copies the published model's code without running it, and returns that model's config."""
        values, code = dict[str, object](), list[Path]()
        try:
            if self.base and Llada2Recipe.opens(stored := read_config(_KEY, self.base)):
                values = stored
                code = list(fetch(_KEY, self.base, "*_llada2_moe.py").glob("*_llada2_moe.py"))
        except UserError as error:
            out.notes.append(str(error))
        out.copy(code)
        if not code:
            out.notes.append(
                "To load it with the published code, copy configuration_llada2_moe.py and "
                "modeling_llada2_moe.py from a LLaDA2 release into it."
            )
        return {
            key: value for key, value in values.items() if key not in ("dtype", "rope_parameters")
        }


def _experts_apart(weights: Weights) -> dict[str, LazyTensor]:
    apart = {}
    for name, tensor in weights.items():
        prefix, _, fused = name.rpartition(".")
        if not prefix.endswith(".experts"):
            apart[name] = tensor
            continue
        kinds = fused.removesuffix("_proj").split("_")  # gate and up, or down
        count, rows, columns = tensor.shape
        names = [f"{prefix}.{n}.{kind}_proj.weight" for n in range(count) for kind in kinds]
        matrices = tensor.reshaped(count * rows, columns)
        apart |= zip(names, matrices.split_rows([rows // len(kinds)] * len(names)), strict=True)
    return apart
