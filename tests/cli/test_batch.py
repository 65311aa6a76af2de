"""`tokenwire batch`, as a process."""

import json
import signal

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from harness.processes import BIN, Process, free_port, wait_for
from tests.support.commands import refusal, scripted_server, tokenwire
from tests.support.server import CHAT, COMPLETIONS, HI

# The result of `line("a")`, in version 1 of the ids. Every later release must resume from it.
STORED = (
    '{"id":"batch_req_v1_102f04afed71227a8c290115","custom_id":"a","response":'
    '{"status_code":200,"request_id":"1","body":{"kept":true}},"error":null}\n'
)


def line(custom_id, url=CHAT, **fields):
    body = {"messages": HI, "max_tokens": 2} if url == CHAT else {}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body | fields})


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(source, output):
    def batch(server, *options):
        done = tokenwire("batch", source, "-o", output, "--target", server.target, *options)
        assert b"Traceback" not in done.stderr
        return done.returncode, done.stderr.decode(), results_in(output)

    return batch


def results_in(output):
    return [json.loads(text) for text in output.read_bytes().splitlines()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(start, batch, source, encoding):
    server = start(api_keys=["sesame"], max_sequences=1)
    server.say("Hé\u2028llo")
    lines = [line("é", max_tokens=50, store=True), "", line("b", COMPLETIONS, prompt="Hi"), "  "]
    source.write_bytes("\r\n".join(lines).encode(encoding))
    status, printed, (chat, completion) = batch(server, "--api-key", "sesame")
    assert status == 0
    assert "2 of 2 answered" in printed
    assert "store was not applied, in 1 of" in printed
    assert (chat["custom_id"], chat["error"], chat["response"]["status_code"]) == ("é", None, 200)
    assert ChatCompletion(**chat["response"]["body"]).choices[0].message.content == "Hé\u2028llo"
    assert Completion(**completion["response"]["body"]).choices[0].text == "Hé\u2028llo"


def test_each_bad_line_gets_its_own_error_and_is_done_once_it_is_mended(server, batch, source):
    bad = {
        "{": "is not valid JSON",
        "[]": "must be an object",
        '{"url": "/v1/completions"}': "custom_id: is required",
        line("good"): "custom_id: is also that of line 1",
        line("url", "/v1/\x1b[2J"): "url: must be one of",
        line("stream", stream=True): "body.stream: must not be true",
        line("hot", temperature=9): "temperature: must be from 0 to 2",
        line("latin").replace("Hi", "\udce9"): "is not UTF-8",
        line("nan", temperature=float("nan")): "the body is not valid JSON",
        line("cut", stop="\ud83d"): "the body",
        "a" * (33 << 20): "is longer than",
    }
    lines = [line("good"), *bad, line("last")]
    source.write_bytes("\n".join(lines).encode(errors="surrogateescape"))
    status, printed, (first, *failed, last) = batch(server)
    assert (status, first["error"], last["error"]) == (1, None, None)
    assert "11 failed" in printed
    assert "\x1b" not in printed
    for number, (result, problem) in enumerate(zip(failed, bad.values(), strict=True), 2):
        assert result["error"]["message"].startswith(f"line {number}: {problem}")
    assert [result["custom_id"] for result in failed[7:10]] == ["latin", "nan", "cut"]
    assert failed[6]["response"]["body"]["error"]["param"] == "temperature"
    source.write_text("\n".join([line("last"), line("hot"), line("good")]))
    status, _, again = batch(server)
    assert (status, again[0], again[1]["custom_id"], again[2:]) == (0, last, "hot", [first])
    assert len(server.engine.jobs) == 3


def test_a_stored_result_is_kept_and_a_torn_one_is_done_again(server, batch, source, output):
    source.write_text("\n".join([line("b"), line("a")]))
    output.write_text(STORED + '{"id":"batch_req_v1_00","custom_id":"b","resp')
    status, _, (new, kept) = batch(server)
    assert (status, new["custom_id"], kept) == (0, "b", json.loads(STORED))


def test_the_results_of_another_input_stay_and_are_counted(server, batch, source, output):
    source.write_text(line("b"))
    output.write_text(STORED)
    status, printed, results = batch(server)
    assert (status, [result["custom_id"] for result in results]) == (0, ["a", "b"])
    assert "Earlier results that are not of this input stay at the output's start: 1." in printed


def test_a_line_that_is_added_meanwhile_is_left_to_the_next_run(server, batch, source):
    def add_a_line(job):
        if source.read_text().count("\n") == 1:
            with source.open("a") as file:
                file.write(line("b") + "\n")
        return [[server.eos]]

    source.write_text(line("a") + "\n")
    server.engine.script_for = add_a_line
    status, printed, results = batch(server, "--concurrency", 1)
    assert (status, len(results)) == (1, 1)
    assert "has changed while the batch ran. Run the same command again" in printed
    status, _, results = batch(server)
    assert (status, [result["custom_id"] for result in results]) == (0, ["a", "b"])


def test_files_that_do_not_belong_together_are_left_alone(server, source, output):
    source.write_text(text := line("a", max_tokens=3))
    output.write_text(STORED)
    command = "batch", source, "--target", server.target, "-o"
    assert "another request with the custom_id of line 1" in refusal(*command, output)
    assert "is not the result of a batch" in refusal(*command, source)
    assert (source.read_text(), output.read_text()) == (text, STORED)
    assert "No such file" in refusal(*command, source.parent / "absent/out.jsonl")
    nowhere = f"127.0.0.1:{free_port()}"
    assert "No server is ready" in refusal("batch", source, "-o", output, "--target", nowhere)


def test_each_line_is_answered_once_across_interruptions_and_restarts(source, output):
    count, port = 3000, free_port()
    source.write_text("\n".join(line(str(n), max_tokens=1 + n % 7) for n in range(count)))
    command = BIN / "tokenwire", "batch", source, "-o", output, "--target", f"127.0.0.1:{port}"
    command += "--concurrency", 32

    def after_more_results():
        goal = (output.stat().st_size if output.exists() else 0) + 50_000
        wait_for(lambda: output.exists() and output.stat().st_size > goal, "more results")

    with scripted_server("--grpc-port", port, "--max-sequences", 24) as server:
        for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
            with Process(*command) as job:
                after_more_results()
                if number == signal.SIGINT:
                    job.popen.send_signal(signal.SIGSTOP)  # Or it could finish meanwhile.
                    assert "Another batch is writing" in refusal(*command[1:])
                    job.popen.send_signal(signal.SIGCONT)
                job.popen.send_signal(number)
                assert job.popen.wait(10) == status, job.output
        with Process(*command) as job:
            after_more_results()
            server.popen.kill()
            with scripted_server("--grpc-port", port, "--max-sequences", 24):
                after_more_results()
            with scripted_server("--grpc-port", port):
                assert job.popen.wait(60) == 0, job.output
            assert "waiting for the server" in job.output
    answers = [(r["custom_id"], r["response"]["body"]["usage"]) for r in results_in(output)]
    assert [(name, usage["completion_tokens"]) for name, usage in answers] == [
        (str(n), 1 + n % 7) for n in range(count)
    ]
