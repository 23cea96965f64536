"""The recipe keys that say where the samples come from, and how they are read."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ds_train.files import known_encoding
from ds_train.recipe.validation import (
    Count,
    Decay,
    Fraction,
    HubSection,
    Location,
    Name,
    NonNegative,
    Positive,
    Section,
    Whole,
    absolute_if_local,
    also_reads,
    path_alone,
)

FolderLayout = Literal["auto", "files", "metadata", "folders", "pairs", "preferences", "kohya"]
ALPHA, OWN_FILE = "alpha", "file"  # a `mask` that names no folder
MASK = "mask"  # the name of that file, as in `photo.mask.png`


@also_reads(str)
def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _mask_location(mask: str) -> str:
    return mask if mask in (ALPHA, OWN_FILE) else absolute_if_local(mask)


class Source(HubSection):
    repo_type: ClassVar[str] = "dataset"

    path: Name
    """A folder of images, tar shards, tables, text files, a META file, a dataset, kohya's
    dataset.toml, or a built-in source."""
    revision: Name | None = None
    """A branch, tag or commit of a Hub dataset. By default, the latest when the run begins."""
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """What the logs call it. By default, the end of its path."""
    config: Annotated[tuple[Name, ...], BeforeValidator(as_list)] = ()
    """A dataset's config, a list of them, or `all`."""
    split: Annotated[str, Field(pattern=r"^[\w.]+$")] | None = None
    """A dataset's split, by default `train`. Other data that mixes splits needs `train`,
    `validation`, `test` or `all`."""
    stream: bool | None = None
    """Fetch a Hub dataset's parquet files a row group at a time. By default, above 1 GB."""
    columns: dict[Name, Name] = Field(default_factory=dict)
    """For each name that a family reads, the table's column that holds it. In shards, `image`
    chooses among a sample's images."""
    root: Location | None = None
    """Where a table's image paths start. By default, beside the table."""
    limit: Count | None = None
    """Use only its first samples."""
    encoding: Annotated[str, AfterValidator(known_encoding)] | None = None
    """Of its caption, text and CSV files. By default, UTF-8."""
    layout: FolderLayout = "auto"
    """Where a folder's captions are: in files, in its metadata, in folder names, with `pairs`
    of edits, or with `preferences` in `chosen/` and `rejected/`. `kohya` reads folders such as
    `10_dog` as their repeats and their caption."""
    lines: Literal["whole", "first", "each"] = "whole"
    """A folder's caption file is one caption, has it on its first line, or has one on each."""
    default_caption: str | None = None
    """The caption of a folder's images that have no caption file."""
    caption_extension: Annotated[str, Field(pattern=r"^(\.?[\w-]+)+$")] | None = None
    """The ending of a folder's caption files. By default `.txt`, `.caption` or `.json`."""
    recursive: bool = True
    """Also take the images in a folder's subfolders."""
    ignore: Annotated[tuple[Name, ...], BeforeValidator(as_list)] = ()
    """Patterns of the files in a folder to leave out, such as `drafts/*`."""
    allow_damaged: bool = False
    """Use what a cut-off shard holds before the cut, and leave out an empty one."""

    @property
    def mask_folder(self) -> str | None:
        """Only an `ImageSource` can have one."""
        return None


class ImageSource(Source):
    """For families that learn to generate a captioned image."""

    trigger: Name | None = None
    """A word or phrase that opens each caption that lacks it. It is never dropped as a tag."""
    caption_prefix: Name | None = None
    """Goes before each caption, with a space."""
    caption_suffix: Name | None = None
    """Goes after each caption, with a space."""
    shuffle_tags: bool = False
    """Shuffle a caption's tags, which commas separate."""
    keep_tags: Whole = 0
    """So many of the first tags are neither shuffled nor dropped."""
    tag_dropout: Fraction = 0.0
    """How often each other tag is left out."""
    caption_dropout: Fraction | None = None
    """How often the whole caption is left out. By default, as in the rest of the recipe."""
    flip: bool = False
    """Mirror the image from left to right, half of the time."""
    upscale: bool = True
    """Enlarge a small image. With false, it trains at its own size."""
    mask: Annotated[Name, AfterValidator(_mask_location)] | None = None
    """Weighs each pixel's loss by the image's `alpha`, by the image of the same name in this
    folder, or by the sample's own mask `file`."""

    @property
    def mask_folder(self) -> str | None:
        return None if self.mask in (ALPHA, OWN_FILE) else self.mask

    @property
    def varies_captions(self) -> bool:
        return self.shuffle_tags or self.tag_dropout > 0

    def stated_image_keys(self) -> list[str]:
        own = ImageSource.model_fields.keys() - Source.model_fields.keys()
        return list(self.model_dump(include=own, exclude_defaults=True))

    @model_validator(mode="after")
    def _trigger_has_words(self) -> Self:
        if self.trigger and not self.trigger.strip(", "):
            raise ValueError("trigger is blank. Give it a word, or remove it.")
        return self


class TrainingSource(Source):
    weight: Positive | None = None
    """Its relative share of the samples. With no weights at all, sources mix by their size."""
    repeats: Annotated[float, Field(gt=0, le=1e6)] = 1.0
    """How often an epoch takes each of its samples. It multiplies the source's size."""
    loss_weight: Positive = 1.0
    """Multiplies the loss of its samples."""
    prior_loss_weight: Positive = 1.0
    """Multiplies that of the regularisation images in a kohya folder or a dataset.toml."""
    holdout: Decay = 0.0
    """The fraction of its samples that is used for validation, and never trained on."""
    mandatory: bool | Whole = False
    """Every step opens with one of its samples, or this many, beside those of its weight."""


class DataSection(Section):
    sources: Annotated[
        tuple[Annotated[TrainingSource, BeforeValidator(path_alone)], ...], Field(min_length=1)
    ]
    """Where the samples come from. A path alone stands for `{path: ...}`."""
    workers: Whole = 4
    """Loader processes per rank, at most the host's cores. With 0, the training process loads."""
    shuffle_shards: Count = 32
    """How many shards of a source have their samples shuffled together."""
    max_pixels: Count = 100_000_000
    """Larger images are skipped, without being decoded."""
    reduced_decoding: bool = True
    """Decode a JPEG at 1/2, 1/4 or 1/8 of its size, where that still leaves enough pixels."""
    encoder_cache_gib: NonNegative = 2.0
    """The most host memory in which a rank keeps the frozen encoders' outputs, when a small
    dataset is seen many times. With 0, they are computed each time."""
    max_skipped: Fraction = 0.1
    """The run stops if more than this share of the samples is skipped."""
    on_change: Literal["refuse", "restart"] = "refuse"
    """With `restart`, a run whose data has changed goes on from the start of the new data."""
