"""Applies `--system-prompt` and `--user-template` to a data set."""

from dataclasses import replace

from sharpserve.evaluation.config import RunConfig
from sharpserve.evaluation.tasks import templates
from sharpserve.evaluation.tasks.loading import DataSet
from sharpserve.evaluation.tasks.templates import PromptTemplate


def build_user_template(config: RunConfig) -> PromptTemplate | None:
    if not (config.system_prompt or config.user_template):
        return None
    return replace(
        templates.CHAT,
        instruction=config.system_prompt or "",
        question_format=config.user_template or templates.CHAT.question_format,
    )


def replace_template(data: DataSet, template: PromptTemplate) -> DataSet:
    return replace(data, task=replace(data.task, template=template))


def has_short_answers(data: DataSet) -> bool:
    """Its metric then accepts an answer under any prompt."""
    return data.task.template in (templates.SHORT_ANSWER, templates.FROM_CONTEXT)


def apply_user_prompt(data: DataSet, config: RunConfig) -> DataSet:
    if not (template := build_user_template(config)):
        return data
    if not has_short_answers(data):
        note = "This task keeps its own prompt, on which its metric depends."
        return replace(data, notes=(*data.notes, note))
    note = "With the given --system-prompt and --user-template, and no few-shot examples."
    return replace(replace_template(data, template), notes=(*data.notes, note))
