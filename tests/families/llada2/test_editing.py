"""Decoding with editing, against diffusers' pipeline around transformers' model."""

import math

import pytest
import torch
import transformers
from diffusers import BlockRefinementScheduler, LLaDA2Pipeline

import ds_train
from ds_train.families.llada2.generate import unmasking_of
from ds_train.generation.batching import alone, counting_passes
from ds_train.generation.block_diffusion import decode_blocks, denoiser
from tests.helpers import build_family, decoded, read_lines, train
from tests.text_helpers import starting_model

BLOCK, LENGTH = 8, 24


class BlockCausal(torch.nn.Module):
    """The pipeline leaves the pattern of attention to its model."""

    def __init__(self, family, ours):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_config(
            type(family.config)(**family.config.to_dict()), attn_implementation="sdpa"
        )
        own = ours.state_dict()
        self.model.load_state_dict(
            {n: own[n.removeprefix("model.")] for n in self.model.state_dict()}
        )
        self.mask_id, self.passes = family.diffusion.mask_id, 0
        self.device, self.dtype = self.model.device, self.model.dtype

    def forward(self, ids, attention_mask, position_ids):
        self.passes += 1
        blocks = position_ids[0] // BLOCK
        output = self.model(ids, (blocks[:, None] >= blocks)[None, None], position_ids)
        output.logits[..., self.mask_id] = -math.inf
        return output


@pytest.mark.parametrize(
    ("prompt_length", "threshold", "editing", "post_steps"),
    [(3, 0.7, 0.5, 16), (8, 0.3, 0.2, 2), (11, 0.9, 0.9, 16), (5, 0.5, 0.1, 0), (5, 0.5, None, 16)],
)
@torch.no_grad()
def test_it_writes_the_pipelines_tokens(prompt_length, threshold, editing, post_steps):
    length = LENGTH - prompt_length
    keys = f"threshold: {threshold}, editing_threshold: {editing or 'null'}, max_tokens: {length}"
    keys = f"sample={{{keys}, max_post_steps: {post_steps}}}"
    family = build_family(keys, f"diffusion.block_size={BLOCK}", recipe="llada2/tiny")
    model, prompt = starting_model(family, scale=5), list(range(40, 40 + prompt_length))
    model.lm_head.weight *= 5  # so that some predictions pass the thresholds
    settings, mask_id = family.recipe.sample, family.diffusion.mask_id

    theirs = BlockCausal(family, model).eval()
    pipeline = LLaDA2Pipeline(theirs, BlockRefinementScheduler())
    pipeline.set_progress_bar_config(disable=True)
    (expected,) = pipeline(
        input_ids=torch.tensor([prompt]),
        gen_length=length,
        block_length=BLOCK,
        num_inference_steps=BLOCK,
        threshold=threshold,
        editing_threshold=editing,
        max_post_steps=post_steps,
        mask_token_id=mask_id,
        eos_early_stop=False,
        output_type="seq",
    ).sequences.tolist()

    def written(ends=(), **changes):
        unmasking = unmasking_of(mask_id, BLOCK, settings.model_copy(update=changes))
        decoding = decode_blocks(denoiser(family.diffusion), prompt, ends, unmasking, settings, 0)
        return decoded(counting_passes(decoding), family.server(model, alone))

    tokens, passes = written()
    assert tokens == expected
    if editing:
        assert passes == theirs.passes
        assert written(editing_threshold=None)[0] != expected, "the test needs some edits"
    assert written([expected[6]])[0] == expected[: expected.index(expected[6])]


@pytest.mark.timeout(200)
def test_training_logs_the_stream_and_eval_reports_tokens_per_pass(tmp_path):
    own = ["diffusion.editing.weight=0.5", "train={steps: 2, batch_size: 8}", "sample.prompts=[]"]
    run = train(tmp_path / "run", *own, "validation.examples=0", recipe="llada2/tiny")
    line = run.metrics[-1]
    masked, visible = (
        sorted(line[f"loss/{name}"] for name in names)
        for names in (("answer", "fill"), ("edit", "keep"))
    )
    assert masked[0] + visible[0] / 2 < line["loss"] < masked[1] + visible[1] / 2

    own = ["sample={threshold: 0, editing_threshold: 0.9, max_tokens: 8}"]
    result = ds_train.evaluate(run.path, "validation", *own, limit=3, out=tmp_path / "scores")
    lines = read_lines(tmp_path / "scores/predictions.jsonl")
    tokens, passes = (sum(line[key] for line in lines) for key in ("tokens", "passes"))
    assert result["tokens_per_pass"] == tokens / passes
    assert {line["passes"] for line in lines} <= {2, 4, 6}, "one to fill a block, one to check it"
