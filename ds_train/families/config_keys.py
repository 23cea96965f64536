"""Refuses a published config that asks for something which the model here does not compute."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ds_train.errors import UserError

# What libraries write into any config: provenance, special ids, and defaults for generating.
_BOOKKEEPING = frozenset(
    """
    add_cross_attention architectures attn_implementation auto_map bad_words_ids
    begin_suppress_tokens bos_token_id chunk_size_feed_forward cross_attention_hidden_size
    decoder_start_token_id diversity_penalty do_sample dtype early_stopping
    encoder_no_repeat_ngram_size eos_token_id exponential_decay_length_penalty finetuning_task
    forced_bos_token_id forced_eos_token_id id2label initializer_range is_decoder is_encoder_decoder
    label2id length_penalty mask_token_id max_length min_length model_type no_repeat_ngram_size
    num_beam_groups num_beams num_return_sequences output_attentions output_hidden_states
    output_scores pad_token_id prefix problem_type pruned_heads remove_invalid_values
    repetition_penalty return_dict return_dict_in_generate sep_token_id suppress_tokens
    task_specific_params temperature tf_legacy_loss tie_encoder_decoder tokenizer_class top_k top_p
    torch_dtype torchscript transformers.js_config transformers_version typical_p use_bfloat16
    use_cache
    """.split()  # noqa: SIM905 (a list would take fifty lines)
)


@dataclass(frozen=True)
class KnownKeys:
    free: Collection[str]
    """Keys that may have any value: it is computed as stated, or the published code ignores it."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Keys of which only this value is computed."""

    def knows(self, key: str) -> bool:
        # Dropout is noise in training, and no part of the function that the weights compute.
        is_inert = key in _BOOKKEEPING or key.startswith("_") or key.endswith("_dropout")
        return is_inert or key in self.free or key in self.fixed

    def check(
        self, key: str, config: str, values: Mapping[str, Any], ignored: Collection[str]
    ) -> None:
        """`key` is the recipe's, and `config` says where the `values` are from."""
        stated = {n: value for n, value in values.items() if value is not None and n not in ignored}
        problems = {
            name: f"{name}: {json.dumps(value)}, and only {json.dumps(self.fixed[name])} is built"
            for name, value in stated.items()
            if self.fixed.get(name, value) != value
        }
        problems |= {name: f"{name}: not a known key" for name in stated if not self.knows(name)}
        if problems:
            listing = "".join(f"  {problem}\n" for problem in problems.values())
            raise UserError(
                f"{key}: {config} describes a model that ds_train does not compute:\n{listing}"
                "Name another model. If you know that a key leaves the model's function as it is, "
                "list it in model.ignore_config_keys."
            )
