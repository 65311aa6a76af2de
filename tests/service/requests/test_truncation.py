"""What truncate_prompt_tokens keeps, and what it reports."""

import pytest
from tokenizers.processors import TemplateProcessing

from tests.support import files
from tests.support.examples import user
from tokenwire import InvalidRequestError

TEXT = "one two three four five six"


def sent(server):
    return list(server.engine.jobs[-1].prompt.ids)


@pytest.mark.parametrize("frame", ["<s> $A", "<s> $A </s>", "<s> </s> $A", "$A"])
def test_a_text_is_cut_inside_its_special_tokens(start, frame):
    core = files.small_tokenizer(special := ["<s>", "</s>"])
    tokens = [(text, core.token_to_id(text)) for text in special]
    core.post_processor = TemplateProcessing(single=frame, special_tokens=tokens)
    server = start(files.new_folder({"tokenizer.json": core.to_str()}))
    whole = core.encode(TEXT).ids
    for count in (3, 4, 50):
        core.enable_truncation(count, direction="left")
        for wraps in (True, False):
            options = {"truncate_prompt_tokens": count, "add_special_tokens": wraps}
            server.client.complete(TEXT, max_tokens=1, **options)
            assert sent(server) == core.encode(TEXT, add_special_tokens=wraps).ids
        server.client.complete(whole, max_tokens=1, truncate_prompt_tokens=count)
        assert sent(server) == whole[-count:]
    if len(frame.split()) == 3:
        with pytest.raises(InvalidRequestError, match="special tokens around the text take 2"):
            server.client.complete(TEXT, truncate_prompt_tokens=1)


@pytest.mark.parametrize(
    ("folder", "opening"),
    [
        (lambda: files.tekken_file(13), 1),
        (lambda: files.folder_for_template("<bos>{{ messages[0].content }}"), 1),
        (lambda: files.folder_for_template("<bos>{{ messages[0].content }}<bos>"), 0),
    ],
    ids=["the tokenizer's", "the template's", "a turn's marker"],
)
def test_a_chat_keeps_its_bos(start, folder, opening):
    server = start(folder())
    whole = list(server.client.tokenize_chat([user(TEXT)]).token_ids)
    server.client.chat([user(TEXT)], max_tokens=1, truncate_prompt_tokens=4)
    assert sent(server) == whole[:opening] + whole[opening - 4 :]


def test_a_turn_that_is_cut_is_not_reported_as_kept(start):
    server = start(files.tekken_file(13))
    ids = server.say("It is high.")
    reply = server.client.chat([user("Tide?")], return_token_ids=True)
    history = [user("Tide?"), reply, user("Now?"), reply, user("And now?")]
    whole = list(server.client.tokenize_chat(history).token_ids)
    first, second = (at for at in range(len(whole)) if whole[at : at + len(ids)] == ids)
    for cut, kept in ((first, [1, 3]), (first + 1, [3]), (second, [3]), (second + 1, [])):
        options = {"truncate_prompt_tokens": 1 + len(whole) - cut}
        reuse = server.client.chat(history, **options).response.token_reuse
        assert (reuse.kept, reuse.reencoded) == (kept, [])
        if 1 in kept:
            server.client.chat(history, require_token_reuse=True, **options)
            continue
        with pytest.raises(InvalidRequestError, match=r"messages\[1\].token_ids.*cuts them"):
            server.client.chat(history, require_token_reuse=True, **options)
