"""`fusewright explain`"""

from typing import Annotated

import typer

from fusewright.cli.options import (
    AsJson,
    Dtype,
    DtypeOption,
    Level,
    ModelName,
    Quantize,
    Settings,
    configuration,
    stage,
)


def explain(
    name: ModelName,
    target: Annotated[str | None, typer.Option(help="Plan for this card, such as h100 or mi300x.")] = None,
    quantize: Quantize = None,
    dtype: DtypeOption = Dtype.auto,
    level: Level = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Show what fuses in prefill and in decode, and why the rest does not."""
    config = configuration(level, settings, target=target)
    with stage(f"Loading {name}"):
        from fusewright.models.explain import explain_model
        from fusewright.models.loading import has_weights, load_config, load_model, random_model
        from fusewright.target import default_device

        if has_weights(name):
            model = load_model(name, default_device(), dtype.value)
        else:
            model = random_model(load_config(name), default_device(), dtype.value)
    with stage("Tracing"):
        report = explain_model(model, config, quantize and quantize.value)
    print(report.to_json() if as_json else report)
