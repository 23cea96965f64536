import pytest
import torch

WORDS = ["<pad>", "<bos>", "<unk>", "a", "picture", "of", "something", "red", "You"]


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    """A small random model of the published encoder's architecture, which pads on the left."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import Gemma2Config, Gemma2ForCausalLM, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("gemma")
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", None, [("<bos>", 1)])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", padding_side="left"
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = Gemma2Config(
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
    )
    Gemma2ForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def vae(tmp_path_factory):
    """A pipeline folder with a small random VAE of FLUX's kind: 4 channels at stride 2."""
    from diffusers import AutoencoderKL

    folder = tmp_path_factory.mktemp("pipeline")
    torch.manual_seed(0)
    AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 8],
        norm_num_groups=4,
        latent_channels=4,
        scaling_factor=0.3611,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
    ).save_pretrained(folder / "vae")
    return folder


@pytest.fixture(scope="session")
def encoders(gemma, vae):
    return [
        f"encoders={{text: {{path: {gemma}}}, vae: {{path: {vae}, channels: 4, stride: 2}}}}",
        "model.patch_size=2",
        "captions.system_prompt=auto",
    ]
