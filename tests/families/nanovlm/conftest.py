import json

import pytest
import torch

# The shape of SmolVLM's template: roles as words, and a space before anything but an image part.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role | title }}:"
    "{% if m.content is string %} {{ m.content }}{% else %}"
    "{{ '' if m.content[0].type == 'image' else ' ' }}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "{% endif %}<end_of_utterance>\n{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    """A small random model, with its processor's files."""
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration

    from ds_train.data.records.tokenizers import add_tokens, open_tokenizer

    folder, tokenizer = tmp_path_factory.mktemp("smolvlm"), open_tokenizer("", "builtin")
    tokenizer.bos_token = tokenizer.pad_token = tokenizer.eos_token
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    add_tokens(
        tokenizer,
        ["<global-img>", *grid, "<fake_token_around_image>", "<image>", "<end_of_utterance>"],
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = Idefics3Config(
        vision_config=sizes | {"image_size": 16, "patch_size": 4},
        text_config=sizes
        | {"model_type": "llama", "vocab_size": 320, "max_position_embeddings": 4096},
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        initializer_range=0.3,
    )
    Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    images = {"image_processor_type": "Idefics3ImageProcessor", "image_mean": [0.5] * 3}
    images |= {
        "image_std": [0.5] * 3,
        "size": {"longest_edge": 64},
        "max_image_size": {"longest_edge": 16},
    }
    for name, values in {
        "preprocessor_config": images,
        "processor_config": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        "chat_template": {"chat_template": TEMPLATE},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return folder
