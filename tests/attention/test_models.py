"""Unmodified library models, in which every attention is taken."""

import pytest
import torch

import rocmfx
from tests.support import applied, assert_as_accurate, compiled, normal, refused

transformers = pytest.importorskip("transformers")

ONLY_ATTENTION = {"linear": False, "merge_linears": False, "grouped_conv": False}
TEXT = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
DECODER = TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
CONFIGS = {
    "llama": DECODER,
    "gemma2": DECODER | {"sliding_window": 16, "attn_logit_softcapping": 5.0},
    "gpt2": {"vocab_size": 99, "n_embd": 64, "n_head": 2, "n_layer": 2},
    "bert": TEXT | {"num_attention_heads": 2},
    "t5": {"vocab_size": 99, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1},
    "vit": TEXT | {"num_attention_heads": 2, "image_size": 32, "patch_size": 8},
}


class Calling(torch.nn.Module):
    """Passes positional arguments by name, and gives the first output."""

    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model.eval().bfloat16(), names

    def forward(self, *args):
        return self.model(**dict(zip(self.names, args)))[0]


def assert_all_taken(model, *args, count):
    """Compares with fp32, since libraries' masks and softmaxes mishandle float64."""
    got, eager = compiled(model, **ONLY_ATTENTION)(*args), model(*args)
    truth = model.float()(*(x.float() if x.is_floating_point() else x for x in args))
    assert_as_accurate(got, eager, truth)
    assert (len(applied("attention")), refused("attention")) == (count, [])


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("name", CONFIGS)
def test_transformers(name, implementation):
    config = transformers.AutoConfig.for_model(name, use_cache=False, **CONFIGS[name])
    try:
        model = transformers.AutoModel.from_config(config, attn_implementation=implementation)
    except ValueError:
        pytest.skip(f"this version of {name} has no {implementation} attention")
    tokens, mask = (
        torch.randint(99, (2, 40)),
        (torch.arange(40) < torch.tensor([[40], [23]])).long(),
    )
    if name == "vit":
        assert_all_taken(Calling(model, "pixel_values"), normal(2, 3, 32, 32), count=2)
    elif name == "t5":
        model = Calling(model, "input_ids", "attention_mask", "decoder_input_ids")
        assert_all_taken(model, tokens, mask, tokens[:, :20], count=3)
    else:
        assert_all_taken(Calling(model, "input_ids", "attention_mask"), tokens, mask, count=2)


def test_flux():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"in_channels": 8, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    flux = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes, **heads)
    inputs = {
        "hidden_states": normal(1, 36, 8),
        "encoder_hidden_states": normal(1, 7, 16),
        "pooled_projections": normal(1, 16),
        "timestep": torch.tensor([0.5]).bfloat16(),
        "img_ids": torch.randint(6, (36, 3)),
        "txt_ids": torch.zeros(7, 3, dtype=torch.long),
    }
    assert_all_taken(Calling(flux, *inputs), *inputs.values(), count=2)


@pytest.mark.parametrize("processor", ["AttnProcessor2_0", "AttnProcessor"])
def test_stable_diffusion_unet(processor):
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(80,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=8,
        attention_head_dim=2,  # the number of heads, which makes them 40 wide
        cross_attention_dim=24,
    )
    unet.set_attn_processor(getattr(diffusers.models.attention_processor, processor)())
    model = Calling(unet, "sample", "timestep", "encoder_hidden_states")
    assert_all_taken(model, normal(2, 4, 8, 8), torch.tensor([7]), normal(2, 11, 24), count=2)


def assert_greedy_tokens(model, inputs, count, **settings):
    settings |= {"max_new_tokens": count, "do_sample": False, "disable_compile": True}
    settings |= {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    eager = model.generate(**inputs, **settings)
    model.forward = compiled(model.forward, dynamic=None, **ONLY_ATTENTION)
    ours = model.generate(**inputs, **settings)

    assert len(applied("attention")) >= 2 * model.config.num_hidden_layers
    assert not refused("attention")
    for row, tokens in enumerate(ours.sequences[:, -count:]):
        for logits, token in zip(eager.logits, tokens):
            best = logits[row].max()
            assert best - logits[row, token] <= 2 * torch.finfo(model.dtype).eps * best.abs()
            if token != logits[row].argmax():  # after a tie, the two continue differently
                break


def test_a_pretrained_model_generates_the_greedy_tokens():
    name = "distilbert/distilgpt2"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    assert_greedy_tokens(model, tokenizer("Once upon a time", return_tensors="pt"), 4)


def gpt_oss(layers):
    sizes = DECODER | {"num_hidden_layers": layers, "num_local_experts": 2, "sliding_window": 6}
    config = transformers.AutoConfig.for_model("gpt_oss", num_experts_per_tok=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for layer in model.model.layers:  # so that the sinks, and attention as a whole, matter
        layer.self_attn.sinks.normal_(2)
        layer.self_attn.o_proj.weight.mul_(20)
    return model.eval().bfloat16()


def padded_prompts(length):
    mask = (torch.arange(length) >= torch.tensor([[0], [4]])).long()
    return {"input_ids": torch.randint(3, 99, (2, length)), "attention_mask": mask}


def test_gpt_oss_with_its_sinks_and_windows(problems):
    inputs = padded_prompts(40)
    assert_all_taken(Calling(gpt_oss(2), *inputs), *inputs.values(), count=2)
    assert {(x.sinks.shape, x.group) for x in problems} == {((1, 4, 1, 1), 2)}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_gpt_oss_generates(cache):
    assert_greedy_tokens(gpt_oss(1), padded_prompts(9), 4, cache_implementation=cache)


def deepseek(implementation):
    sizes = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
    sizes |= {"v_head_dim": 24, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.AutoConfig.for_model(
        "deepseek_v3", **TEXT | {"num_hidden_layers": 1}, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation
    )
    for name, weight in model.named_parameters():  # so that the scores, and attention, matter
        if name.endswith(("b_proj.weight", "o_proj.weight", "mqa.weight")):
            weight.mul_(8)
    return model.eval().bfloat16()


def test_a_prompt_of_deepseek_expands_its_latents():
    inputs = padded_prompts(40)
    assert_all_taken(Calling(deepseek("sdpa"), *inputs), *inputs.values(), count=1)
    assert "with 40 queries, folding" in rocmfx.report().decisions[0].reason


@pytest.mark.parametrize(
    ("cache", "implementation"),
    [("dynamic", "sdpa"), ("static", "eager"), ("static", "sdpa"), ("dynamic", "eager")],
)
def test_deepseek_generates_over_its_latents(cache, implementation):
    model = deepseek(implementation)
    assert_greedy_tokens(model, padded_prompts(20), 5, cache_implementation=cache)
    prompt, *steps = applied("attention")
    assert "latent" not in prompt and set(steps) == {"triton.latent_attention"} and len(steps) <= 2


def test_generating_with_a_static_cache_and_left_padding():
    config = transformers.AutoConfig.for_model("llama", **DECODER | {"num_hidden_layers": 1})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    assert_greedy_tokens(model.eval().half(), padded_prompts(9), 4, cache_implementation="static")
