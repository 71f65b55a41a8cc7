"""`fusewright serve` as a process on loopback, and a tiny model that can chat."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fusewright.compat.batching import IS_KNOWN_ENGINE
from tests.support.models import tiny_model
from tests.support.ports import free_port

if not IS_KNOWN_ENGINE:
    pytest.skip("needs a newer Transformers", allow_module_level=True)
openai, psutil = pytest.importorskip("openai"), pytest.importorskip("psutil")

KEY = "sesame"
SCRIPT = [
    "<think>",
    "Hm so",
    "</think>",
    "I will ask.",
    "<tool_call>",
    '{"name":"add","arguments":{"a":1}}',
    "</tool_call>",
]
SECOND_CALL = '<tool_call>{"name":"add","arguments":{"a":2}}</tool_call>'
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}{{ greeting }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.a }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\\n' }}"
)


def chat_tokenizer():
    """A token for each byte, and one for each line of the `SCRIPT`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    own = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    own.pre_tokenizer, own.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    own.add_tokens([*SCRIPT, SECOND_CALL])
    own.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=own, eos_token="<|im_end|>", chat_template=TEMPLATE)


def chat_model(family="qwen3", **changes):
    tokenizer = chat_tokenizer()
    return tiny_model(
        family, torch.float32, vocab_size=len(tokenizer) + 6, eos_token_id=tokenizer.eos_token_id, **changes
    )


def save_chat_model(folder, family="qwen3"):
    chat_model(family).save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return str(folder)


@dataclass
class Served:
    name: str
    process: subprocess.Popen
    port: int
    log: Path

    def __post_init__(self):
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=KEY, max_retries=0)

    def chat(self, text="Hi", **options):
        """Fields that the client lacks are passed on as they are."""
        given = {
            "model": self.name,
            "messages": [{"role": "user", "content": text}],
            "stream": options.pop("stream", False),
        }
        return self.client.chat.completions.create(**given, extra_body={"max_tokens": 12} | options)

    def complete(self, prompt="Once", **options):
        given = {"model": self.name, "prompt": prompt, "stream": options.pop("stream", False)}
        return self.client.completions.create(**given, extra_body={"max_tokens": 12} | options)

    def send(self, path, body=None, **headers):
        """The connection, with no answer read yet."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        usual = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        connection.request(
            "GET" if body is None else "POST",
            path,
            body,
            usual | {name.replace("_", "-"): own for name, own in headers.items()},
        )
        return connection

    def fetch(self, path, body=None, **headers):
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name):
        lines = self.fetch("/metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))

    def processes(self):
        return [parent := psutil.Process(self.process.pid), *parent.children(recursive=True)]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextlib.contextmanager
def serving(name, folder, *options):
    port = free_port()
    command = [sys.executable, "-m", "fusewright", "serve", name, "--port", port, "--api-key", KEY, *options]
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            env=environment | {"TORCH_LOGS": "recompiles", "OMP_NUM_THREADS": "1"},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def listens():
        assert process.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        eventually(listens, 1500)
        yield Served(name, process, port, folder / "log")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
