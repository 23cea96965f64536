"""The recipe keys that the unified models share, beside those of the model."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ds_train.data.records import columns
from ds_train.families.unified.recipe.model import (
    PARTS,
    EncodersSection,
    UnifiedModel,
    UnifiedOptimizer,
)
from ds_train.recipe.data_schema import DataSection, ImageSource, TrainingSource
from ds_train.recipe.family_schema import (
    FLUX,
    ChatSection,
    ImageSize,
    Side,
    Solver,
    TextSampleSection,
)
from ds_train.recipe.schema import Recipe, Request, ValidationSection
from ds_train.recipe.validation import (
    Count,
    Fraction,
    HubSection,
    Location,
    Name,
    NonNegative,
    Positive,
    Section,
    also_reads,
    path_alone,
)

SourceTask = Literal["auto", "draw", "edit", "interleave", "answer", "text", "think"]
PromptTask = Literal["auto", "draw", "edit", "answer"]
Renorm = Literal["global", "channel", "text_channel", "none"]
IMAGE_COLUMNS = ("image_list", "image_bytes", "src_img", "edited_img", "video")
INSTRUCTIONS = ("edited_prompt_list", "instruction", "edit_prompt", "prompt")


class UnifiedSource(ImageSource):
    task: SourceTask = "auto"
    """What its samples teach. With `auto`, each sample's fields decide. With `think`, BAGEL
    writes a sample's `plan` before its image."""

    @model_validator(mode="after")
    def _image_keys_apply(self) -> Self:
        if self.task not in ("auto", "draw") and (keys := self.stated_image_keys()):
            raise ValueError(f"{keys[0]} is for captioned images, and not the task {self.task}.")
        return self


class UnifiedTrainingSource(UnifiedSource, TrainingSource):
    pass


class UnifiedData(DataSection):
    sources: Annotated[
        tuple[Annotated[UnifiedTrainingSource, BeforeValidator(path_alone)], ...],
        Field(min_length=1),
    ]


class UnifiedValidation(ValidationSection):
    sources: tuple[Annotated[UnifiedSource, BeforeValidator(path_alone)], ...] = ()


class UnifiedChat(ChatSection):
    max_tokens: Count = 16_384
    """The longest sample, with its images."""


class Limits(Section):
    max_side: Side = 1024
    """Larger images are scaled down to this long side."""
    min_side: Side = 512
    """Smaller images are enlarged to this short side, as far as `max_side` allows."""
    max_pixels: Count = 1_806_336
    """The largest area. A conversation's images share it."""

    @model_validator(mode="after")
    def _sides_are_in_order(self) -> Self:
        if self.min_side > self.max_side:
            raise ValueError(f"min_side ({self.min_side}) exceeds max_side. Lower it.")
        return self


class VitLimits(Limits):
    max_side: Side = 980
    min_side: Side = 378
    max_pixels: Count = 2_007_040


class ConditionLimits(Limits):
    max_side: Side = 518
    min_side: Side = 224


class ImagesSection(Section):
    latents: Limits = Limits()
    """Images that are generated, or are the condition of one."""
    vit: VitLimits = VitLimits()
    """Images in conversations."""
    vit_condition: ConditionLimits = ConditionLimits()
    """The ViT's view of an image that is such a condition."""
    video_frames: tuple[Count, Count] = (8, 12)
    """The range from which the number of a video's frames is sampled, one from each of equal
    intervals."""

    @model_validator(mode="after")
    def _frames_are_in_order(self) -> Self:
        if self.video_frames[0] > self.video_frames[1]:
            raise ValueError("video_frames must run from low to high.")
        return self


class DropoutSection(Section):
    """How often each condition of a generated image is left out, which trains guidance."""

    text: Fraction = 0.1
    """How often the text of a generated image is left out."""
    vit: Fraction = 0.3
    """How often the ViT's view of a given image is left out."""
    latents: Fraction = 0.3
    """How often a given image's clean latents are left out."""


class FlowSection(Section):
    weight: NonNegative = 1.0
    """The weight of the flow loss."""
    shift: Positive = 1.0
    """Above 1, training times move toward the noise."""
    timesteps: Literal["logit_norm", "mode", "linear", "pure_noise", "mix"] = "logit_norm"
    """How times are sampled before the shift."""
    mode_scale: Annotated[float, Field(ge=-1, le=1.75)] | None = None
    """How strongly `mode` favours the middle. By default 0, which is uniform."""
    mix_uniform: Fraction | None = None
    """How often `mix` takes a uniform time in place of pure noise. By default half the time."""

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        for key, timesteps in (("mode_scale", "mode"), ("mix_uniform", "mix")):
            if getattr(self, key) is not None and self.timesteps != timesteps:
                raise ValueError(f"{key} needs 'timesteps: {timesteps}'.")
        return self


class TextSection(Section):
    weight: NonNegative = 1.0
    """The weight of the text loss."""
    reduction: Literal["none", "square"] = "none"
    """With `square`, a token weighs one over the root of its answer's length."""


class AlignmentSection(HubSection):
    hub_keys: ClassVar[tuple[str, ...]] = ("teacher",)

    teacher: Location = "facebook/dinov3-vitb16-pretrain-lvd1689m"
    """A frozen DINOv3 or DINOv2."""
    revision: Name | None = None
    """A branch, tag or commit of that Hub name. By default, the latest when the run begins."""
    layer: Count | None = None
    """REPA aligns the latents' states after this layer, counted from 1."""
    repa_weight: NonNegative = 0.0
    """The weight of REPA, which also needs `layer`."""
    reg_weight: NonNegative = 0.0
    """The weight of REG. Above 0, each image's latents gain the teacher's class token, which is
    denoised too."""

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        if not (self.repa_weight or self.reg_weight):
            raise ValueError("it would do nothing. Set repa_weight or reg_weight above 0.")
        if bool(self.repa_weight) != bool(self.layer):
            raise ValueError("REPA needs both its layer and a repa_weight above 0.")
        return self


class PromptSection(Section):
    text: str
    """The prompt. A text alone stands for the entry."""
    image: Location | None = None
    """An image to edit or to ask about."""
    task: PromptTask = "auto"
    """What to do with it. With `auto`, `sample.task` decides."""


@also_reads(str)
def text_alone(value: Any) -> Any:
    return {"text": value} if isinstance(value, str) else value


class UnifiedSample(TextSampleSection):
    prompts: tuple[Annotated[PromptSection, BeforeValidator(text_alone)], ...] = ()  # type: ignore[assignment]
    task: PromptTask = "auto"
    """For prompts that name none. `auto` answers about an image, and otherwise generates one."""
    size: ImageSize | None = None
    """Width and height. By default the edited image's, or the largest square."""
    solver: Solver = "euler"
    """How the flow is integrated. `dpm` is second-order DPM-Solver++."""
    steps: Count = 49
    """Solver steps. The published 50 time points make 49."""
    shift: Positive = 3.0
    """The time shift of the steps."""
    guidance: NonNegative = 4.0
    """The scale of guidance away from the prediction without the text. 1 turns it off."""
    image_guidance: NonNegative | None = None
    """The scale of guidance away from the prediction without the image. By default 2 for
    edits, or else 1."""
    guidance_interval: tuple[Fraction, Fraction] | None = None
    """Guidance applies at these times, where 1 is noise. By default all for edits, or from 0.4."""
    renorm: Renorm | None = None
    """How the guided velocity's norm is capped. By default `text_channel` for edits, or else
    `global`."""
    renorm_min: Fraction = 0.0
    """The least factor that the cap may apply."""
    negative_prompt: str = ""
    """Takes the place of the text that guidance leaves out."""
    think: bool = False
    """BAGEL's think mode: the model writes a plan before an image, or reasons before an answer."""
    think_tokens: Count = 1000
    """Takes the place of `max_tokens` in that mode."""

    def requests(self) -> list[Request]:
        images = self.images or [None] * len(self.prompts)
        return [
            Request(prompt.text, prompt.image or image, prompt)
            for prompt, image in zip(self.prompts, images, strict=True)
        ]

    @model_validator(mode="after")
    def _interval_is_in_order(self) -> Self:
        if self.guidance_interval and self.guidance_interval[0] > self.guidance_interval[1]:
            raise ValueError("guidance_interval must run from low to high.")
        return self


class UnifiedRecipe(Recipe):
    published: ClassVar[Mapping[str, str]] = {}
    """Hub names whose sizes are the defaults, each with the key that holds it."""
    weighs_samples: ClassVar[bool] = True
    parts: ClassVar[tuple[str, ...]] = tuple(PARTS)
    kin: ClassVar[tuple[str, ...]] = ("bagel", "llada_o", "modus")

    model: UnifiedModel = UnifiedModel()
    encoders: EncodersSection = EncodersSection()
    data: UnifiedData
    images: ImagesSection = ImagesSection()
    chat: UnifiedChat = UnifiedChat()
    dropout: DropoutSection = DropoutSection()
    text: TextSection = TextSection()
    flow: FlowSection = FlowSection()
    optimizer: UnifiedOptimizer = UnifiedOptimizer()
    validation: UnifiedValidation = UnifiedValidation()
    sample: UnifiedSample = UnifiedSample()

    def alignment_settings(self) -> AlignmentSection | None:
        return None

    def answer_settings(self, of_likelihood: str) -> Any:
        """The `text` section. Preference tuning takes the reduction that gives a likelihood."""
        return self.text.model_copy(update={"reduction": of_likelihood} if self.preference else {})

    def completed(self, run: Mapping[str, Any] | None = None) -> Self:
        """A VAE that no weights bring is named, so that its commit is recorded."""
        vae = self.encoders.vae
        if vae is None or vae.path or self.model.init_from or not self.model.generation:
            return self
        stored = (run or {}).get("encoders", {}).get("vae") or {}
        named = vae.model_copy(update={"path": stored.get("path") if run else FLUX})
        return self.model_copy(update={"encoders": self.encoders.model_copy(update={"vae": named})})

    def presets(self) -> Mapping[str, Sequence[str]]:
        """The towers' default sizes are those of the published models."""
        return {name: [f"{key}=null"] for name, key in self.published.items()}

    def sketched(self) -> Self:
        from ds_train.nn.encoders.flux_autoencoder import flux_config_folder

        vae = self.encoders.vae
        if vae is None or vae.path not in (None, FLUX):
            return self
        local = vae.model_copy(update={"path": str(flux_config_folder())})
        return self.model_copy(update={"encoders": self.encoders.model_copy(update={"vae": local})})

    def columns_read(self) -> Collection[str]:
        own = (*IMAGE_COLUMNS, "instruction_list", *INSTRUCTIONS, "record", "plan")
        return (*columns.OF_CONVERSATIONS, *own)

    @model_validator(mode="after")
    def _sources_can_teach(self) -> Self:
        if not (self.text.weight or (self.flow.weight and self.model.generation)):
            raise ValueError("nothing would be learnt. Set text.weight or flow.weight above 0.")
        for source in (*self.data.sources, *self.validation.sources):
            if source.task in ("draw", "edit", "interleave", "think") and not self.model.generation:
                raise ValueError(
                    f"{source.path} has the task {source.task}, but model.generation is off. "
                    "Remove the source."
                )
        return self


class BagelRecipe(UnifiedRecipe):
    published: ClassVar[Mapping[str, str]] = {
        "ByteDance-Seed/BAGEL-7B-MoT": "model.init_from",
        "Qwen/Qwen2.5-7B-Instruct": "model.language.path",
        "HuggingFaceM4/siglip-so400m-14-980-flash-attn2-navit": "model.vision.path",
    }

    @classmethod
    def opens(cls, config: Mapping[str, Any]) -> bool:
        return config.get("llm_config", {}).get("model_type") == "qwen2"
