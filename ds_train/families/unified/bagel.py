"""BAGEL: the unified model, writing its text token by token."""

from collections.abc import Sequence

from ds_train.data.records.tokenizers import CHATML_TOKENS, Tokenizer
from ds_train.families.unified.data.answers import CausalAnswers
from ds_train.families.unified.data.segments import Segment
from ds_train.families.unified.data.vocabulary import Vocabulary
from ds_train.families.unified.family import Unified
from ds_train.families.unified.generate.runner import Runner
from ds_train.families.unified.generate.text import write_tokens
from ds_train.families.unified.recipe import BagelRecipe


class Bagel(Unified[BagelRecipe]):
    recipe_type = BagelRecipe

    def make_vocabulary(self, tokenizer: Tokenizer) -> Vocabulary:
        return Vocabulary(tokenizer, *CHATML_TOKENS)

    def make_answers(self) -> CausalAnswers:
        return CausalAnswers(self.recipe.text, self.vocabulary)

    def write(self, runner: Runner, prompt: Sequence[Segment]) -> list[int]:
        return write_tokens(runner, runner.read(prompt), self.vocabulary, self.recipe.sample)
