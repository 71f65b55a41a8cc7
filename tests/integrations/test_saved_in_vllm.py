"""Real vLLM reads what `save_pretrained` writes after `quantize="fp8"`, also through the plug-in."""

import copy
import json

import pytest
import torch

import fusewright as fw
from fusewright.integrations.vllm import register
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


def log_probabilities(model, ids):
    ids = torch.tensor([ids], device=model.device)
    return model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].cpu()


@pytest.mark.parametrize("plugin", [False, True], ids=["alone", "plugin"])
@pytest.mark.parametrize(
    ("family", "experts"), [("qwen3", {}), ("qwen3_moe", {"moe_intermediate_size": 256}), ("mixtral", {})]
)
def test_it_gives_the_same_log_probabilities(family, experts, plugin, tmp_path, monkeypatch):
    for name, value in (
        LOCAL | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    ).items():
        monkeypatch.setenv(name, value)
    vllm, prompt = pytest.importorskip("vllm"), tokens(1, 129)[0].tolist()
    report = tmp_path / "report.json"
    monkeypatch.setenv("FUSEWRIGHT_VLLM", json.dumps({"report": str(report)}) if plugin else "0")
    register()

    model = tiny_model(family, **SIZES, **experts)
    quantized = fw.prepare(copy.deepcopy(model), quantize="fp8")
    quantized.save_pretrained(tmp_path)
    memory = {"max_model_len": 256, "gpu_memory_utilization": 0.02, "kv_cache_memory_bytes": 2**26}
    graphs = {"compilation_config": {"cudagraph_capture_sizes": [1, 64]}, "max_num_seqs": 1}
    options = graphs | {"enable_prefix_caching": False} if plugin else {"enforce_eager": True}
    engine = vllm.LLM(str(tmp_path), skip_tokenizer_init=True, **memory, **options)
    settings = vllm.SamplingParams(
        max_tokens=48, ignore_eos=True, seed=0, logprobs=0, prompt_logprobs=0, detokenize=False
    )
    for length in (129, 60):  # past the CUDA graphs, and within them
        (answer,) = engine.generate({"prompt_token_ids": prompt[:length]}, settings, use_tqdm=False)
        ids = [*prompt[:length], *answer.outputs[0].token_ids]
        steps = zip([*answer.prompt_logprobs[1:], *answer.outputs[0].logprobs], ids[1:], strict=True)
        theirs = torch.tensor([step[token].logprob for step, token in steps])
        exact, ours = log_probabilities(model, ids), log_probabilities(quantized, ids)
        fp8_error = (ours - exact).abs().mean()
        for apart in (theirs - ours).abs().split([length - 1, 48]):
            print(f"{family}: vLLM is {apart.mean():.3f} from ours, which is {fp8_error:.3f} from bf16")
            assert apart.mean() <= 2**0.5 * fp8_error  # two roundings, at worst independent
        assert fp8_error < exact.std() / 5
    if plugin and torch.cuda.get_device_capability() == (9, 0):
        sites = fw.Report.from_dict(json.loads(report.read_text())).sites
        checked = {str(site.module).partition("(")[0] for site in sites if site.check == "passed"}
        assert checked >= {"fp8_linear", *(["moe"] if family != "qwen3" else [])}
