"""Real vLLM reads what `save_pretrained` writes after `quantize="fp8"`."""

import pytest
import torch

import fusewright as fw
from tests.support.models import tiny_model, tokens

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "head_dim": 64,
    "initializer_range": 0.06,
}
LOCAL = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


@pytest.mark.parametrize(
    ("family", "experts"), [("qwen3", {}), ("qwen3_moe", {"moe_intermediate_size": 256}), ("mixtral", {})]
)
def test_it_gives_the_same_log_probabilities(family, experts, tmp_path, monkeypatch):
    for name, value in (
        LOCAL | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    ).items():
        monkeypatch.setenv(name, value)
    vllm, ids = pytest.importorskip("vllm"), tokens(1, 129)

    def log_probabilities(model):
        return model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].cpu()

    model = tiny_model(family, **SIZES, **experts)
    exact, ours = log_probabilities(model), log_probabilities(fw.prepare(model, quantize="fp8"))
    model.save_pretrained(tmp_path)
    memory = {"max_model_len": 256, "gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 2**26}
    engine = vllm.LLM(str(tmp_path), skip_tokenizer_init=True, enforce_eager=True, **memory)
    settings = vllm.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    (answer,) = engine.generate({"prompt_token_ids": ids[0].tolist()}, settings, use_tqdm=False)
    steps = zip(answer.prompt_logprobs[1:], ids[0, 1:].tolist(), strict=True)
    theirs = torch.tensor([step[token].logprob for step, token in steps])
    apart, fp8_error = (theirs - ours).abs().mean(), (ours - exact).abs().mean()
    print(
        f"{family}: vLLM is {apart:.3f} from ours, which is {fp8_error:.3f} from bf16"
        f"; the spread is {exact.std():.3f}"
    )
    assert apart <= 2**0.5 * fp8_error  # two roundings, at worst independent
    assert fp8_error < exact.std() / 5
