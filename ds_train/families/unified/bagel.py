"""BAGEL: the unified model, writing its text token by token."""

from ds_train.data.records.tokenizers import CHATML_TOKENS, Tokenizer
from ds_train.families.unified.data.answers import CausalAnswers
from ds_train.families.unified.data.vocabulary import Vocabulary
from ds_train.families.unified.family import Unified
from ds_train.families.unified.recipe import BagelRecipe


class Bagel(Unified[BagelRecipe]):
    recipe_type = BagelRecipe

    def make_vocabulary(self, tokenizer: Tokenizer) -> Vocabulary:
        return Vocabulary(tokenizer, *CHATML_TOKENS)

    def make_answers(self) -> CausalAnswers:
        return CausalAnswers(self.recipe.answer_settings("none"), self.vocabulary)
