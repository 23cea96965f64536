"""MODUS's recipe keys, beside those of the unified model."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ds_train.errors import UserError, suggest
from ds_train.families.unified.modus.recipe.registry import (
    DETECT,
    RGB,
    TEXT,
    ModalityName,
    ModalitySection,
    Slot,
    check_registry,
    slots_of,
)
from ds_train.families.unified.recipe import (
    BagelRecipe,
    FlowSection,
    PromptSection,
    TextSection,
    UnifiedData,
    UnifiedRecipe,
    UnifiedSample,
    UnifiedSource,
    UnifiedValidation,
    text_alone,
)
from ds_train.families.unified.recipe.model import UnifiedModel
from ds_train.files import read_text
from ds_train.recipe.data_schema import TrainingSource, as_list
from ds_train.recipe.names import REGISTRIES
from ds_train.recipe.parsing import parse_yaml
from ds_train.recipe.validation import (
    Count,
    Fraction,
    Location,
    Name,
    NonNegative,
    Positive,
    Section,
    Whole,
    also_reads,
    path_alone,
    validate,
)

EDGE_WEIGHTS = (0.005, 0.18, 0.25, 0.32, 0.4, 0.5, 0.6, 0.75, 0.9, 0.98)
Targets = Annotated[tuple[Name, ...], BeforeValidator(as_list)]


@also_reads(list[list[float]])
def _flattened(value: Any) -> Any:
    """Boxes, or the rows of a grid of codes, may each have their own list."""
    if isinstance(value, list) and all(isinstance(row, list) for row in value):
        return [number for row in value for number in row]
    return value


Conditions = dict[Name, Annotated[str | tuple[float, ...], BeforeValidator(_flattened)]]


def _read_registry(name: str) -> dict[str, Any]:
    path = REGISTRIES.find(name)
    document = parse_yaml(read_text(path), str(path))
    if not isinstance(document.value, dict):
        raise UserError(f"{path} should hold each modality's name and its keys.")

    def origin(modality: str, _: object) -> str:
        return f"{path}:{document.lines.get((modality,), 1)}: {modality}"

    for key, keys in document.value.items():
        validate(ModalitySection, keys, partial(origin, key))
    return document.value


class ModusModel(UnifiedModel):
    registry: Name | None = "published"
    """A bundled registry's name, or a YAML file of modalities. The saved recipe holds a copy."""
    modalities: dict[ModalityName, ModalitySection] = Field(default_factory=dict)
    """More modalities, or changes to the registry's. Null removes one."""
    coordinate_bins: Annotated[Count, Field(ge=2, le=1000)] = 1000
    """The values that a box's edge can have."""

    @model_validator(mode="before")
    @classmethod
    def _with_the_registry(cls, values: Any) -> Any:
        """The saved recipe holds every modality, so a run does not depend on the file."""
        if not isinstance(values, dict) or not isinstance(values.get("modalities", {}), dict):
            return values
        name, own = values.get("registry", "published"), values.get("modalities", {})
        listed = _read_registry(name) if isinstance(name, str) else {}
        merged: dict[str, Any] = {TEXT: {"kind": "text"}, RGB: {"kind": "image"}}
        merged = {key: keys for key, keys in merged.items() if key not in listed} | listed
        for key, keys in own.items():
            merged[key] = merged.get(key, {}) | keys if isinstance(keys, dict) else keys
        if not listed:  # as in a saved recipe, whose order must stay
            merged = {key: merged[key] for key in merged if key not in own} | {
                k: merged[k] for k in own
            }
        kept = {key: keys for key, keys in merged.items() if keys is not None or key in (TEXT, RGB)}
        return values | {"registry": None, "modalities": kept}

    @model_validator(mode="after")
    def _registry_is_sound(self) -> Self:
        check_registry(self.modalities)
        if not (self.understanding and self.generation):
            raise ValueError(
                "MODUS needs both branches. A modality's own vit or latents can be off."
            )
        return self


@also_reads(str, list[str])
def _equally_likely(value: Any) -> Any:
    names = as_list(value)
    is_listed = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return dict.fromkeys(names, 1) if is_listed else value


class ModusSource(UnifiedSource):
    target: Name | None = None
    """The modality that its samples teach, or `detect`; it also names the source in the logs. With
    null, they are read as BAGEL reads them."""
    conditions: Annotated[dict[Name, Positive], BeforeValidator(_equally_likely)] = Field(
        default_factory=dict
    )
    """The modalities that may be given: a list, or each with its weight. By default, all."""

    @model_validator(mode="before")
    @classmethod
    def _named_after_its_target(cls, values: Any) -> Any:
        is_unnamed = isinstance(values, dict) and values.get("target") and not values.get("name")
        return values | {"name": values["target"]} if is_unnamed else values

    @model_validator(mode="after")
    def _image_keys_need_no_target(self) -> Self:
        if self.target and (keys := self.stated_image_keys()):
            raise ValueError(f"{keys[0]} is for captioned images, and not a source with a target.")
        return self


class ModusTrainingSource(ModusSource, TrainingSource):
    pass


class ModusData(UnifiedData):
    sources: Annotated[  # type: ignore[assignment]
        tuple[Annotated[ModusTrainingSource, BeforeValidator(path_alone)], ...], Field(min_length=1)
    ]
    missing_target: Literal["pass", "skip"] = "pass"
    """For rows that lack their source's target, or enough conditions. `pass` plans over the other
    rows, so the source keeps its weight's share. `skip` spends the turn, and reports the row."""


class ModusValidation(UnifiedValidation):
    sources: tuple[Annotated[ModusSource, BeforeValidator(path_alone)], ...] = ()
    generated: Whole = 4
    """How many samples of each validation source have their target generated and scored."""
    decoders: dict[Name, Location] = Field(default_factory=dict)
    """For a codebook: a safetensors file with one [codes, width] tensor, or `module:function`,
    which is imported and takes a sample's codes as a NumPy array."""


class TasksSection(Section):
    max_conditions: Count | None = 1
    """A sample is given one to this many modalities. With null, up to all that it has."""
    exact_conditions: bool = False
    """It is given exactly `max_conditions`, or skipped."""
    condition_instructions: bool = False
    """`[start NAME]` precedes each condition."""
    target_instructions: bool = False
    """`[start NAME ... NAME]` precedes a target that has no wording of its own."""
    phrase_dropout: Fraction = 0.8
    """How often a box is given without its phrase."""

    @model_validator(mode="after")
    def _exact_has_a_count(self) -> Self:
        if self.exact_conditions and self.max_conditions is None:
            raise ValueError("exact_conditions needs max_conditions.")
        return self


class ModusText(TextSection):
    reduction: Literal["modalities", "none", "square"] = "modalities"  # type: ignore[assignment]
    """`modalities` is the mean of their means; the others are one mean over all tokens, as in
    BAGEL."""
    reweight_coordinates: bool = False
    """Boxes' edges in the ten bins nearest to the border weigh less, down to 0.005."""


class ModusFlow(FlowSection):
    timesteps: Literal["logit_norm", "mode", "linear", "pure_noise", "mix"] = "mode"
    """How times are sampled before the shift. Without a `mode_scale`, `mode` is uniform."""
    normalize: bool = False
    """Standardise the latents of the modalities that have a `latent_mean`."""


class ModusPrompt(PromptSection):
    text: str = ""
    targets: Targets = ()
    """Its own `sample.targets`."""
    conditions: Conditions = Field(default_factory=dict)
    """Its own `sample.conditions`."""


class ModusSample(UnifiedSample):
    prompts: tuple[Annotated[ModusPrompt, BeforeValidator(text_alone)], ...] = ()
    targets: Targets = ()
    """Modalities to generate one after another, for prompts that name none."""
    conditions: Conditions = Field(default_factory=dict)
    """More inputs for those prompts: an image's file, a text, codes, or a box in thousandths."""
    image_guidance: NonNegative | None = 2.0
    """The scale of guidance away from the prediction without the image. As published, it
    applies also where none is given."""
    token_guidance: NonNegative = 1.0
    """For boxes, away from what follows without text; for codes, without images. 1 is off."""
    max_tokens: Count = 1000
    """The longest text, or list of detections."""


class ModusRecipe(UnifiedRecipe):
    published: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("ByteDance-Seed/BAGEL-7B-MoT", "EPFL-VILAB/MODUS"), "model.init_from"
    )

    model: ModusModel = Field(default_factory=lambda: ModusModel.model_validate({}))
    data: ModusData
    tasks: TasksSection = TasksSection()
    text: ModusText = ModusText()
    flow: ModusFlow = ModusFlow()
    validation: ModusValidation = ModusValidation()
    sample: ModusSample = ModusSample()

    @classmethod
    def opens(cls, config: Mapping[str, Any]) -> bool:
        return BagelRecipe.opens(config)

    def slots(self) -> dict[str, Slot]:
        return slots_of(self.model.modalities)

    def columns_read(self) -> Collection[str]:
        return (*super().columns_read(), *(slot.column for slot in self.slots().values()))

    def check_names(self, key: str, names: Collection[str], but: Collection[str] = ()) -> None:
        known = [name for name in self.slots() if name not in but]
        by_label = {slot.label: slot.owner for slot in self.slots().values()}
        for name in (name for name in names if name not in known):
            hint = suggest(by_label.get(name, name), known)
            raise ValueError(f"{key}: '{name}' is not a modality that can stand here. {hint}")

    @model_validator(mode="after")
    def _modalities_exist(self) -> Self:
        slots = self.slots()
        for source in (*self.data.sources, *self.validation.sources):
            key = f"the source {source.path}"
            if source.target is None:
                if source.conditions:
                    raise ValueError(f"{key} has conditions, but no target. Give it one.")
                continue
            if self.preference:
                raise ValueError(f"{key} has a target, but pairs hold images or answers. Drop it.")
            if source.task != "auto":
                raise ValueError(f"{key} has both a task and a target. Drop one.")
            self.check_names(f"the target of {key}", [source.target], but=[TEXT])
            others = [TEXT, DETECT, slots[source.target].owner]
            self.check_names(f"the conditions of {key}", source.conditions, but=others)
        requests: list[ModusSample | ModusPrompt] = [self.sample, *self.sample.prompts]
        for asked in requests:
            self.check_names("sample: targets", asked.targets)
            self.check_names("sample: conditions", asked.conditions, but=[TEXT, DETECT])
        others = [name for name, slot in slots.items() if slot.modality.layout != "codes"]
        self.check_names("validation.decoders", self.validation.decoders, but=others)
        return self

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        modalities, vae = self.model.modalities, self.encoders.vae
        sizes = {len(each.latent_mean) for each in modalities.values()} - {0}
        if self.flow.normalize and sizes != {channels := vae.channels if vae else 3}:
            raise ValueError(
                f"flow.normalize needs modalities whose latent_mean has {channels} channels."
            )
        has_boxes = any(each.has_boxes for each in modalities.values())
        has_edges = has_boxes and self.model.coordinate_bins > len(EDGE_WEIGHTS)
        if self.text.reweight_coordinates and not has_edges:
            raise ValueError("text.reweight_coordinates needs boxes, of more than 10 bins.")
        return self
