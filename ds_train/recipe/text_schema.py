"""The recipe keys that the families which write text have in common."""

from typing import Annotated, Literal

from pydantic import Field

from ds_train.recipe.schema import SampleSection
from ds_train.recipe.validation import Count, Fraction, NonNegative, Section

BUILTIN_TOKENIZER = "builtin"
Rating = Literal["relevance", "image_correspondence", "visual_dependency", "formatting"]


class ChatSection(Section):
    max_tokens: Count = 4096
    """The longest sample or prompt."""
    too_long: Literal["skip", "cut"] = "skip"
    """What happens to a sample above `max_tokens`."""
    question: str = "Describe the image."
    """What is asked of a picture that has only a caption or an answer."""
    min_ratings: dict[Rating, float] = Field(default_factory=dict)
    """Drops turns that are rated lower in the record's `NAME_ratings`. A missing rating passes."""


class TextSampleSection(SampleSection):
    max_tokens: Count = 128
    """The longest answer."""
    temperature: NonNegative = 0.0
    """With 0, the likeliest token is taken."""
    top_k: Count | None = None
    """Draw among this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """After `temperature` and `top_k`, draw among the fewest tokens that together have this
    probability."""


class BlockSampleSection(TextSampleSection):
    steps: Count | None = None
    """The most passes for one block. By default, as many as it has tokens."""
    threshold: Fraction = 0.95
    """Each pass commits every token that is likelier than this, and at least its even share."""
