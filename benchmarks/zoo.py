"""A dry run of many architectures: how much of their work is taken?

It needs no GPU and no weights. Sites and arithmetic are also counted by watching the model run,
without our passes.
"""

import argparse
import functools
import importlib
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from rocmfx import Report, _torch, targets
from rocmfx.checks import subprocesses
from rocmfx.cli import hub_models
from rocmfx.cli.loading import Loaded, Request
from rocmfx.cli.models import moved
from rocmfx.dry_run import dry_run

aten = torch.ops.aten
REQUEST = Request(batch=2, length=64)
_DEPTHS = ("num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers")


def transformers(kind: str, attention: str | None = None, **settings: Any) -> Loaded:
    """The library's default configuration, cut to two layers."""
    from transformers import AutoConfig

    config = AutoConfig.for_model(kind, **settings, attn_implementation=attention)
    for part in (config, *filter(None, (getattr(config, x, None) for x in config.sub_configs))):
        for name in _DEPTHS:
            if isinstance(getattr(part, name, None), int) and not hasattr(part, "depths"):
                setattr(part, name, 2)
    return hub_models.from_transformers(config, REQUEST)


def diffusers(name: str, **settings: Any) -> Loaded:
    return hub_models.from_diffusers({"_class_name": name, **settings}, REQUEST)


def timm(name: str) -> Loaded:
    return hub_models.from_timm(name, REQUEST)


def _each(
    build: Callable[..., Loaded], names: str, **settings: Any
) -> dict[str, Callable[[], Loaded]]:
    suffix = " (eager)" if settings.get("attention") else ""
    return {name + suffix: functools.partial(build, name, **settings) for name in names.split()}


ZOO = {
    "Decoders": _each(
        transformers,
        "llama mistral qwen3 gemma2 gemma3_text phi3 gpt2 gpt_neox gptj opt falcon bloom olmo2",
    )
    | _each(transformers, "llama gpt2 gemma2", attention="eager"),
    "Mixtures of experts": _each(transformers, "mixtral qwen3_moe granitemoe"),
    "Encoders": _each(transformers, "bert roberta distilbert albert modernbert mpnet deberta-v2"),
    "Encoder-decoders": _each(transformers, "t5 bart pegasus"),
    "Speech": _each(transformers, "whisper wav2vec2 hubert audio-spectrogram-transformer"),
    "Vision transformers": _each(transformers, "vit dinov2 clip siglip swin beit")
    | _each(timm, "vit_tiny_patch16_224 swin_tiny_patch4_window7_224 pvt_v2_b0 levit_128s"),
    "Diffusion": _each(
        diffusers, "DiTTransformer2DModel SD3Transformer2DModel WanTransformer3DModel", num_layers=2
    )
    | _each(diffusers, "FluxTransformer2DModel", num_layers=1, num_single_layers=1)
    | _each(diffusers, "PixArtTransformer2DModel", num_layers=2, caption_channels=4096)
    | _each(diffusers, "UNet2DConditionModel", layers_per_block=1, sample_size=32),
    "Convolutional": _each(
        timm,
        "resnext26ts regnetx_002 mobilenetv3_small_100 convnext_atto efficientnet_b0 mobilevit_xxs",
    ),
}
MODELS = {name: build for family in ZOO.values() for name, build in family.items()}


class Sites(TorchDispatchMode):
    """Counts convolutions with groups, and softmaxes of a product between two activations."""

    def __init__(self) -> None:
        super().__init__()
        self.counts, self._scores = {"attention": 0, "grouped_conv": 0}, {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kind = op(*args, **(kwargs or {})), op.overloadpacket
        from_scores = any(id(x) in self._scores for x in _torch.tree_leaves(args))
        if kind is aten.convolution:
            self.counts["grouped_conv"] += args[8] > 1
        elif "scaled_dot_product" in op.name() or (
            kind in (aten._softmax, aten._safe_softmax) and from_scores
        ):
            self.counts["attention"] += 1
        elif kind in (aten.bmm, aten.baddbmm) or (
            from_scores and kind not in (aten.mm, aten.addmm)
        ):
            self._scores |= {
                id(x): x for x in _torch.tree_leaves(result) if isinstance(x, torch.Tensor)
            }
        return result


class Coverage(NamedTuple):
    sites: dict[str, int]
    taken: dict[str, int]
    report: Report
    flops: int
    """By PyTorch's own counter."""

    @property
    def reasons(self) -> list[str]:
        """Why those of its sites that were left were left."""
        found = (x for x in self.report.decisions if x.pass_name in self.sites)
        return sorted({x.reason for x in found if not x.applied})

    def share(self, field: str) -> float:
        taken = sum(getattr(x, field) for x in self.report.decisions if x.applied)
        return taken / max(getattr(self.report, field), 1)


def _in_grouped_mm(rows: Any, weight: Any, *unused: Any, **more: Any) -> int:
    """PyTorch's counter has no formula for it. Each row meets one expert's weight."""
    return 2 * rows[0] * weight[-2] * weight[-1]


def built(name: str) -> Loaded:
    warnings.simplefilter("ignore")
    with torch.device("meta"):
        return moved(MODELS[name](), None, torch.bfloat16)


def explained(loaded: Loaded, **options: Any) -> Report:
    options = {"select": "force", "strict": True, **options}
    return dry_run(loaded.model, loaded.args, loaded.kwargs, targets.named("gfx942"), options)


def survey(name: str) -> Coverage:
    return coverage_of(built(name))


@torch.no_grad()
def coverage_of(loaded: Loaded) -> Coverage:
    counter = FlopCounterMode(display=False, custom_mapping={aten._grouped_mm: _in_grouped_mm})
    faking = _torch.FakeTensorMode(allow_non_fake_inputs=True)
    with faking, torch.device("meta"), counter, Sites() as sites:
        loaded.model(*loaded.args, **loaded.kwargs)
    report = explained(loaded)
    found = [x for x in report.decisions if x.pass_name in sites.counts]
    taken = {kind: sum(x.applied for x in found if x.pass_name == kind) for kind in sites.counts}
    return Coverage(sites.counts, taken, report, counter.get_total_flops())


def import_libraries() -> None:
    """Once, and not in each forked process."""
    for module in ("transformers.modeling_utils", "diffusers.models", "timm", "rocmfx.pipeline"):
        importlib.import_module(module)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="the models whose names hold one of these texts")
    only = parser.parse_args().only or [""]
    import_libraries()
    rows = [
        (family, x)
        for family, names in ZOO.items()
        for x in names
        if any(text in x for text in only)
    ]
    jobs = [functools.partial(survey, name) for _, name in rows]
    results = dict(subprocesses.run_each(jobs, 900, len(os.sched_getaffinity(0))))
    columns = "Attention | Grouped convolution | Arithmetic | Weight bytes | Why not"
    print(f"| Family | Model | {columns} |\n{'|---' * 7}|")
    for index, (family, name) in enumerate(rows):
        if isinstance(result := results[index], subprocesses.Crash):
            print(f"| {family} | {name} | | | | | **failed**: {result.reason} |")
            continue
        cells = [f"{result.taken[x]} of {n}" if n else "" for x, n in result.sites.items()]
        cells += [f"{result.share(field):.1%}" for field in ("flops", "weight_bytes")]
        print(f"| {family} | {name} | {' | '.join(cells)} | {'; '.join(result.reasons)} |")
    surveyed = [x for x in results.values() if isinstance(x, Coverage)]
    taken, sites = (
        sum(sum(getattr(x, field).values()) for x in surveyed) for field in ("taken", "sites")
    )
    share = taken / max(sites, 1)
    print(f"\n{taken} of {sites} sites are taken ({share:.1%}), in {len(surveyed)} models.")


if __name__ == "__main__":
    main()
