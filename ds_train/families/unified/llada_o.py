"""LLaDA-o: the unified model, writing its text by masked diffusion."""

from collections.abc import Sequence

from ds_train.data.records.tokenizers import Tokenizer
from ds_train.errors import UserError
from ds_train.families.unified.data.answers import MaskedAnswers
from ds_train.families.unified.data.segments import Segment
from ds_train.families.unified.data.vocabulary import IMAGE_MARKERS, Vocabulary
from ds_train.families.unified.family import Unified
from ds_train.families.unified.generate.text import write_blocks
from ds_train.families.unified.recipe.llada_o import LladaORecipe
from ds_train.generation.batching import Decoding

_ENDS = ("<|startoftext|>", "<|endoftext|>")


class LladaO(Unified[LladaORecipe]):
    recipe_type = LladaORecipe

    @property
    def merges_segments(self) -> bool:
        return self.recipe.text.merge_segments

    def make_vocabulary(self, tokenizer: Tokenizer) -> Vocabulary:
        mask = self.recipe.model.mask_token or tokenizer.mask_token or "<|mdm_mask|>"
        is_ordinary = mask in tokenizer.get_vocab() and mask not in tokenizer.get_added_vocab()
        if is_ordinary or mask in (*_ENDS, *IMAGE_MARKERS):
            raise UserError(f"model.mask_token: {mask} has another use. Name a token of its own.")
        vocabulary = Vocabulary(tokenizer, *_ENDS, mask)
        tokenizer.mask_token = mask  # so that a checkpoint's files remember it
        return vocabulary

    def make_answers(self) -> MaskedAnswers:
        return MaskedAnswers(
            self.recipe.answer_settings("token"),
            self.vocabulary,
            1 + self.recipe.diffusion.complementary,
        )

    def write(self, prompt: Sequence[Segment], seed: int) -> Decoding[list[int]]:
        return write_blocks(self.runner, prompt, self.vocabulary, self.recipe.sample, seed)
