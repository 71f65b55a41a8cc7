"""`fusewright serve` as a process on loopback, met by the official client."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import fusewright as fw
from fusewright.compat.batching import IS_KNOWN_ENGINE
from tests.support import smollm

openai, psutil = pytest.importorskip("openai"), pytest.importorskip("psutil")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not IS_KNOWN_ENGINE, reason="needs a newer Transformers"),
]
CONTEXT, START_SECONDS = 512, 1500
QUESTIONS = ["What is the capital of France?", "Count to ten.", "Name a fruit. " * 70]


@dataclass
class Served:
    process: subprocess.Popen
    port: int
    report: Path
    log: Path

    def __post_init__(self):
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key="-", max_retries=0)

    def chat(self, text, tokens=12, **options):
        messages = [{"role": "user", "content": text}]
        return self.client.chat.completions.create(
            model=smollm.NAME, messages=messages, max_tokens=tokens, **{"temperature": 0} | options
        )

    def answer(self, text, stream=False, **options):
        if stream:
            chunks = self.chat(text, stream=True, **options)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
        return self.chat(text, **options).choices[0].message.content

    def processes(self):
        return [parent := psutil.Process(self.process.pid), *parent.children(recursive=True)]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--port", port, "--cache-blocks", 48, "--max-model-len", CONTEXT, "--dtype", "float32"]
    command = [
        sys.executable,
        "-m",
        "fusewright",
        "serve",
        smollm.NAME,
        *options,
        "--report",
        folder / "report",
    ]
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            env=environment | {"TORCH_LOGS": "recompiles"},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        for _ in range(START_SECONDS):
            assert process.poll() is None, (folder / "log").read_text()
            with contextlib.suppress(OSError):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                break
            time.sleep(1)
        yield Served(process, port, folder / "report", folder / "log")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def expected():
    """The unmodified model's answers. In fp32, rounding does not change them."""
    model, tokenizer, answers = smollm.load(torch.float32), AutoTokenizer.from_pretrained(smollm.NAME), {}
    for text in QUESTIONS:
        chat = [{"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs.to(model.device), max_new_tokens=12, do_sample=False)
        answers[text] = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return answers


@contextlib.contextmanager
def refused(name):
    with pytest.raises(openai.BadRequestError) as refusal:
        yield
    assert refusal.value.body["message"].startswith(name)


def test_it_is_compiled_when_ready_and_listens_on_loopback(served):
    report = fw.Report.from_dict(json.loads(served.report.read_text()))
    assert len(report.graphs) == 3 and report.notes == []
    sockets = [own for process in served.processes() for own in process.net_connections()]
    assert {tuple(own.laddr) for own in sockets if own.status == "LISTEN"} == {("127.0.0.1", served.port)}


@pytest.mark.parametrize("stream", [False, True])
def test_it_answers_as_the_unmodified_model_does(served, expected, stream):
    assert {text: served.answer(text, stream) for text in QUESTIONS} == expected


def test_a_load_client_gets_answers_of_the_length_that_it_asks_for(served):
    ended = served.chat(QUESTIONS[0], 20)
    forced = served.chat(QUESTIONS[0], 20, extra_body={"ignore_eos": True, "repetition_penalty": 1.0})
    assert ended.usage.completion_tokens < forced.usage.completion_tokens == 20


def test_temperature_samples_and_a_seed_repeats_whatever_else_is_in_the_batch(served, expected):
    def sampled(seed):
        return served.answer(QUESTIONS[1], temperature=1.5 if seed else 0, seed=seed)

    alone = [sampled(seed) for seed in range(4)]
    assert alone[0] == expected[QUESTIONS[1]]
    assert len(set(alone)) == 4
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(sampled, [*range(4)] * 2)) == alone * 2
    assert len({served.answer(QUESTIONS[1], temperature=1.5) for _ in range(3)}) > 1


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_ends_before_its_stop_string(served, expected, stream):
    whole = expected[QUESTIONS[0]]
    assert (
        served.answer(QUESTIONS[0], stream, stop=["never said", "al of Fr"])
        == whole[: whole.index("al of Fr")]
    )
    assert served.answer(QUESTIONS[0], stream, stop="never said") == whole


def test_a_completion_stops_too_and_says_why(served):
    options = {"model": smollm.NAME, "prompt": "1, 2, 3, 4,", "max_tokens": 40, "temperature": 0}
    answer = served.client.completions.create(**options, stop="7")
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (" 5, 6, ", "stop")
    assert answer.usage.completion_tokens == 8
    for name, value in (("echo", True), ("logprobs", 0), ("suffix", "end")):
        with refused(name):
            served.client.completions.create(**options, **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 2),
        ("max_tokens", -1),
        ("max_tokens", CONTEXT),
        ("tools", [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]),
        ("messages", [{"content": "no role"}]),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_is_not_honored_gets_400_with_its_name(served, name, value, stream):
    with refused(name):
        served.chat(QUESTIONS[0], stream=stream, extra_body={name: value})


def test_the_responses_route_is_held_to_the_same(served, expected):
    options = {"model": smollm.NAME, "input": QUESTIONS[0], "max_output_tokens": 12}
    assert served.client.responses.create(**options).output_text == expected[QUESTIONS[0]]
    with refused("previous_response_id"):
        served.client.responses.create(**options, previous_response_id="resp_1")


def test_200_requests_lose_nothing_and_keep_memory_flat(served, expected):
    texts, resident = [QUESTIONS[index % 3] for index in range(50)], []
    with ThreadPoolExecutor(16) as pool:
        for _ in range(4):
            assert list(pool.map(served.answer, texts, [False, True] * 25)) == [expected[t] for t in texts]
            resident.append(sum(process.memory_info().rss for process in served.processes()))
    print("resident MiB after each 50:", [size >> 20 for size in resident])
    assert resident[-1] < 1.03 * resident[0]
    assert "Recompiling" not in served.log.read_text()


@pytest.mark.parametrize("body", [b"{not json", b'{"messages": 3}', b"[]"])
def test_it_survives_a_malformed_request(served, expected, body):
    url, headers = f"{served.client.base_url}chat/completions", {"Content-Type": "application/json"}
    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.urlopen(urllib.request.Request(url, body, headers), timeout=60)
    assert refusal.value.code in (400, 422)
    assert served.answer(QUESTIONS[0]) == expected[QUESTIONS[0]]


def test_it_survives_an_over_long_prompt(served, expected):
    with pytest.raises(openai.BadRequestError) as refusal:
        served.chat("word " * 2 * CONTEXT)
    assert f"at most {CONTEXT}" in refusal.value.response.text
    assert served.answer(QUESTIONS[0]) == expected[QUESTIONS[0]]


def test_it_survives_clients_that_disconnect(served, expected):
    for _ in range(4):
        with served.chat("Write a long story.", 400, stream=True) as chunks:
            assert next(chunk for chunk in chunks if chunk.choices[0].delta.content)
    assert served.answer(QUESTIONS[0]) == expected[QUESTIONS[0]]
