"""A multi-token head and DFlash draft what Transformers' own candidate generators would."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, DynamicCache
from transformers.modeling_layers import MtpModel

import fusewright as fw
from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.runtime.speculation.heads import Head
from tests.support.drafts import run_ahead, uncompiled, vary_drafts
from tests.support.environment import DEVICE
from tests.support.graphs import FAST_KERNELS
from tests.support.marks import slow
from tests.support.models import COMMON, left_padded, tiny_model, tokens
from tests.support.reports import notes

pytestmark = pytest.mark.usefixtures("without_cpp")
FEW_WORDS = {"suppress_tokens": list(range(6, 96))}  # so that an untrained head is sometimes right


@pytest.fixture
def drafts(monkeypatch):
    """Each draft, after the ids that it continues."""
    run_ahead(monkeypatch)
    vary_drafts(monkeypatch, (3, 3, None, 1, *[None] * 20, 3, 3, 3, 0))
    found, draft = [], Head.draft

    def noted(self, accepted, count):
        if result := draft(self, accepted, count):
            found.append(
                (torch.cat([accepted.before, accepted.tokens[:, : accepted.kept]], 1), result.tokens)
            )
        return result

    monkeypatch.setattr(Head, "draft", noted)
    return found


def with_head(folder, layers):
    """The stock model, the one to optimize, and the head. Its checkpoint is laid out as DeepSeek's."""
    model = tiny_model("deepseek_v3", torch.float32, num_mtp_layers=layers)
    head = MtpModel(model, layers).to(DEVICE).eval()
    model.lm_head.weight.data[6:] = 0
    model.save_pretrained(folder)
    own = {
        f"model.layers.{int(name[0]) + 2}{name[1:].replace('mtp_block.', '')}": tensor.clone()
        for name, tensor in head.layers.state_dict().items()
    }
    own = {name.replace("post_norm", "shared_head.norm"): tensor for name, tensor in own.items()}
    save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors")
    loaded = AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
    loaded._keys_to_ignore_on_load_unexpected = [r"model\.layers\.[23]\..*"]
    return model, fw.optimize(loaded, FAST_KERNELS), head


def assert_same_text(stock, model, inputs, **drafting):
    options = inputs | FEW_WORDS | {"max_new_tokens": 70}
    assert model.generate(**options, **drafting).tolist() == stock.generate(**options).tolist()


@pytest.mark.parametrize(("layers", "length"), [(1, 40), (2, 5)])
def test_a_multi_token_head(tmp_path, layers, length, drafts, graphs):
    stock, model, head = with_head(tmp_path, layers)
    with uncompiled(model):
        assert_same_text(stock, model, {"input_ids": tokens(1, length)}, use_mtp=True)
        assert len(drafts) > 5 and model.generate.drafts.drafted > 5
        for ids, drafted in drafts:
            hidden = stock(ids[:, :-1], output_hidden_states=True).hidden_states[-1]
            positions = torch.arange(1, ids.shape[1], device=DEVICE)[None]
            assert torch.equal(drafted, head(ids[:, 1:], hidden, positions > 0, positions, DynamicCache())[0])
        assert_same_text(stock, model, left_padded(2, 40), use_mtp=True)
    assert notes(model) == "" and graphs["replays"] > 100


def dflash():
    sizes = COMMON | {"block_size": 4, "mask_token_id": 95, "target_layer_ids": [0, 1], "sliding_window": 16}
    config = AutoConfig.for_model("muse_glimmer_assistant", **sizes)
    stock, model = (tiny_model("qwen3", torch.float32, num_hidden_layers=3) for _ in range(2))
    for own in (stock, model):
        own.lm_head.weight.data[6:] = 0
    return stock, fw.optimize(model, FAST_KERNELS), AutoModel.from_config(config).to(DEVICE).eval()


@pytest.mark.parametrize("compiles", [False, slow(True)])
def test_dflash(compiles, drafts, graphs):
    from transformers.cache_utils import DFlashCache

    stock, model, drafter = dflash()
    drafting = {"assistant_model": drafter, "speculation_type": "dflash"}
    with torch.no_grad() if compiles else uncompiled(model):
        assert_same_text(stock, model, {"input_ids": tokens(1, 40)}, **drafting)
        assert len(drafts) > 5 and model.generate.drafts.accepted > 0
        for ids, drafted in drafts:
            hidden = torch.cat(stock(ids[:, :-1], output_hidden_states=True).hidden_states[1:3], 2)
            noise = stock.get_input_embeddings()(torch.cat([ids[:, -1:], ids.new_full([1, 3], 95)], 1))
            (cache := DFlashCache()).set_previous_accepted_tokens(hidden.shape[1])
            states = drafter(noise, hidden, **{CACHE_ARGUMENT: cache}).last_hidden_state
            assert torch.equal(drafted, stock.lm_head(states[:, 1:]).argmax(2))
        assert_same_text(stock, model, left_padded(2, 40), **drafting)
    assert notes(model) == "" and graphs["replays"] > 100
