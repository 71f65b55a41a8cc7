"""Transformers' own replacement of layers, with local layers in place of the hub's."""

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from transformers import KernelConfig

import fusewright as fw
from tests.support.models import tiny_model, tokens

kernels = pytest.importorskip("kernels", minversion="0.19")


class Kernel(nn.Module):
    can_torch_compile = True


class Norm(Kernel):
    def forward(self, hidden_states):
        raise LookupError("RMSNorm")


class Activation(Kernel):
    def forward(self, input):
        raise LookupError("SiLU")


class Rotation(Kernel):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        raise LookupError("rotary_pos_emb")


class Repository:
    def __init__(self, layer):
        self.load = lambda: layer


@pytest.fixture
def with_hub_kernels(monkeypatch):
    layers = {"RMSNorm": Norm, "SiLU": Activation, "rotary_pos_emb": Rotation}
    monkeypatch.setenv("USE_HUB_KERNELS", "1")

    def replace(model):
        model.set_use_kernels(True)
        with pytest.raises(LookupError):
            model(tokens().cpu())
        return model

    with kernels.use_kernel_mapping({kind: {"cpu": Repository(layer)} for kind, layer in layers.items()}):
        yield replace


def notes(model):
    return [note.message for note in fw.report(model).notes if "hub" in note.message]


@pytest.mark.parametrize("hooked", [False, True])
@torch.no_grad()
def test_layers_get_their_own_code_back_for_good(with_hub_kernels, hooked):
    model, ids = tiny_model(dtype=torch.float32).cpu(), tokens().cpu()
    expected = model(ids).logits
    if hooked:
        add_hook_to_module(model.model.norm, ModelHook())
    fw.prepare(with_hub_kernels(model))
    torch.testing.assert_close(model.train().eval()(ids).logits, expected)
    assert not notes(model)


def test_the_sites_are_those_of_a_model_that_never_had_them(with_hub_kernels):
    def sites(model):
        report = fw.explain(fw.prepare(model), tokens().cpu(), use_cache=False)
        return [(site.module, site.parts) for site in report.sites]

    plain = sites(tiny_model().cpu())
    assert {"rms_norm", "swiglu"} <= {part for _, parts in plain for part in parts}
    assert sites(with_hub_kernels(tiny_model().cpu())) == plain


@pytest.mark.parametrize(
    ("switch", "kind"), [("fuse_norm", "RMSNorm"), ("fuse_act", "SiLU"), ("fuse_rope", "rotary_pos_emb")]
)
def test_a_switch_that_is_off_keeps_its_kernel_and_the_report_says_so(with_hub_kernels, switch, kind):
    model = fw.prepare(with_hub_kernels(tiny_model().cpu()), {switch: False})
    assert notes(model)[0].endswith(f": {kind}")
    with pytest.raises(LookupError, match=kind):
        model(tokens().cpu())


def test_kernels_that_the_user_chose_stay(with_hub_kernels):
    model = with_hub_kernels(tiny_model().cpu())
    model.kernel_config = KernelConfig({})
    assert notes(fw.prepare(model))[0].endswith(": RMSNorm, SiLU, rotary_pos_emb")
