"""The modality registry: what each modality is, and the names of the tokens that follow from it."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from ds_train.recipe.validation import Count, Name, Positive, Section

TEXT, RGB = "text", "rgb"  # every registry has these two: BAGEL's own text and pictures
DETECT = "detect"  # the task that finds a category of the masks, as grounding's boxes
AXES = ("x1", "y1", "x2", "y2")
RESERVED = (DETECT, "flow", "vit", "latent", "vision", "im")

ModalityName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")]
Format = Literal["text", "picture", "masks", "codes", "grounding", "detections"]
_FORMATS: dict[str, tuple[Format, ...]] = {  # the first is the default
    "text": ("text",),
    "image": ("picture", "masks"),
    "codebook": ("codes", "grounding", "detections"),
}
_KEYS_OF_IMAGES = ("vit", "latents", "latent_mean", "latent_std")
_KEYS: dict[Format, tuple[str, ...]] = {
    "text": (),
    "picture": _KEYS_OF_IMAGES,
    "masks": _KEYS_OF_IMAGES,
    "codes": ("codes", "code_name", "length", "position_table"),
    "grounding": ("codes", "code_name"),
    "detections": ("codes", "code_name"),
}
_NEEDED: dict[Format, tuple[str, ...]] = {"codes": ("codes", "length"), "detections": ("codes",)}


class ModalitySection(Section):
    kind: Literal["text", "image", "codebook"]
    """Whether it is written as text, drawn by the flow, or written in tokens of its own."""
    format: Format | None = None
    """How its column is read. By default `text`, `picture` or `codes`, by its kind."""
    column: Name | None = None
    """The column that holds it. By default its name."""
    label: Name | None = None
    """What instructions call it. By default its name."""
    codes: Annotated[Count, Field(le=262_144)] | None = None
    """The size of its codebook, or its number of classes."""
    code_name: ModalityName | None = None
    """Of its codes' tokens, as in `<|dino_0000|>`. By default its name."""
    length: Count | None = None
    """Codes in a sample."""
    position_table: bool = True
    """Whether each code adds a learned vector for its place."""
    vit: bool = True
    """As a condition, it is shown to the ViT."""
    latents: bool = True
    """As a condition, it is shown as clean latents."""
    latent_mean: tuple[float, ...] = ()
    """Each latent channel's mean, for `flow.normalize`."""
    latent_std: tuple[Positive, ...] = ()
    """Each latent channel's standard deviation, for `flow.normalize`."""
    spare_markers: bool = False
    """To match another model's ids: reserve a start and an end token, even if unused."""
    tokens_after: ModalityName | None = None
    """To match another model's ids: its tokens follow those of this modality."""

    @property
    def layout(self) -> Format:
        return self.format or _FORMATS[self.kind][0]

    @property
    def has_boxes(self) -> bool:
        return self.layout in ("grounding", "detections")

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        if self.layout not in (formats := _FORMATS[self.kind]):
            raise ValueError(f"the format of a {self.kind} is one of: {', '.join(formats)}.")
        given = self.model_dump(exclude_defaults=True)
        for key in (key for keys in _KEYS.values() for key in keys):
            if key in given and key not in _KEYS[self.layout]:
                raise ValueError(f"{key} does not apply to the format {self.layout}. Remove it.")
        if missing := [key for key in _NEEDED.get(self.layout, ()) if key not in given]:
            raise ValueError(f"the format {self.layout} needs {missing[0]}.")
        if not (self.vit or self.latents):
            raise ValueError("vit and latents are both off, so it could not be shown.")
        if len(self.latent_mean) != len(self.latent_std):
            raise ValueError("latent_mean and latent_std need a value for each channel.")
        return self


Registry = Mapping[str, ModalitySection]


class Slot(NamedTuple):
    """What a sample may be asked for: a modality, or the task `detect`."""

    name: str
    owner: str
    """The modality whose tokens it uses."""
    modality: ModalitySection
    column: str

    @property
    def label(self) -> str:
        return self.modality.label or self.name


def slots_of(registry: Registry) -> dict[str, Slot]:
    slots = {name: Slot(name, name, each, each.column or name) for name, each in registry.items()}
    by_layout = {slot.modality.layout: slot for slot in reversed(slots.values())}
    if {"grounding", "masks"} <= by_layout.keys():
        boxes, masks = by_layout["grounding"], by_layout["masks"]
        slots[DETECT] = Slot(DETECT, boxes.name, boxes.modality, masks.column)
    return slots


def marker_names(name: str) -> tuple[str, str]:
    return f"<|{name}_start|>", f"<|{name}_end|>"


def coordinate_names(bins: int) -> list[str]:
    return [f"<|{axis}_{number:03d}|>" for axis in AXES for number in range(bins)]


def code_names(name: str, modality: ModalitySection) -> list[str]:
    stem, digits = modality.code_name or name, 2 if modality.has_boxes else 4
    return [f"<|{stem}_{number:0{digits}d}|>" for number in range(modality.codes or 0)]


def token_names(registry: Registry, bins: int) -> list[str]:
    """In the order of their ids. A modality added at the end moves none of the others."""

    def own_and_later(name: str) -> Iterator[str]:
        modality = registry[name]
        yield from coordinate_names(bins) if modality.has_boxes else ()
        yield from code_names(name, modality)
        if modality.kind == "codebook" or modality.spare_markers:
            yield from marker_names(name)
        elif modality.kind == "image" and name != RGB:
            yield marker_names(name)[0]
        for later in (other for other in registry if registry[other].tokens_after == name):
            yield from own_and_later(later)

    in_place = (name for name, modality in registry.items() if not modality.tokens_after)
    return list(dict.fromkeys(token for name in in_place for token in own_and_later(name)))


def meanings(registry: Registry, bins: int) -> dict[str, str]:
    """The keys that decide what trained tokens stand for, with their values."""
    found = {f"model.modalities.{name}.kind": each.kind for name, each in registry.items()}
    has_boxes = any(each.has_boxes for each in registry.values())
    return {**found, **({"model.coordinate_bins": str(bins)} if has_boxes else {})}


def check_registry(registry: Registry) -> None:
    if (registry[TEXT].layout, registry[RGB].layout) != ("text", "picture"):
        raise ValueError(f"{TEXT} must be of the kind text, and {RGB} a plain image.")
    stems = [m.code_name or name for name, m in registry.items() if m.codes]
    for name, modality in registry.items():
        if name in RESERVED:
            raise ValueError(f"no modality can be named '{name}'. Choose another name.")
        if (after := modality.tokens_after) and (
            after not in registry or registry[after].tokens_after
        ):
            raise ValueError(f"{name}.tokens_after must name a modality that has no such key.")
        stem = modality.code_name or name
        if modality.codes and (stems.count(stem) > 1 or stem in AXES):
            raise ValueError(f"{name}'s codes are named like other tokens. Set its code_name.")
