"""Checks and reports the task of a model that does not generate text."""

import logging
from importlib.util import find_spec

from tokenwire_server.app.loading import checks
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.checkpoint import Checkpoint
from tokenwire_server.checkpoint.kinds import is_whisper
from tokenwire_server.service.tasks import PoolingTask, RerankTask, Task
from tokenwire_server.startup import StartupError

log = logging.getLogger(__name__)


def require_audio_extra(checkpoint: Checkpoint) -> None:
    if is_whisper(checkpoint.config) and not find_spec("av"):
        raise StartupError(
            "Reading audio files needs Tokenwire's audio extra: pip install '.[audio]' in its "
            "source folder."
        )


def check_task(settings: ServeSettings, task: Task) -> None:
    assert task.engine
    problems = [
        f"{flag} has no effect on a model whose task is to {task.name}. Drop it."
        for flag in checks.generation_flags(settings)
    ]
    if isinstance(task, RerankTask) and not task.engine.pooling.pair_prompt:
        if settings.chat_template:
            problems.append("--chat-template does not show a query and a document. Drop it.")
        if not task.passages.pair:
            problems.append(
                "The model's tokenizer.json does not say how to join a query and a document."
            )
    if problems:
        task.engine.close()
        raise StartupError(problems[0])
    if isinstance(task, PoolingTask):
        length = task.engine.context_length
        log.info("Task: %s (%s, up to %d tokens)", task.name, _result_of(task), length)
    else:
        log.info("Task: %s", task.name)


def _result_of(task: PoolingTask) -> str:
    pooling = task.engine.pooling
    if pooling.task == "embed":
        scaling = "normalized" if pooling.normalized else "not normalized"
        return f"{pooling.mode} pooling, {task.engine.dimensions} dimensions, {scaling}"
    scores = "scores from 0 to 1" if pooling.normalized else "raw scores"
    return f"{len(pooling.labels)} classes, {scores}" if len(pooling.labels) > 1 else scores
