"""Small mixtures of experts from transformers, unmodified."""

import copy

import pytest
import torch

from rocmfx import accuracy
from tests.support import applied, compiled, normal, refused

transformers = pytest.importorskip("transformers")

TEXT = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
CONFIGS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    "llama4_text": {"num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 32},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1},
        **{"moe_intermediate_size": 32, "first_k_dense_replace": 0, "q_lora_rank": 32},
        **{"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16},
    },
}
# With the rest left to eager code, both sides route alike, where a tie could go either way.
ONLY_EXPERTS = {"linear": False, "merge_linears": False, "attention": False}


def small(name, dtype=torch.bfloat16, **settings):
    config = transformers.AutoConfig.for_model(name, **TEXT, **CONFIGS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **settings).eval()
    for weight in model.model.layers.parameters():  # so that the experts count, and the biases
        weight.normal_(std=0.2)
    return model


def assert_all_taken():
    assert set(applied("experts")) == {"triton.experts"} and not refused("experts")


@pytest.mark.parametrize("name", CONFIGS)
def test_a_prompt_and_generation(name):
    eager, prompt = small(name), torch.randint(1, 99, (2, 7))
    ours = copy.deepcopy(eager)
    ours.forward = compiled(ours.forward, dynamic=None, **ONLY_EXPERTS)
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    expected = eager.generate(prompt, **settings)

    def as_eager_chose(row, so_far):  # a near tie would send the two down different texts
        return [expected.sequences[row, len(so_far)].item()]

    got = ours.generate(prompt, prefix_allowed_tokens_fn=as_eager_chose, **settings)
    assert accuracy.error(torch.stack(got.logits), torch.stack(expected.logits)) < 0.01
    assert_all_taken()


@pytest.mark.parametrize(
    ("name", "spelling", "dtype"),
    [
        ("gpt_oss", "batched_mm", torch.bfloat16),
        ("gpt_oss", "grouped_mm", torch.float16),
        ("qwen3_moe", "batched_mm", torch.float16),
        ("qwen3_moe", "grouped_mm", torch.bfloat16),
    ],
)
def test_each_spelling_under_expert_parallelism(name, spelling, dtype):
    experts = small(name, dtype, experts_implementation=spelling).model.layers[0].mlp.experts
    experts._is_expert_parallel = True
    ids = torch.randint(experts.num_experts, (9, 2)).index_fill_(0, torch.tensor(4), 0)
    ids[::2, 1] = ids[3] = experts.num_experts
    args = normal(9, 64, dtype=dtype), ids, normal(9, 2, dtype=dtype) * (ids < experts.num_experts)
    assert accuracy.error(compiled(experts)(*args), experts(*args)) < 2 * torch.finfo(dtype).eps
    assert_all_taken()


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_the_loop_is_told_the_mend(name):
    model = small(name, experts_implementation="eager")
    compiled(model, **ONLY_EXPERTS)(torch.randint(99, (2, 7)), use_cache=False)
    assert not applied("experts") and "grouped_mm" in refused("experts")[0]
