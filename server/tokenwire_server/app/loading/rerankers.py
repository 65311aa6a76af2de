"""Recognises a model that reranks through a prompt, and finds its template and its answers."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from tokenwire_server.app.loading.sources import ModelSources, given_template
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.checkpoint import rerankers
from tokenwire_server.checkpoint.kinds import has_classifier_head, label_count
from tokenwire_server.checkpoint.rerankers import PairPrompt
from tokenwire_server.prompts.jinja.pairs import is_only_for_pairs, sample_prompt
from tokenwire_server.startup import StartupError

log = logging.getLogger(__name__)

_USUAL_ANSWERS = (("no", "yes"), ("No", "Yes"), ("0", "1"))


def find_pair_prompt(
    settings: ServeSettings, sources: ModelSources, flags: Mapping[str, Any]
) -> PairPrompt | None:
    """`flags` are vLLM's, whose --hf-overrides may name the answers."""
    folder, config = sources.checkpoint.folder, sources.checkpoint.config
    has_head = has_classifier_head(config)
    if not sources.checkpoint.weights or (has_head and label_count(config) != 1):
        return None
    named = {**config, **flags.get("hf_overrides", {})}.get("classifier_from_token")
    ids, given = rerankers.stated_answer_ids(folder), given_template(settings)
    template = given or sources.chat_templates().get("default", "")
    # Rerankers often keep their base model's chat template, which they were not trained on.
    if not (
        is_only_for_pairs(template) or ((ids or (named and given)) and sample_prompt(template))
    ):
        if ids or (named and not has_head):
            raise StartupError(rerankers.NEEDS_TEMPLATE)
        return None
    answers = {}
    if not has_head:
        vocabulary = rerankers.read_vocabulary(sources.tokenizer_folder)
        spellings = {token_id: token for token, token_id in vocabulary.items()}
        for token in named or [*map(spellings.get, ids)] or _asked_for(sample_prompt(template)):
            if token not in vocabulary:
                raise StartupError(f"The reranker's answer {token!r} is not in its tokenizer.json.")
            answers[token] = vocabulary[token]
        log.info("The model reranks by its answers %s", " and ".join(map(repr, answers)))
    return PairPrompt(template, answers, bool(given), rerankers.template_variables(folder))


def _asked_for(prompt: str) -> tuple[str, str]:
    words = set(re.findall(r"\w+", prompt))
    for answers in _USUAL_ANSWERS:
        if words.issuperset(answers):
            return answers
    raise StartupError(
        "The reranker's prompt does not show which tokens it answers with. Add them to its "
        'config.json, as in "classifier_from_token": ["no", "yes"].'
    )
