"""TokenizerService over the wire."""

import grpc
import pytest

from tests.support import backends, files
from tokenwire import InvalidRequestError
from tokenwire.v1.tokenizer_pb2 import DetokenizeStreamRequest

V3 = files.MISTRAL_V3


def test_adding_and_reading_special_tokens_are_separate_switches(start):
    client, reference = start(V3).client, backends.backend(V3.name)

    def ids(**switches):
        return list(client.tokenize("[INST]", **switches).token_ids)

    assert ids() == reference.wrap("[INST]")
    assert ids(add_special_tokens=False) == reference.encode("[INST]")
    assert ids(parse_special_tokens=True) == [1, 3]
    assert ids(parse_special_tokens=True, add_special_tokens=False) == [3]


def test_raw_text_is_read_for_markers_on_a_huggingface_backend_unless_told_not_to(server):
    assert server.client.tokenize("<|im_end|>").token_ids == [server.eos]
    assert (
        server.eos not in server.client.tokenize("<|im_end|>", parse_special_tokens=False).token_ids
    )


def test_detokenize_keeps_special_tokens_unless_told_to_skip_them(start):
    client, ids = start(V3).client, [1, *backends.backend(V3.name).encode("ok"), 5, 2]
    assert client.detokenize(ids) == "<s> ok[TOOL_CALLS]</s>"
    assert client.detokenize(ids, skip_special_tokens=False) == "<s> ok[TOOL_CALLS]</s>"
    assert client.detokenize(ids, skip_special_tokens=True) == "ok"


def test_pieces_spellings_and_offsets(server):
    tokens = server.client.tokenize(
        "the 🦩", return_pieces=True, return_spellings=True, return_offsets=True
    )
    assert tokens.pieces == [b"the", b" ", b"\xf0", b"\x9f", b"\xa6", b"\xa9"]
    assert tokens.spellings[:2] == ["the", "Ġ"]
    assert (tokens.start_offsets, tokens.end_offsets) == ([0, 3, 4, 4, 4, 4], [3, 4, 5, 5, 5, 5])


def test_counting_batches_and_cutting_know_no_context_length(start):
    client = start(context_length=16).client
    assert client.count(" the" * 5000) == 5000
    assert [tokens.count for tokens in client.tokenize_batch(["the", "", "the the"])] == [1, 0, 2]
    assert client.truncate("the 🦩 end", 5) == "the "
    assert client.truncate("the 🦩 end", 6) == "the 🦩"
    assert client.truncate("the", 6) == "the"


def test_an_indented_line_decodes_in_two_halves(start):
    client = start(V3).client
    ids = backends.backend(V3.name).encode("    return x + y")
    for cut in range(len(ids)):
        rest = client.detokenize(ids[cut:], context_token_ids=ids[:cut])
        assert client.detokenize(ids[:cut]) + rest == "    return x + y"


def test_a_stream_of_ids_gives_whole_characters(server):
    ids = server.ids("a🦩🦩")[:-1]
    requests = [DetokenizeStreamRequest(token_ids=ids[2:3], context_token_ids=ids[:2])]
    requests += [DetokenizeStreamRequest(token_ids=[i]) for i in ids[3:]]
    responses = server.client.stubs.tokenizer.DetokenizeStream(iter(requests))
    assert [response.text for response in responses] == ["", "", "🦩", "", "", "", "\ufffd"]
    with pytest.raises(grpc.RpcError, match="only in the stream's first request"):
        list(server.client.stubs.tokenizer.DetokenizeStream(iter(requests[:1] * 2)))


def test_an_unknown_id_is_refused_with_its_position(server):
    with pytest.raises(InvalidRequestError) as caught:
        server.client.detokenize([5, server.tokenizer.vocab_size, 6])
    assert caught.value.field == "sequences[0].token_ids[1]"
