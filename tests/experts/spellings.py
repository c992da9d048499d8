"""One block of experts, in the ways in which people write it."""

import math

import torch
import torch.nn.functional as F

from tests.support import applied, assert_as_accurate, compiled, normal

E, K, H, I = 4, 2, 32, 16  # noqa: E741


def swiglu(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


def clamped(y):
    gate, up = y[..., ::2].clamp(max=0.7), y[..., 1::2].clamp(-0.7, 0.7)
    return (up + 1) * (gate * torch.sigmoid(1.702 * gate))


class Block(torch.nn.Module):
    """`spelling(self, x, ids, shares)` computes it. `first` and `second` are `[E, N, K]`."""

    def __init__(self, spelling, gating=swiglu, bias=False, transposed=False, widths=(H, I)):
        super().__init__()
        self.spelling, self.gating, self.transposed = spelling, gating, transposed
        outer, inner = widths
        wide = 4 * inner // gating(torch.ones(4)).numel()
        for name, (n, k) in {"w1": (wide, outer), "w2": (outer, inner)}.items():
            weight = normal(E, k, n) if transposed else normal(E, n, k)
            setattr(self, name, torch.nn.Parameter(weight * k**-0.5))
            setattr(self, f"b{name[1]}", torch.nn.Parameter(normal(E, n)) if bias else None)

    first = property(lambda self: self.w1.mT if self.transposed else self.w1)
    second = property(lambda self: self.w2.mT if self.transposed else self.w2)

    def forward(self, x, ids, shares):
        return self.spelling(self, x, ids, shares)

    def truth(self, x, ids, shares, scales_input=False):
        """In float64, a slot at a time."""
        total = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
        for token, slot in ((ids >= 0) & (ids < E)).nonzero().tolist():
            e, share = ids[token, slot], shares[token, slot].double()
            y = self.first[e].double() @ x[token].double() * (share if scales_input else 1)
            y = self.second[e].double() @ self.gating(plus(y, self.b1, e))
            total[token] += plus(y, self.b2, e) * (1 if scales_input else share)
        return total


def plus(y, bias, ids):
    return y if bias is None else y + bias[ids]


def routed(tokens=6, width=H, k=K):
    """Tokens, their ids and their shares."""
    shares, ids = normal(tokens, E).float().softmax(1).topk(k)
    return normal(tokens, width), ids, shares.bfloat16()


def ends_of(ids, top=E - 1):
    return torch.histc(ids.float(), E, 0, top).cumsum(0, dtype=torch.int32)


def through(m, rows, ends, ids):
    y = m.gating(plus(torch._grouped_mm(rows, m.first.mT, ends), m.b1, ids))
    return plus(torch._grouped_mm(y, m.second.mT, ends), m.b2, ids)


def by_sorting(m, x, ids, shares):
    ranked, order = ids.flatten().sort()
    y = through(m, x[order // K], ends_of(ranked), ranked)
    y = torch.empty_like(y).index_copy_(0, order, y)
    return (y.view(-1, K, y.shape[1]) * shares[..., None]).sum(1).to(x.dtype)


def with_sentinels(m, x, ids, shares):
    """The shares are sorted too, and an inverse permutation puts the rows back."""
    ranked, order = ids.flatten().sort()
    rows, ends, absent = x[order // K], ends_of(ranked), (ranked >= E)[:, None]
    ranked.clamp_(max=E - 1)
    y = through(m, rows.masked_fill_(absent, 0), ends, ranked).masked_fill(absent, 0)
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=x.device)
    return (y * shares.flatten()[order].unsqueeze(-1))[inverse].view(len(x), K, -1).sum(1)


def by_argsort(m, x, ids, shares):
    order = ids.view(-1).argsort(stable=True)
    rows = x.repeat_interleave(K, 0).index_select(0, order)
    y = through(m, rows, ends_of(ids), ids.view(-1)[order])[order.argsort()]
    return torch.einsum("tkh,tk->th", y.unflatten(0, (-1, K)), shares)


def by_index_add(m, x, ids, shares):
    ranked, order = ids.flatten().sort()
    token = order.div(K, rounding_mode="floor")
    y = through(m, x[token], ends_of(ranked), ranked) * shares.flatten()[order, None]
    return torch.zeros_like(x).index_add_(0, token, y)


def by_bmm(m, x, ids, shares):
    ids, rows = ids.flatten(), x.repeat_interleave(K, 0)
    y = plus(torch.bmm(m.first[ids], rows.unsqueeze(-1)).squeeze(-1), m.b1, ids)
    y = plus(torch.bmm(m.gating(y).unsqueeze(1), m.second.mT[ids]).squeeze(1), m.b2, ids)
    return (y.view(len(x), K, -1) * shares.unsqueeze(-1)).sum(1).to(x.dtype)


def by_einsum(m, x, ids, shares):
    y = m.gating(plus(torch.einsum("th,tknh->tkn", x, m.first[ids]), m.b1, ids))
    y = plus(torch.einsum("tkhn,tkn->tkh", m.second[ids], y), m.b2, ids)
    return torch.einsum("tkh,tk->th", y, shares)


def by_matmul(m, x, ids, shares):
    """Any id that is no expert's is masked out."""
    is_live, ids = (ids >= 0) & (ids < E), ids.clamp(0, E - 1)
    y = m.gating(plus((m.first[ids] @ x[:, None, :, None])[..., 0], m.b1, ids))
    y = plus((y[:, :, None] @ m.second[ids].mT).squeeze(2), m.b2, ids)
    return torch.where(is_live[..., None], y * shares[..., None], 0).sum(1)


def dense(scale_input, floor=-math.inf, squash=torch.sigmoid, chooser=torch.topk):
    """Every expert on every token. `shares` stands for the router's logits."""

    def spelling(m, x, ids, logits):
        top, ids = chooser(logits, K)
        scores = squash(torch.full_like(logits, floor).scatter_(1, ids, top)).T
        rows = x.repeat(E, 1) * scores.reshape(-1, 1) if scale_input else x.repeat(E, 1)
        every = slice(None), None
        y = m.gating(plus(torch.bmm(rows.view(E, -1, H), m.first.mT), m.b1, every))
        y = plus(y @ m.second.mT, m.b2, every)
        return (y if scale_input else y * scores[..., None]).sum(0)

    return spelling


SORTED = by_sorting, with_sentinels, by_argsort, by_index_add
GATHERED = by_bmm, by_einsum, by_matmul


def check_block(block, *args, run=None, kernels=("triton.experts",) * 2, **options):
    got = (compiled(block, **options) if run is None else run)(*args)
    assert_as_accurate(got, block(*args), block.truth(*args))
    assert not kernels or applied("experts")[-len(kernels) :] == list(kernels)


class WithRouter(torch.nn.Module):
    """A block whose ids come from a `topk` in the graph. The logits are its second input."""

    def __init__(self, block, k=K):
        super().__init__()
        self.block, self.k = block, k

    def routed(self, x, logits):
        shares, ids = logits.float().softmax(1).topk(self.k)
        return x, ids, shares.to(x.dtype)

    def forward(self, x, logits):
        return self.block(*self.routed(x, logits))

    def truth(self, x, logits):
        return self.block.truth(*self.routed(x, logits))
