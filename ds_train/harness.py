"""LLaDA2 for lm-evaluation-harness. `python -m ds_train.harness` is `lm_eval` with that model."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from ds_train.commands.inference.model import LoadedModel, ModelSpec, default_device
from ds_train.commands.inference.progress import showing_progress
from ds_train.data.records.messages import Message
from ds_train.errors import SkipSample, UserError, without_traceback
from ds_train.families.llada2.family import Llada2
from ds_train.families.llada2.generate import answer
from ds_train.families.llada2.likelihood import Likelihood, likelihood
from ds_train.family import EncoderUse
from ds_train.generation.batching import Decoding
from ds_train.terminal import log_to_terminal

try:
    import lm_eval.models  # noqa: F401 (its own models are registered only into an empty table)
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
except ModuleNotFoundError as error:
    error.add_note("Install ds_train with its extra: pip install '.[lm-eval]'")
    raise

T = TypeVar("T")
_PROBE = "a question"


@register_model("ds_train")
class DiffusionLM(LM):
    def __init__(
        self,
        pretrained: str,
        ema: bool | None = None,
        mc_num: int = 128,
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
        device: str | None = None,
        **keys: Any,
    ) -> None:
        """`mc_num` is the ELBO's masks for each block, and `keys` are dotted recipe keys."""
        super().__init__()
        if str(batch_size).isdecimal() and int(batch_size) > 1:  # 1 is the harness's default
            keys = {"sample.batch_size": int(batch_size)} | keys
        overrides = [f"{key}={json.dumps(value)}" for key, value in keys.items()]
        spec = ModelSpec.open(Path(str(pretrained)), overrides, ema)
        if not isinstance(family := spec.open_family(), Llada2):
            raise UserError(f"{pretrained} is not a LLaDA2 model. Score it with ds-train eval.")
        if mc_num < 1:
            raise UserError("mc_num must be at least 1.")
        # Its default names a GPU, whether or not there is one.
        place = torch.device(device) if device and torch.cuda.is_available() else default_device()
        self._module = LoadedModel(spec, family, EncoderUse(), place).module
        self._family, self._chat, self._draws, self._device = family, family.chat, mc_num, place
        self._chats: dict[str, list[int]] = {}
        asked = self._chat.template.prompt([Message("user", _PROBE)]).text
        self._turn_of_the_model = asked.rpartition(_PROBE)[2]

    @property
    def tokenizer_name(self) -> str:
        return self._chat.fingerprint()[:16]

    def chat_template(self, chat_template: bool | str = False) -> str:
        return str(self._chat.tokenizer.chat_template) if chat_template else ""

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """It keeps the ids, as the text cannot tell a control token from a message's words."""
        messages = [Message(each["role"], each["content"]) for each in chat_history]
        begun = "" if add_generation_prompt else messages.pop().content
        try:
            text = self._chat.template.prompt(messages).text + begun
            self._chats[text] = self._chat.prompt(messages).tolist() + self._plain(begun)
        except SkipSample as reason:
            raise UserError(f"a prompt cannot be used: {reason}.") from None
        return text

    def generate_until(self, requests: list[Instance]) -> list[str]:
        def generating(context: str, stated: dict[str, Any]) -> Decoding[str]:
            options = dict(normalize_gen_kwargs(stated, settings.max_tokens))
            stops, _ = options.pop("until"), options.pop("do_sample")
            keys = {"temperature": 0.0, "max_tokens": options.pop("max_gen_toks")} | options
            if unknown := keys.keys() - type(settings).model_fields.keys():
                raise UserError(f"the task's generation_kwargs: {min(unknown)} is not supported.")
            ids, own = self._context(context), settings.model_copy(update=keys)
            # Its `repeats` are the same request again, and are to differ when sampled.
            repeats[context] = repeat = repeats.get(context, -1) + 1
            text = yield from answer(ids, settings.seed + repeat, self._family.batches, own)
            return min([text, *(text.partition(stop)[0] for stop in stops if stop)], key=len)

        settings, repeats = self._family.recipe.sample, dict[str, int]()
        answers = self._run((generating(*each.args) for each in requests), len(requests))
        return self._cached("generate_until", requests, answers)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        def scoring(context: str, continuation: str) -> Decoding[Likelihood]:
            if context not in self._chats:  # a space belongs to the word after it
                stem = context.rstrip(" ")
                context, continuation = stem, context[len(stem) :] + continuation
            return self._likelihood(self._context(context), self._plain(continuation))

        found = self._run((scoring(*each.args) for each in requests), len(requests))
        return self._cached("loglikelihood", requests, [(elbo, greedy) for elbo, greedy in found])

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        def rolling(text: str) -> Decoding[float]:
            """A text beyond `chat.max_tokens` is scored in windows, each after one token."""
            ids, size, total = self._context("") + self._plain(text), self._max_tokens - 1, 0.0
            for start in range(1, len(ids), size):
                window = ids[start - 1 : start + size]
                total += (yield from self._likelihood(window[:1], window[1:])).elbo
            return total

        totals = self._run((rolling(*each.args) for each in requests), len(requests))
        return self._cached("loglikelihood_rolling", requests, totals)

    @property
    def _max_tokens(self) -> int:
        return self._chat.settings.max_tokens

    def _plain(self, text: str) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self._chat.tokenizer(text, **options)["input_ids"]

    def _context(self, text: str) -> list[int]:
        """One that came from the harness's request cache has its chat template in its text."""
        tokenizer = self._chat.tokenizer
        opening = (
            tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        )
        encode = self._chat.encode if self._turn_of_the_model in text else self._plain
        ids = self._chats.get(text) or encode(text) or [opening]
        self._chat.check_prompt_length(len(ids))
        return ids

    def _likelihood(self, context: list[int], continuation: list[int]) -> Decoding[Likelihood]:
        self._chat.check_prompt_length(len(context) + len(continuation))
        family = self._family
        return likelihood(
            context, continuation, family.diffusion, self._draws, family.recipe.sample.seed
        )

    @torch.no_grad()
    def _run(self, decodings: Iterable[Decoding[T]], total: int) -> list[T]:
        results = list[T]()
        with showing_progress("requests", total) as advance:
            for result in self._family.run(self._module, decodings):
                results.append(result)
                advance(len(results))
        return results

    def _cached(self, kind: str, requests: Sequence[Instance], results: list[T]) -> list[T]:
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial(kind, request.args, result)
        return results


if __name__ == "__main__":
    log_to_terminal()
    with without_traceback():
        cli_evaluate()
