"""`fusewright tune`"""

from typing import Annotated

import typer

from fusewright.cli.options import DtypeOption, ModelName, Quantize, Tokens, stage
from fusewright.errors import ModelError


def tune(
    name: ModelName,
    tokens: Tokens = None,
    quantize: Quantize = None,
    dtype: DtypeOption = "auto",
    again: Annotated[bool, typer.Option("--again", help="Measure what is stored already too.")] = False,
) -> None:
    """Tune the launch settings of a model's experts on this GPU. They are stored for later runs."""
    from fusewright.hf import configs, loading
    from fusewright.hf.experts.adapters import adapted_experts
    from fusewright.hf.experts.tune import TOKEN_COUNTS, tune_experts
    from fusewright.hf.prepare import prepare
    from fusewright.tools.bench.gpu import require_gpu

    device = require_gpu()
    from fusewright.ops.experts.tuning import tuning_file

    with stage(f"Loading {name}"):
        config = configs.load_config(name)
        if configs.quantization_of(config):
            model = loading.load_model(name, device, dtype)
        else:  # only the shapes matter
            model = loading.random_model(configs.up_to_first_experts(config), device, dtype)
        prepare(model, quantize=quantize)
    if next(adapted_experts(model), None) is None:
        raise ModelError(f"{name} has no experts that Fusewright runs; `fusewright explain` says why")
    with stage("Tuning"):
        for count, tuned in tune_experts(model, tokens or TOKEN_COUNTS, again=again):
            print(f"{count} tokens: {tuned.default_seconds * 1e6:.1f} us, tuned {tuned.seconds * 1e6:.1f} us")
    print(f"Settings are in {tuning_file()}")
