"""Random problems that between them reach each form of the 8-bit quantiser."""

from collections.abc import Iterator

import torch

from rocmfx.problems.quant_8bit import Quant8bit, Rule, Step, our_rule

_INT8_SCALE = Step("over", 127.5), Step("bf16"), Step("at_least", 2.0**-23)
INT8_RULE = Rule(
    _INT8_SCALE,
    (*_INT8_SCALE, Step("reciprocal")),
    (Step("at_least", -128.0), Step("at_most", 127.0)),
    multiplies=True,
)
"""torchao's, for a bf16 input."""


def examples(device: torch.device) -> Iterator[Quant8bit]:
    bf16, fn, fnuz = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fnuz

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=bf16, device=device)

    yield Quant8bit(
        random(3, 4096),
        bf16,
        fn,
        our_rule(448.0, device),
        residual=random(3, 4096),
        total_dtype=bf16,
        eps=1e-5,
        inner_dtype=bf16,
        factor=random(4096),
        keep_total=bf16,
    )
    gate, up = random(9, 2 * 1536).chunk(2, -1)
    yield Quant8bit(
        gate,
        bf16,
        fnuz,
        our_rule(240.0, device),
        128,
        activation="silu",
        inner_dtype=bf16,
        factor=up,
    )
    yield Quant8bit(
        random(2, 5, 768),
        bf16,
        torch.int8,
        INT8_RULE,
        eps=1e-6,
        centred=True,
        factor=random(2, 1, 768),
        shift=random(2, 1, 768),
        keep_value=bf16,
    )
