"""Every field of a request, through the official client, against the model in stock Transformers."""

import contextlib
import json
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks import serving as load_client
from tests.support.servers import (
    KEY,
    SCRIPT,
    SECOND_CALL,
    chat_model,
    chat_tokenizer,
    eventually,
    openai,
    save_chat_model,
    serving,
)

CONTEXT, BODY, SEQUENCES = 400, 20_000, 12
TOKENIZER = chat_tokenizer()
ADD = {
    "name": "add",
    "parameters": {"type": "object", "properties": {"a": {"$ref": "#/$defs/digit"}}, "required": ["a"]},
}
ADD["parameters"] |= {"additionalProperties": False, "$defs": {"digit": {"enum": [1, 2, 3]}}}
NOW = {"name": "now", "parameters": {"type": "object", "additionalProperties": False}}
TOOLS = [{"type": "function", "function": own} for own in (ADD, NOW)]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "sum", "schema": ADD["parameters"]}}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    limits = (
        "--max-model-len",
        CONTEXT,
        "--max-body-bytes",
        BODY,
        "--max-requests",
        8,
        "--max-queue",
        SEQUENCES - 8,
    )
    with serving(
        save_chat_model(folder / "model"), folder, "--cache-blocks", 32, "--max-batch-tokens", 256, *limits
    ) as own:
        yield own


@pytest.fixture(scope="module")
def stock():
    return chat_model()


def logprobs_of(model, ids):
    return model(torch.tensor([ids], device=model.device)).logits[0].log_softmax(-1).cpu()


def greedy(
    model, prompt, repetition_penalty=1, presence_penalty=0, frequency_penalty=0, logit_bias=(), count=12
):
    ids, answer = TOKENIZER(prompt).input_ids, []
    for _ in range(count):
        scores = model(torch.tensor([ids + answer], device=model.device)).logits[0, -1].cpu()
        for token, bias in dict(logit_bias).items():
            scores[int(token)] += bias
        for token in set(ids + answer):
            scores[token] *= repetition_penalty if scores[token] < 0 else 1 / repetition_penalty
        for token, times in Counter(answer).items():
            scores[token] -= presence_penalty + frequency_penalty * times
        answer.append(int(scores.argmax()))
    return answer


def scripted(*lines):
    """Biases put these tokens in order, and the penalty lets each come only once."""
    ids = TOKENIZER.convert_tokens_to_ids(list(lines))
    bias = {str(token): 100 - 8 * index for index, token in enumerate(ids)}
    return {"logit_bias": bias, "repetition_penalty": 100, "max_tokens": len(lines)}


def summary(answer):
    """Of a whole answer or of its chunks: each choice's parts, joined, and the usage."""
    choices, usage = defaultdict(lambda: defaultdict(list)), None
    for chunk in answer if isinstance(answer, openai.Stream) else [answer]:
        usage = chunk.usage or usage
        for choice in chunk.model_dump(exclude_none=True)["choices"]:
            own, parts = choices[choice["index"]], choice.get("message") or choice.get("delta") or {}
            for name, text in (parts | choice).items():
                own[name] += (
                    text if name in ("text", "content", "reasoning_content", "finish_reason", "role") else ""
                )
            own["calls"] += [call["function"] for call in parts.get("tool_calls", ())]
            for name, items in choice.get("logprobs", {}).items():
                own[f"logprobs.{name}"] += json.loads(
                    json.dumps(items), parse_float=lambda text: pytest.approx(float(text), abs=1e-3)
                )
    return {
        index: {name: own for name, own in parts.items() if own} for index, parts in choices.items()
    }, usage


def exact(item):
    """Without the tolerances, for the other side of a comparison."""
    if isinstance(item, dict):
        return {name: exact(own) for name, own in item.items()}
    return type(item)(map(exact, item)) if isinstance(item, list | tuple) else getattr(item, "expected", item)


LETTERS = {str(token): 6 for token in TOKENIZER("abcdefg").input_ids}
PENALTIES = [
    {"repetition_penalty": 1.8},
    {"presence_penalty": 1.5},
    {"frequency_penalty": 0.6},
    {"frequency_penalty": -2},
]
SAMPLED = {"temperature": 1.5, "seed": 7}
ON_BOTH_ROUTES = [
    {},
    SAMPLED,
    SAMPLED | {"n": 3, "top_k": 5, "top_p": 0.9, "min_p": 0.1},
    {"logit_bias": LETTERS, "repetition_penalty": 1.3, "presence_penalty": 1, "frequency_penalty": 0.5},
    SAMPLED | {"logit_bias": LETTERS, "stop": ["ab", "c"], "n": 2},
    SAMPLED | {"response_format": SCHEMA},
    SAMPLED | {"response_format": {"type": "json_object"}},
]
CASES = [
    *((route, own) for route in ("chat", "complete") for own in ON_BOTH_ROUTES),
    ("chat", SAMPLED | {"logprobs": True, "top_logprobs": 3}),
    ("chat", scripted(*SCRIPT) | {"tools": TOOLS}),
    ("chat", SAMPLED | {"tools": TOOLS, "tool_choice": "required", "max_tokens": 60}),
    ("complete", {"echo": True}),
    ("complete", SAMPLED | {"echo": True, "logprobs": 2, "prompt": ["Ä", "two words"]}),
]


def test_streamed_whole_and_in_a_mixed_batch_are_equal(served):
    def ask(case, stream=False):
        return summary(
            getattr(served, case[0])(**case[1], stream=stream, stream_options={"include_usage": True})
        )

    alone = list(map(ask, CASES))
    with ThreadPoolExecutor(4) as pool:
        for stream in (False, True):
            assert exact(list(pool.map(ask, CASES, [stream] * len(CASES)))) == alone
    assert len({str(exact(own)) for own in alone}) == len(CASES)


@pytest.mark.parametrize("options", PENALTIES, ids=str)
def test_penalties_and_biases(served, stock, options):
    expected = greedy(stock, "a cab", logit_bias=LETTERS, **options)
    assert expected != greedy(stock, "a cab", logit_bias=LETTERS)
    assert served.complete("a cab", logit_bias=LETTERS, **options).choices[0].text == TOKENIZER.decode(
        expected
    )


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}], ids=str)
def test_each_filter_can_make_sampling_greedy(served, stock, options):
    answer = served.complete(logit_bias=LETTERS, **SAMPLED | options)
    assert answer.choices[0].text == TOKENIZER.decode(greedy(stock, "Once", logit_bias=LETTERS))
    assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", 16)
    assert answer.choices[0].text != served.complete(logit_bias=LETTERS, **SAMPLED).choices[0].text


def test_seeds_and_choices_differ(served):
    answers = [
        served.complete(temperature=1.5, logit_bias=LETTERS, n=3, seed=seed) for seed in (1, 2, None, None)
    ]
    assert len({choice.text for answer in answers for choice in answer.choices}) == 12
    assert (answers[0].usage.prompt_tokens, answers[0].usage.completion_tokens) == (4, 36)


def test_stop_strings_and_stop_tokens(served):
    answer = served.complete(**scripted(*SCRIPT[:4]) | {"max_tokens": 9}, stop=["never", "so</th"])
    assert (answer.choices[0].text, answer.choices[0].finish_reason, answer.usage.completion_tokens) == (
        "<think>Hm ",
        "stop",
        3,
    )
    ends = {"logit_bias": {str(TOKENIZER.eos_token_id): 100}}
    assert [served.chat(**ends, ignore_eos=own).usage.completion_tokens for own in (False, True)] == [1, 12]
    assert served.chat(max_completion_tokens=3).usage.completion_tokens == 3


def test_echo_scores_a_prompt_as_lm_eval_asks(served, stock):
    prompts = [TOKENIZER(text).input_ids for text in ("One<|im_end|> two é", "x")]
    for count in (0, 1):
        answer = served.complete(prompts, echo=True, logprobs=1, max_tokens=count, temperature=0)
        for ids, choice in zip(prompts, answer.choices, strict=True):
            every, found = logprobs_of(stock, ids), choice.logprobs
            expected = [*every[range(len(ids) - 1), ids[1:]].tolist(), *every[-1:].amax(1).tolist()[:count]]
            assert found.token_logprobs == [None, *(pytest.approx(own, abs=1e-3) for own in expected)]
            assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(
                every.amax(1).tolist()[: len(expected)], abs=1e-3
            )
            assert choice.text.startswith(TOKENIZER.decode(ids))
    assert answer.choices[0].logprobs.tokens[2:11] == [
        "e",
        "<|im_end|>",
        *" two ",
        "bytes:\\xc3",
        "bytes:\\xa9",
    ]
    assert served.complete("abc", echo=True, logprobs=0, max_tokens=1).choices[0].logprobs.text_offset == [
        0,
        1,
        2,
        3,
    ]


def test_a_chat_s_logprobs_are_the_model_s_own(served, stock):
    answer = served.chat(
        logprobs=True, top_logprobs=4, logit_bias=LETTERS, chat_template_kwargs={"greeting": "Yo"}, **SAMPLED
    )
    prompt = TOKENIZER("Yo<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n").input_ids
    first, every = answer.choices[0].logprobs.content[0], logprobs_of(stock, prompt)[-1]
    assert first.logprob == pytest.approx(every[TOKENIZER(first.token).input_ids].item(), abs=1e-3)
    assert [top.logprob for top in first.top_logprobs] == pytest.approx(
        every.topk(4).values.tolist(), abs=1e-3
    )
    assert (bytes(first.bytes).decode(), len(answer.choices[0].logprobs.content)) == (first.token, 12)


def test_response_format(served):
    choices = served.chat(
        response_format=SCHEMA, n=8, max_tokens=30, ignore_eos=True, temperature=20, seed=0
    ).choices
    assert {choice.finish_reason for choice in choices} == {"stop"}
    assert 1 < len({json.loads(choice.message.content)["a"] for choice in choices}) <= 3
    closing = {str(TOKENIZER("}").input_ids[0]): 100}
    assert (
        served.complete(response_format={"type": "json_object"}, logit_bias=closing).choices[0].text == "{}"
    )


def test_tool_calls_that_the_model_writes(served):
    def message(*lines, **options):
        own = served.chat(tools=TOOLS, **scripted(*lines), **options).choices[0].message
        return (
            own.content,
            own.reasoning_content,
            [json.loads(call.function.arguments) for call in own.tool_calls or ()],
        )

    assert message(*SCRIPT, SECOND_CALL) == ("I will ask.", "Hm so", [{"a": 1}, {"a": 2}])
    assert message(*SCRIPT, SECOND_CALL, parallel_tool_calls=False)[2] == [{"a": 1}]
    assert message(*SCRIPT[:5], "x", SCRIPT[6]) == ("I will ask.<tool_call>x</tool_call>", "Hm so", [])
    assert message(*SCRIPT[:5], "{") == ("I will ask.<tool_call>{", "Hm so", [])


def test_tool_calls_that_the_request_demands(served):
    named = {"type": "function", "function": {"name": "add"}}
    for choice, names in ((named, {"add"}), ("required", {"add", "now"})):
        answer = served.chat(tools=TOOLS, tool_choice=choice, n=10, max_tokens=60, **SAMPLED)
        assert {(own.finish_reason, own.message.content) for own in answer.choices} == {("tool_calls", None)}
        calls = [own.message.tool_calls[0].function for own in answer.choices]
        assert {call.name for call in calls} == names
        assert all(json.loads(call.arguments) in ({}, {"a": 1}, {"a": 2}, {"a": 3}) for call in calls)
    called = served.chat(tools=TOOLS, tool_choice=named, max_tokens=60).choices[0].message
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "4"}
    answer = served.chat(messages=[called.model_dump(), result], tools=TOOLS, tool_choice="none")
    assert answer.usage.prompt_tokens == len(
        TOKENIZER(
            "<|im_start|>assistant\n1<|im_end|>\n<|im_start|>tool\n4<|im_end|>\n<|im_start|>assistant\n"
        ).input_ids
    )


def test_the_responses_route(served):
    script = scripted(*SCRIPT)
    options = {
        "model": served.name,
        "input": "Hi",
        "max_output_tokens": script.pop("max_tokens"),
        "extra_body": script,
    }
    options["tools"] = [{"type": "function", **ADD}]
    whole = served.client.responses.create(**options)
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call"]
    events = list(served.client.responses.create(**options, stream=True))
    assert (
        whole.output_text
        == "".join(own.delta for own in events if own.type == "response.output_text.delta")
        == "I will ask."
    )
    for name, value in (("previous_response_id", "resp_1"), ("input", [3]), ("n", 2)):
        with refused(name):
            served.client.responses.create(**options | {"extra_body": {name: value}})


@contextlib.contextmanager
def refused(name, kind=openai.BadRequestError):
    with pytest.raises(kind) as refusal:
        yield
    assert set(refusal.value.body) == {"message", "type", "param", "code"}
    assert refusal.value.param == name
    assert refusal.value.body["message"].startswith(name or "")


BAD = {
    "n": [0, SEQUENCES + 1, True],
    "max_tokens": [-1, 0, 1.5, CONTEXT, 10**30],
    "temperature": [-1, "hot", 1e308],
    "top_p": [1.1],
    "top_k": [-2, 0.5],
    "min_p": [2],
    "seed": ["x", 2**64],
    "stop": [[""], 3, ["a"] * 17],
    "repetition_penalty": [0],
    "presence_penalty": [3],
    "frequency_penalty": [[]],
    "logit_bias": [{"x": 1}, {"999": 1}, {"-1": 1}, {"1": 101}, []],
    "logprobs": [21, "yes"],
    "response_format": [
        "json",
        {"type": "json_schema"},
        *(
            {"type": "json_schema", "json_schema": {"schema": own}}
            for own in ({"type": "cat"}, {"$ref": "#/no"}, {"enum": []})
        ),
    ],
    "stream_options": [3],
    "best_of": [2],
    "no_such_field": [1],
}
BAD_CHAT = {
    "messages": [
        [],
        [{"content": "no role"}],
        [{"role": "user", "content": 3}],
        [{"role": "user", "content": "x" * CONTEXT}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
        [{"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{"}}]}],
    ],
    "top_logprobs": [2],
    "tools": [[{}], [{"type": "function", "function": {"name": 'a"b'}}]],
    "tool_choice": ["required", "any", {"type": "function", "function": {"name": "unknown"}}],
    "chat_template_kwargs": [{"chat_template": "{{ 1 }}"}, {"tokenize": True}],
    "echo": [True],
}
BAD_COMPLETION = {
    "prompt": ["", [], [[]], [-1], [10**40], [1, "a"], {}, "x" * CONTEXT, "x" * 19_000],
    "suffix": ["end"],
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "own"), [("chat", BAD_CHAT), ("complete", BAD_COMPLETION)], ids=["chat", "complete"]
)
def test_a_bad_value_gets_400_with_its_name(served, route, own, stream):
    for name, values in (BAD | own).items():
        for value in values:
            with refused(name):
                getattr(served, route)(stream=stream, **{name: value})
    assert "Traceback" not in served.log.read_text()


def test_values_that_ask_for_nothing_are_accepted(served):
    neutral = {
        "n": 1,
        "logprobs": False,
        "best_of": 1,
        "top_k": -1,
        "stop": None,
        "user": "me",
        "tool_choice": "none",
    }
    assert served.chat(**neutral).choices == served.chat().choices


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        *(
            ("/v1/completions", own, {}, 400)
            for own in (b"{not json", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b"[" * 9000)
        ),
        ("/v1/completions", b'{"prompt": "a", "top_p": NaN}', {}, 400),
        ("/v1/completions", b'{"prompt": "a", "model": "other"}', {}, 404),
        ("/v1/completions", b'{"prompt": "a"}', {"Content_Type": "text/plain"}, 415),
        ("/v1/completions", b"", {"Content_Length": "999999999"}, 413),
        ("/v1/completions", (b" " * BODY, b"{}"), {}, 413),
        *(
            (path, body, {"Authorization": own}, 401)
            for own in ("", "Bearer é", "sesame")
            for path, body in (("/v1/models", None), ("/v1/responses", b"{}"))
        ),
        ("/v1/completions", None, {}, 405),
        ("/v1/embeddings", b"{}", {}, 404),
    ],
    ids=lambda own: str(own)[:24],
)
def test_other_errors_have_openai_s_shape(served, path, body, headers, status):
    found, text = served.fetch(path, body, **headers)
    assert (found, set(json.loads(text)["error"])) == (status, {"message", "type", "param", "code"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_429_until_its_client_has_gone(served, stream):
    body = {"prompt": "a", "n": SEQUENCES, "max_tokens": CONTEXT - 1, "ignore_eos": True, "stream": stream}
    eventually(lambda: served.metric("num_requests_running") == 0)
    ended = served.metric("request_success_total")
    with contextlib.closing(served.send("/v1/completions", json.dumps(body))):
        eventually(lambda: served.metric("num_requests_running") > 0)
        with refused(None, openai.RateLimitError):
            served.complete()
    eventually(lambda: served.metric("num_requests_running") + served.metric("num_requests_waiting") == 0)
    assert served.metric("request_success_total") == ended
    assert served.complete().usage.completion_tokens == 12


def test_metrics_health_and_models(served):
    names = (
        "prompt_tokens_total",
        "generation_tokens_total",
        "request_success_total",
        "inter_token_latency_seconds_count",
    )
    before = list(map(served.metric, names))
    served.complete()
    assert [served.metric(name) - own for name, own in zip(names, before, strict=True)] == [4, 12, 1, 11]
    assert [served.fetch(path, Authorization="")[0] for path in ("/health", "/metrics")] == [200, 200]
    assert [(own.id, own.max_model_len) for own in served.client.models.list()] == [(served.name, CONTEXT)]
    sockets = [own for process in served.processes() for own in process.net_connections()]
    assert {tuple(own.laddr) for own in sockets if own.status == "LISTEN"} == {("127.0.0.1", served.port)}


def test_the_load_client_counts_what_the_server_does(served):
    before = served.metric("generation_tokens_total")
    figures = load_client.measure(f"http://127.0.0.1:{served.port}", KEY, 2, 3, 20, 4)
    assert served.metric("generation_tokens_total") - before == 2 * 8 + 3 * 4
    assert 0 < figures["ttft_ms"] <= figures["p99_ttft_ms"]
