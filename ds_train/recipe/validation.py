"""Checks settings against a schema, and words what is wrong with them."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails

from ds_train.errors import UserError, closest, suggest
from ds_train.recipe.names import HubName
from ds_train.redaction import HIDDEN

KeyPath = tuple[str, ...]


class Section(BaseModel):
    """A group of settings that refuses keys it does not know."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class HubSection(Section):
    """A section that names a repository on the Hub, or a path, and has a `revision` key."""

    hub_keys: ClassVar[tuple[str, ...]] = ("path",)
    """The keys that may hold such names. `revision` is that of the first that is set."""
    repo_type: ClassVar[str] = "model"

    def hub_names(self) -> dict[str, HubName]:
        found = {key: HubName.of(getattr(self, key) or "") for key in self.hub_keys}
        return {key: name for key, name in found.items() if name}

    @model_validator(mode="before")
    @classmethod
    def _revision_joins_the_name(cls, values: Any) -> Any:
        """So that one string, `owner/name@revision`, says everywhere which files are meant."""
        if not isinstance(values, dict) or not isinstance(values.get("revision"), str):
            return values
        locations = {key: values.get(key, cls.model_fields[key].default) for key in cls.hub_keys}
        key = next((key for key in locations if locations[key]), cls.hub_keys[0])
        if not (isinstance(locations[key], str) and (name := HubName.of(locations[key]))):
            raise ValueError(f"revision needs a Hub name in {key}. Name one, or remove the key.")
        return values | {key: str(name._replace(revision=values["revision"])), "revision": None}


SectionT = TypeVar("SectionT", bound=Section)
Parser = Callable[[Any], Any]
OTHER_FORMS: dict[Parser, tuple[Any, ...]] = {}


def also_reads(*types: Any) -> Callable[[Parser], Parser]:
    """States the shorthands that a `BeforeValidator` takes, so that editors accept them too."""

    def note(reader: Parser) -> Parser:
        OTHER_FORMS[reader] = types
        return reader

    return note


def one_of(choices: str) -> WrapValidator:
    """One message for a union of types, where pydantic has one for each member."""

    def check(value: Any, validate_union: Parser) -> Any:
        try:
            return validate_union(value)
        except ValidationError:
            raise ValueError(f"should be {choices}, but is {value!r}.") from None

    return WrapValidator(check)


def _read_exponent(value: Any) -> Any:
    is_exponent = isinstance(value, str) and re.fullmatch(r"\d+\.?\d*[eE]\+?\d+", value)
    return float(value) if is_exponent else value


def absolute_if_local(name: str) -> str:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for ~nobody)
    return str(path.absolute()) if path.exists() else name


@also_reads(str)
def path_alone(value: Any) -> Any:
    """Lets a path stand for a section that has nothing else."""
    return {"path": value} if isinstance(value, str) else value


Whole = Annotated[int, Field(ge=0), BeforeValidator(_read_exponent)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_read_exponent)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
# A local path or a Hugging Face Hub name. Paths become absolute, so that a run's saved recipe
# works from any folder.
Location = Annotated[Name, AfterValidator(absolute_if_local)]

# What other trainers call our keys.
_SYNONYMS = {
    "learning_rate": "optimizer.lr",
    "max_grad_norm": "optimizer.clip",
    "gradient_clipping": "optimizer.clip",
    "output_dir": "run.dir",
    "num_repeats": "data.sources.repeats",
    "class_tokens": "data.sources.default_caption",
    "flip_aug": "data.sources.flip",
    "shuffle_caption": "data.sources.shuffle_tags",
    "keep_tokens": "data.sources.keep_tags",
    "network_dim": "lora.rank",
    "network_alpha": "lora.alpha",
    "network_weights": "lora.init_from",
    "lora_alpha": "lora.alpha",
    "micro_batch_size": "train.micro_batch_tokens",
    "gradient_accumulation_steps": "train.micro_batch_tokens",
    "expert_parallel_size": "parallel.experts",
    "ep_size": "parallel.experts",
    "load_in_4bit": "lora.quantize",
    "load_in_8bit": "lora.quantize",
}
_WHOLE_SAMPLES = (
    "each sample stays on one GPU, where 32,768 tokens fit with train.activation_checkpointing"
)
OTHER_PARALLELISM = {
    "tensor": "there is no tensor parallelism, as ZeRO-3 already splits every weight and gathers "
    "one block at a time. For a mixture of experts, set parallel.experts",
    "pipeline": "there is no pipeline parallelism, as DeepSpeed's pipeline engine works with "
    "neither ZeRO-2 nor ZeRO-3, which already split the model",
    "context": f"there is no context parallelism: {_WHOLE_SAMPLES}",
    "sequence": f"there is no sequence parallelism: {_WHOLE_SAMPLES}",
}
_PARALLEL_ALIASES = {"tp": "tensor", "pp": "pipeline", "cp": "context"}
_PARALLEL_ALIASES |= {"sp": "sequence", "ulysses": "sequence"}


def validate(schema: type[SectionT], values: Any, origin: Callable[[KeyPath], str]) -> SectionT:
    """`origin` says where a key was written, such as a file and line."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = []
        for detail in error.errors():
            if (
                detail["type"] == "too_short"
                and len(detail["input"]) >= detail["ctx"]["min_length"]
            ):
                continue  # only because its items failed, which have their own messages
            path = tuple(map(str, detail["loc"]))
            problems.append(f"{origin(path)}: {_describe(schema, path, detail)}")
        raise UserError("\n".join(problems)) from None


def dotted_keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    """Every key of a schema, without list positions: `data`, `data.sources.path` and so on."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from dotted_keys(field.annotation, f"{prefix}{name}.")
    for argument in get_args(annotation):
        yield from dotted_keys(argument, prefix)


def _describe(schema: type[Section], path: KeyPath, detail: ErrorDetails) -> str:
    key, value = ".".join(path), detail["input"]
    if key.startswith("evaluation") and detail["type"] != "too_short":
        value = HIDDEN if "command" in path or path == ("evaluation",) else value
    match detail["type"]:
        case "extra_forbidden" if reason := _other_parallelism(path):
            return f"remove '{key}': {reason}."
        case "extra_forbidden":
            return f"unknown key '{key}'. {_suggest_key(schema, path)}"
        case "too_short" if not value:
            return f"{key} must not be empty."
        case "missing":
            return f"'{key}' is required."
        case "value_error":
            return (f"{key}: " if key else "") + str(detail["ctx"]["error"])
        case "model_type" | "dict_type":
            return f"{key or 'the file'} should hold keys and values, not {value!r}."
        case "tuple_type" | "list_type":
            return f"{key} should be a list, such as [a, b], not {value!r}."
        case _:
            return f"{key}: {detail['msg'].removeprefix('Input ')}, but is {value!r}."


def _other_parallelism(path: KeyPath) -> str | None:
    """For `parallel.tensor`, and for other trainers' keys such as `tensor_parallel_size`."""
    kind, _, rest = path[-1].partition("_")
    is_meant = path[:-1] == ("parallel",) or "parallel" in rest or rest == "size"
    return OTHER_PARALLELISM.get(_PARALLEL_ALIASES.get(kind, kind)) if is_meant else None


def _suggest_key(schema: type[Section], path: KeyPath) -> str:
    *parents, word = path
    parent = ".".join(part for part in parents if not part.isdigit())
    keys = list(dotted_keys(schema))
    siblings = [key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == parent]
    if "." in word and word in keys:
        return "In a file, write dotted keys as nested ones."
    if (synonym := _SYNONYMS.get(word)) in keys:
        return f"Did you mean '{synonym}'?"
    if match := closest(word, siblings):
        return f"Did you mean '{'.'.join([*parents, match])}'?"
    # A key in the wrong section. Within a family's own sections, a word has its own meaning.
    common = next(base for base in schema.__mro__ if base.__base__ in (Section, HubSection))
    elsewhere = [
        key for key in (dotted_keys(common) if parents else keys) if key.endswith(f".{word}")
    ]
    if len(elsewhere) == 1:
        return f"Did you mean '{elsewhere[0]}'?"
    return suggest(word, siblings)
