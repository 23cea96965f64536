"""Answering by block diffusion."""

from collections.abc import Sequence

from torch import Tensor, nn

from ds_train.data.records.chat import Chat
from ds_train.errors import SkipSample, UserError
from ds_train.families.llada2.data import BatchMaker
from ds_train.generation.batching import Decoding, counting_passes
from ds_train.generation.block_diffusion import Editing, Unmasking, decode_blocks, denoiser
from ds_train.generation.decoder_passes import TokenRequest, serve_tokens
from ds_train.generation.kv_cache import KVCache
from ds_train.generation.prompts import Prompt, as_answer
from ds_train.recipe.family_schema import BlockSampleSection


def answer(
    ids: Sequence[int], seed: int, batches: BatchMaker, settings: BlockSampleSection
) -> Decoding[str]:
    diffusion, ends = batches.diffusion, batches.end_ids
    unmasking = unmasking_of(diffusion.mask_id, batches.settings.block_size, settings)
    decoding = decode_blocks(denoiser(diffusion), ids, ends, unmasking, settings, seed)
    written, passes = yield from counting_passes(decoding)
    return as_answer(batches.chat.decode(written), len(written), settings.max_tokens, passes)


def serve(
    model: nn.Module, chat: Chat, requests: Sequence[TokenRequest]
) -> list[tuple[Tensor, KVCache]]:
    device = next(model.parameters()).device
    return serve_tokens(lambda pack: model(pack)[:, : chat.num_tokens], requests, device)


def prompt_ids(prompt: Prompt, chat: Chat) -> list[int]:
    try:
        ids = chat.prompt(prompt.conversation()).tolist()
    except SkipSample as reason:
        raise UserError(f"a prompt cannot be used: {reason}.") from None
    chat.check_prompt_length(len(ids))
    return ids


def unmasking_of(mask_id: int, block_size: int, settings: BlockSampleSection) -> Unmasking:
    steps = settings.steps or block_size

    def count(confidence: Tensor, step: int) -> int:
        """The confident tokens, and at least this pass's even share of the block."""
        share = block_size // steps + (step < block_size % steps)
        return max(share, int((confidence > settings.threshold).sum()))

    threshold = settings.editing_threshold
    editing = Editing(threshold, steps, settings.max_post_steps) if threshold else None
    return Unmasking(mask_id, block_size, count, editing=editing)
