"""The server over its lifetime: signals, a dead engine, many requests, real weights and images."""

import base64
import contextlib
import io
import json
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers import AutoTokenizer

import fusewright as fw
from tests.support import smollm
from tests.support.environment import DEVICE
from tests.support.models import tiny_config
from tests.support.servers import KEY, chat_tokenizer, eventually, openai, save_chat_model, serving

pytestmark = pytest.mark.slow
SMALL = ("--cache-blocks", 48, "--max-batch-tokens", 512)
LONG = {"max_tokens": 900, "ignore_eos": True}
QUESTIONS = ["What is the capital of France?", "Count to ten.", "Name a fruit. " * 70]


@pytest.fixture
def served(tmp_path):
    with serving(save_chat_model(tmp_path / "model"), tmp_path, *SMALL) as own:
        yield own


def engine_of(served):
    (engine,) = (own for own in served.processes() if "spawn_main" in " ".join(own.cmdline()))
    return engine


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_whole_group_lets_running_requests_end(served, number):
    engine = engine_of(served)
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(served.complete, **LONG)
        streamed = pool.submit(lambda: list(served.complete(stream=True, **LONG)))
        eventually(lambda: served.metric("num_requests_running") == 2)
        os.killpg(served.process.pid, number)
        assert whole.result().usage.completion_tokens == len(streamed.result()) == 900
    assert served.process.wait(30) == (0 if number == signal.SIGTERM else 130)
    assert not engine.is_running()


def test_a_dead_engine_fails_its_requests_and_the_health_check(served):
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(served.complete, **LONG)
        streamed = pool.submit(lambda: list(served.complete(stream=True, **LONG)))
        eventually(lambda: served.metric("num_requests_running") == 2)
        engine_of(served).kill()
        assert whole.exception().status_code == 503
        assert isinstance(streamed.exception(), openai.APIError)
    assert [served.fetch("/health")[0], served.fetch("/v1/completions", '{"prompt": "a"}')[0]] == [503, 503]
    assert served.process.wait(60) == 1


def test_the_engine_shows_no_other_library_s_imports(served):
    log = served.log.read_text()
    assert "Compiling for" in log and "torchao" not in log and "_pytree" not in log


def test_the_engine_does_not_outlive_a_killed_server(served):
    engine = engine_of(served)
    served.process.kill()
    eventually(lambda: not engine.is_running() or engine.status() == "zombie")


def test_10000_requests_lose_nothing_and_keep_memory_flat(served):
    def asked(kind):
        extras = ({}, {"logprobs": 2}, {"frequency_penalty": 1}, {"response_format": {"type": "json_object"}})
        return {
            "prompt": f"request {kind} " * (1 + kind % 5),
            "seed": kind,
            "temperature": kind % 2,
            "max_tokens": 6,
        } | extras[kind // 2 % 4]

    def text(body, stream):
        status, answer = served.fetch("/v1/completions", json.dumps(body | {"stream": stream}))
        assert status == 200, answer
        parts = [
            line.removeprefix("data: ") for line in answer.split("\n\n") if line and "[DONE]" not in line
        ]
        return "".join(json.loads(part)["choices"][0]["text"] for part in parts)

    def one(index):
        chance = random.Random(index)
        kind, fate, stream = chance.randrange(len(expected)), chance.random(), chance.random() < 0.5
        if fate < 0.1:
            body = json.dumps(asked(kind) | chance.choice([{"n": 0}, {"prompt": [-1]}, {"stop": 3}]))
            assert served.fetch("/v1/completions", body[: chance.choice([None, 20])])[0] == 400
        elif fate < 0.2:
            body = json.dumps(asked(kind) | LONG | {"stream": stream})
            with contextlib.closing(served.send("/v1/completions", body)) as connection:
                if stream and chance.random() < 0.5:
                    assert connection.getresponse().readline().startswith(b"data: ")
        else:
            assert text(asked(kind), stream) == expected[kind]

    expected, resident = [text(asked(kind), False) for kind in range(200)], []
    assert len(set(expected)) > 120
    with ThreadPoolExecutor(32) as pool:
        for first in range(0, 10_000, 1000):
            list(pool.map(one, range(first, first + 1000)))
            resident.append(sum(process.memory_info().rss for process in served.processes()))
    print("resident MiB after each 1,000:", [size >> 20 for size in resident])
    eventually(lambda: served.metric("num_requests_running") + served.metric("num_requests_waiting") == 0)
    assert resident[-1] < 1.03 * resident[1]
    assert "Traceback" not in served.log.read_text()


def test_the_compiled_engine_is_warm_and_answers_as_stock(tmp_path):
    model, tokenizer, expected = smollm.load(torch.float32), AutoTokenizer.from_pretrained(smollm.NAME), []
    for text in QUESTIONS:
        chat = [{"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs.to(model.device), max_new_tokens=12, do_sample=False)
        expected.append(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
    options = ("--dtype", "float32", "--config", "fuse_attention=true", "--report", tmp_path / "report")
    with serving(smollm.NAME, tmp_path, *SMALL, *options) as served, ThreadPoolExecutor(8) as pool:
        assert [
            own.choices[0].message.content for own in pool.map(served.chat, QUESTIONS * 4)
        ] == expected * 4
        answer = served.complete("1, 2, 3, 4,", stop="7").choices[0]
        assert (answer.text, answer.finish_reason) == (" 5, 6, ", "stop")
    report = fw.Report.from_dict(json.loads((tmp_path / "report").read_text()))
    assert (len(report.graphs), report.notes) == (3, [])
    assert "Recompiling" not in served.log.read_text()


def test_lm_eval_scores_as_on_the_model_itself(tmp_path):
    pytest.importorskip("lm_eval")
    sums = [
        {"q": f"{a} + {b} =", "a": str(a + b), "options": [str(a + b + own) for own in (0, 1, -1)]}
        for a in range(1, 7)
        for b in range(1, 7)
    ]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, sums)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "sums.jsonl")}}}
    common = data | {"test_split": "test", "doc_to_text": "10 + 10 = 20\n{{q}}"}
    tasks = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": "options",
            "doc_to_target": 0,
            "metric_list": [{"metric": "acc"}],
        },
        "write": {
            "output_type": "generate_until",
            "doc_to_target": " {{a}}",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6, "do_sample": False},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | task | {"task": name}))

    def scored(kind, arguments):
        options = [
            "--model",
            kind,
            "--model_args",
            arguments,
            "--tasks",
            "choose,write",
            "--include_path",
            tmp_path,
        ]
        options += ["--log_samples", "--output_path", tmp_path / kind, "--device", DEVICE]
        subprocess.run(
            [sys.executable, "-m", "lm_eval", *map(str, options)],
            env=os.environ | {"OPENAI_API_KEY": KEY},
            check=True,
        )
        files = (next((tmp_path / kind).rglob(f"samples_{name}_*")) for name in tasks)
        return [
            sorted(map(json.loads, file.read_text().splitlines()), key=lambda own: own["doc_id"])
            for file in files
        ]

    with serving(smollm.NAME, tmp_path, *SMALL, "--dtype", "float32") as served:
        ours = scored(
            "local-completions",
            f"model={smollm.NAME},base_url={served.client.base_url}completions,num_concurrent=16",
        )
    direct = scored("hf", f"pretrained={smollm.NAME},dtype=float32")
    for found, expected in zip(ours[0], direct[0], strict=True):
        likelihoods = [[float(own[0]) for own in sample["filtered_resps"]] for sample in (found, expected)]
        assert likelihoods[0] == pytest.approx(likelihoods[1], abs=1e-3)
    scores = [
        [
            sum(own[metric] for own in samples)
            for samples, metric in zip(run, ("acc", "exact_match"), strict=True)
        ]
        for run in (ours, direct)
    ]
    print("right of", len(sums), scores)
    assert [own["filtered_resps"] for own in ours[1]] == [own["filtered_resps"] for own in direct[1]]
    assert scores[0] == scores[1]
    assert min(scores[0]) > 0


def test_an_image_is_read_from_the_request_and_from_nowhere_else(tmp_path):
    from PIL import Image

    tokenizer = chat_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    vision = transformers.CLIPVisionConfig(
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=8,
        patch_size=4,
        initializer_factor=10.0,
    )
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=tiny_config("llama", vocab_size=272),
        image_token_index=len(tokenizer) - 1,
        initializer_range=1.0,
    )
    model = transformers.LlavaForConditionalGeneration(config).to(DEVICE).eval()
    template = "{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}"
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    processor = transformers.LlavaProcessor(
        images, tokenizer, 4, "default", template, num_additional_image_tokens=1
    )
    for own in (model, processor):
        own.save_pretrained(tmp_path / "model")

    def logprob(url):
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
        return served.chat(parts, logprobs=True, max_tokens=2).choices[0].logprobs.content[0].logprob

    with serving(str(tmp_path / "model"), tmp_path) as served:
        for color in ("red", "blue"):
            (image := Image.new("RGB", (8, 8), color)).save(file := io.BytesIO(), "PNG")
            inputs = processor(text="<image>What?", images=image, return_tensors="pt").to(DEVICE)
            expected = model(**inputs).logits[0, -1].log_softmax(-1).max().item()
            assert logprob(
                f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
            ) == pytest.approx(expected, abs=1e-3)
        image.save(tmp_path / "private.png")
        for url in (
            str(tmp_path / "private.png"),
            f"{served.client.base_url}models",
            "data:image/png;base64,AAAA",
        ):
            with pytest.raises(openai.BadRequestError):
                logprob(url)
        assert served.chat().usage.completion_tokens == 12
