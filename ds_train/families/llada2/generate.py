"""Answering by block diffusion."""

from torch import Tensor, nn

from ds_train.data.records.chat import Chat, asking
from ds_train.errors import SkipSample, UserError
from ds_train.families.llada2.data import BatchMaker
from ds_train.family import Prompt
from ds_train.generation.block_diffusion import Unmasking, decode_blocks, denoiser
from ds_train.nn.decoder import Pack
from ds_train.nn.execution.transfer import to_device
from ds_train.recipe.family_schema import BlockSampleSection


def answer(
    model: nn.Module, prompt: Prompt, batches: BatchMaker, settings: BlockSampleSection
) -> str:
    device, chat, size = next(model.parameters()).device, batches.chat, batches.settings.block_size

    def predict(pack: Pack) -> Tensor:
        return model(to_device(pack, device))[:, : chat.num_tokens]

    denoise = denoiser(predict, batches.diffusion)
    unmasking = unmasking_of(batches.diffusion.mask_id, size, settings)
    ids = prompt_ids(prompt, chat)
    return chat.decode(decode_blocks(denoise, ids, batches.end_ids, unmasking, settings))


def prompt_ids(prompt: Prompt, chat: Chat) -> list[int]:
    try:
        ids = chat.prompt(asking(prompt.system, prompt.text)).tolist()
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

    return Unmasking(mask_id, block_size, count)
