"""Several decoding steps of unmodified library models, with a static cache and every pass on."""

import copy
import itertools

import pytest
import torch

import rocmfx
from rocmfx import _torch, _triton, accuracy
from rocmfx.backend import Backend
from rocmfx.passes import nodes
from tests.support import applied, compiled

transformers = pytest.importorskip("transformers")

TEXT = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
ONE_LAYER = TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
TWO_LAYERS = ONE_LAYER | {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
WINDOW = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
ONE_EXPERT = {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size_mlp": 64}
MODELS = {  # the configuration, and how many of a layer's norms and rotations join its attention
    "llama": (TWO_LAYERS, 2),
    "qwen3": (ONE_LAYER | {"num_hidden_layers": 2}, 4),
    "gemma3_text": (TWO_LAYERS | WINDOW, 4),
    "gpt2": ({"vocab_size": 32, "n_embd": 64, "n_inner": 32, "n_head": 2, "n_layer": 2}, 0),
    "gpt_neox": (TEXT | {"num_attention_heads": 2, "num_hidden_layers": 2}, 2),
}
OTHERS = {
    "gpt_oss": (ONE_LAYER | ONE_EXPERT | {"sliding_window": 4}, 2),
    "llama4_text": (ONE_LAYER | ONE_EXPERT, 4),
    "glm": (ONE_LAYER, 2),
}
PROMPT, PADDING = 6, 2


def build(name, device="cpu"):
    sizes = (MODELS | OTHERS)[name][0] | dict.fromkeys(("pad_token_id", "bos_token_id"), 0)
    config = transformers.AutoConfig.for_model(name, eos_token_id=0, **sizes)
    config.initializer_range = 0.1  # so that the scores, and with them the rotation, matter
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        if weight.dim() == 1:  # a norm's weight starts out the same in every column
            weight.add_(0.2 * torch.randn_like(weight))
    return model.to(device, torch.bfloat16)


def decode(model, step, tokens, length=80):
    """The logits of each step after an eager prompt, and then the caches."""
    cache, device = transformers.StaticCache(model.config, length), tokens.device
    mask = torch.arange(length, device=device) >= torch.tensor([[0], [PADDING]], device=device)
    places, logits = (mask.cumsum(1) - 1).clamp(min=0), []
    for start in (0, *range(PROMPT, tokens.shape[1])):
        span, run = (slice(start, start + 1), step) if start else (slice(PROMPT), model)
        given = {"attention_mask": mask.long(), "position_ids": places[:, span].clone()}
        logits.append(run(tokens[:, span].clone(), past_key_values=cache, **given).logits.clone())
        for layer in () if start else cache.layers:  # a GPU's kernels differ on what padding gives
            layer.keys[1, :, :PADDING] = layer.values[1, :, :PADDING] = 3
    return [*logits[1:], *(x for layer in cache.layers for x in (layer.keys, layer.values))]


def assert_decodes_as_eager(model, step, steps):
    """Compares with fp32, since the library's masks mishandle float64."""
    tokens, wide = torch.randint(32, (2, PROMPT + steps), device=model.device), copy.deepcopy(model)
    truths, eagers = decode(wide.float(), wide, tokens), decode(model, model, tokens)
    for got, eager, truth in zip(decode(model, step, tokens), eagers, truths, strict=True):
        assert accuracy.error(got, truth) <= max(2 * accuracy.error(eager, truth), 2**-8) < 0.2
        assert torch.equal(got.any(-1), eager.any(-1))  # no other row of a cache is written


def parts_by_kernel():
    decisions = [x for x in rocmfx.report().decisions if x.pass_name == "fusions"]
    return [x.kernel for x in decisions if x.applied]


def launches_in_a_layer(graph):
    """From one attention to the next. Inductor makes one launch of each run of small steps."""
    calls = [x for x in graph.nodes if _torch.op_of(x) and not _torch.is_view(x)]
    first, second = (i for i, x in enumerate(calls) if "decoding" in str(x.target))
    layer = [x for x in calls[first:second] if not nodes.is_inactive_dropout(x)]
    others = [x for x in layer if not _torch.is_ours(x)]
    assert all(_torch.is_elementwise(x) or "arange" in str(x.target) for x in others), others
    runs = itertools.groupby(layer, _torch.is_ours)
    return sum(len([*run]) if is_ours else 1 for is_ours, run in runs)


@pytest.mark.parametrize("name", MODELS)
def test_steps_give_eagers_logits_and_caches_in_six_launches_a_layer(name, monkeypatch):
    """Gemma's window has room for one step, and then slides."""
    model, slides, graphs, launched = build(name), name == "gemma3_text", [], []

    def keep(module, inputs, settings):
        graphs.append(module.graph)
        return module.forward

    def noting(kernel, *args, launch=_triton.launch, **named):
        launched.append(kernel.__name__)
        launch(kernel, *args, **named)

    monkeypatch.setattr(_triton, "launch", noting)
    options = {"emulate": "gfx942", "select": "force", "strict": True}
    assert_decodes_as_eager(model, torch.compile(model, backend=Backend(keep), options=options), 3)
    assert len(launched) == 3 * (2 * 5 + 1)  # so each op of ours is one launch. The 1 is the head's
    assert max(map(launches_in_a_layer, graphs)) <= (6 if name == "gpt2" or slides else 5)
    attentions, parts = applied("attention"), parts_by_kernel()
    assert set(attentions) == {"triton.decoding"} and len(attentions) >= (4 if slides else 2)
    assert parts.count("triton.decoding") == len(attentions) * (2 + MODELS[name][1])
    assert set(parts) > {"triton.decoding"}  # the products have taken parts too


@pytest.mark.parametrize("name", OTHERS)
def test_other_rotations(name):
    model = build(name)
    others = dict.fromkeys(("linear", "merge_linears", "experts"), False)
    assert_decodes_as_eager(model, compiled(model, **others), steps=1)
    assert parts_by_kernel().count("triton.decoding") == 2 + OTHERS[name][1]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("name", MODELS)
def test_on_a_gpu(name, mode):
    model = build(name, "cuda")
    assert_decodes_as_eager(model, torch.compile(model, backend="rocmfx", mode=mode), steps=12)
    assert "triton.decoding" in applied("attention") or mode == "default"
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
