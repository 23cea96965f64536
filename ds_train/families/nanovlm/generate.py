"""Answering a question about an image, token by token."""

from torch import Tensor, nn

from ds_train.families.nanovlm.data import BatchMaker
from ds_train.family import Prompt
from ds_train.generation.next_token import causal_feed, decode_tokens
from ds_train.nn.decoder import Pack
from ds_train.nn.execution.transfer import to_device


def answer(model: nn.Module, prompt: Prompt, batches: BatchMaker) -> str:
    device, chat = next(model.parameters()).device, batches.chat
    ids, tiles = batches.encode_prompt(prompt)
    # Only the first forward pass holds the image.
    unseen = [to_device(tiles, device).in_range(batches.architecture.pixel_range)]

    def predict(pack: Pack) -> Tensor:
        logits = model(to_device(pack, device), unseen.pop() if unseen else None)
        return logits[:, : chat.num_tokens]

    return chat.decode(
        decode_tokens(causal_feed(predict), ids, chat.end_ids, batches.recipe.sample)
    )
