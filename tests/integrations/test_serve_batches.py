"""A recurrent model is served one batch at a time."""

import json
import os
import queue
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusewright as fw
from fusewright.compat.batching import IS_KNOWN_ENGINE
from tests.support.graphs import FAST_KERNELS
from tests.support.models import tiny_model, tokens
from tests.support.words import word_tokenizer

pytestmark = pytest.mark.skipif(not IS_KNOWN_ENGINE, reason="needs a newer Transformers")
GREEDY = {"max_new_tokens": 6, "eos_token_id": None, "do_sample": False}
GREEDY |= dict.fromkeys(("temperature", "top_k", "top_p"))


def stock_tokens(ids, count):
    out = tiny_model("qwen3_5_text", torch.float32).generate(ids, max_new_tokens=count, do_sample=False)
    return out[0, ids.shape[1] :].tolist()


def test_each_request_of_a_batch_gets_its_own_answer(monkeypatch):
    from fusewright.integrations.serve import batches

    model, results, sizes = (
        fw.optimize(tiny_model("qwen3_5_text", torch.float32), FAST_KERNELS),
        queue.Queue(),
        [],
    )
    monkeypatch.setattr(model.forward, "_compiles", False)
    monkeypatch.setattr(
        batches,
        "generate_batch",
        lambda *call, own=batches.generate_batch: sizes.append(len(call[1])) or own(*call),
    )
    runner = batches.BatchRunner(model, None, lambda *sent: results.put(sent))

    def answers(*requests):
        with model.forward.uncompiled():  # holds up the first batch, so that the rest wait together
            for index, (length, settings, stream) in enumerate(requests):
                runner.generate(index, {"input_ids": tokens(1, length).cpu()}, GREEDY | settings, stream)
        streamed, finished = [], {}
        while len(finished) < len(requests):
            _, new, ended = results.get(timeout=120)
            streamed += new
            finished |= ended
        return [streamed if finished[index] is None else finished[index] for index in range(len(requests))]

    sampled, expected = {"do_sample": True, "temperature": 1.5, "seed": 3}, stock_tokens(tokens(1, 9), 6)
    alone = answers((5, sampled, False))[0]
    mixed = answers(
        (4, {"max_new_tokens": 2}, False),
        (9, {}, True),
        (5, sampled, False),
        (9, {"eos_token_id": [expected[2]]}, False),
    )
    assert mixed == [
        stock_tokens(tokens(1, 4), 2),
        expected,
        alone,
        expected[: expected.index(expected[2]) + 1],
    ]
    assert alone != stock_tokens(tokens(1, 5), 6)
    assert max(sizes) > 1


@pytest.mark.slow
def test_the_server_says_so_and_answers(tmp_path):
    openai = pytest.importorskip("openai")
    tiny_model("qwen3_5_text", torch.float32).save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "fusewright",
        "serve",
        tmp_path,
        "--port",
        port,
        "--report",
        tmp_path / "report",
    ]
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    process = subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0)

    def answer(length):
        prompt = " ".join(f"w{token}" for token in tokens(1, length)[0].tolist())
        return (
            client.completions.create(model=str(tmp_path), prompt=prompt, max_tokens=5, temperature=0)
            .choices[0]
            .text
        )

    try:
        for _ in range(900):
            assert process.poll() is None
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(1)
        with ThreadPoolExecutor() as pool:
            texts = list(pool.map(answer, (4, 9, 6)))
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    expected = [[f"w{token}" for token in stock_tokens(tokens(1, length), 5)] for length in (4, 9, 6)]
    assert [text.split() for text in texts] == expected
    assert "one batch at a time" in json.loads((tmp_path / "report").read_text())["notes"][0]["message"]
