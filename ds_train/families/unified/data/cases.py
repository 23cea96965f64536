"""From a sample of any task, even one that lacks its target, to the prompt that asks for that."""

from contextlib import suppress

from ds_train.data.records import columns
from ds_train.data.records.captions import NoCaption
from ds_train.data.records.messages import IMAGE, Message, as_text
from ds_train.data.records.questions import Question, question_in
from ds_train.data.samples import Sample
from ds_train.errors import SkipSample
from ds_train.families.unified.data.documents import DocumentReader, Role, Task
from ds_train.families.unified.recipe import PromptSection, PromptTask, SourceTask, UnifiedRecipe
from ds_train.generation.prompts import Case, Prompt

_QUESTIONS = ("question", "query", "problem")
_INSTRUCTIONS = ("instruction", "edit_prompt")


def read_case(sample: Sample, recipe: UnifiedRecipe, stated: SourceTask) -> Case:
    reader = DocumentReader(sample, recipe)
    task = _task(reader, recipe.sample.task if stated == "auto" else stated)
    if task == Task.ANSWER:
        if reader.named("video"):
            raise SkipSample("it has a video, which can be trained on but not asked about")
        question = question_in(reader.record, sample.files, recipe.chat, len(reader.images()))
        return Case.of(question, sample, reader.images(), _entry("answer"))
    if task in (Task.DRAW, Task.TEXT):
        entry = _entry("draw") if task == Task.DRAW else None
        return Case(Prompt(reader.captions()[0], entry=entry))
    if task == Task.EDIT and not reader.is_edit:  # it has no result
        return Case.of(
            _asking(reader.instructions()[0][0]), sample, reader.images(), _entry("edit")
        )
    *given, _ = reader.entries(task)
    if task == Task.EDIT:  # the last step, after the image that the one before it gave
        given = [[each for each in given if not each.role.is_text][-1], given[-1]]
    text = "".join(options[0] if role == Role.PROMPT else IMAGE for role, options in given)
    images = [options[0] for role, options in given if not role.is_text]
    return Case.of(_asking(text), sample, images, _entry("draw"))


def case_for_targets(sample: Sample, recipe: UnifiedRecipe, is_worded: bool) -> Case:
    """For MODUS. Beside an image, a text is read only for targets that need words."""
    reader, text = DocumentReader(sample, recipe), ""
    images = reader.named("rgb") or reader.images()
    if is_worded or not images:
        with suppress(NoCaption):
            asked = (as_text(reader.record[k]) for k in columns.QUESTIONS if k in reader.record)
            text = next(asked, None) or reader.captions()[0]
    return Case.of(_asking(text), sample, images)


def _task(reader: DocumentReader, stated: SourceTask) -> Task:
    task, keys = reader.task(stated), reader.record.keys()
    if task == Task.THINK:
        task = Task.EDIT if reader.is_edit else Task.DRAW
    elif stated != "auto":
        return task
    if task in (Task.DRAW, Task.TEXT, Task.EDIT) and not keys.isdisjoint(_QUESTIONS):
        return Task.ANSWER
    if task in (Task.DRAW, Task.TEXT) and not keys.isdisjoint(_INSTRUCTIONS):
        return Task.EDIT if task == Task.DRAW else Task.ANSWER
    return task


def _entry(task: PromptTask) -> PromptSection:
    return PromptSection(text="", task=task)


def _asking(text: str) -> Question:
    return Question([Message("user", text)])
