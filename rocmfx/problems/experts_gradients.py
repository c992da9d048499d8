"""The backward direction of mixtures of experts."""

from dataclasses import dataclass, replace

from rocmfx.problems.corners import cut
from rocmfx.problems.experts import Experts, RoutedLinear
from rocmfx.problems.gradients import Gradients


@dataclass(frozen=True, eq=False)
class ExpertsGradients(Gradients[Experts]):
    """`kept` is each slot's gate and, if there is one, its up: `[T * k, I]` in the dtype of `x`.

    They are as the first product and its bias give them, but with an infinity for each value that
    is past a bound of its clamp. The rows of slots that have no expert may hold anything.
    After them come the codes and the scales of each bank that has a `quantisation`.
    """

    def corner(self, parts: int, last: bool) -> "ExpertsGradients":
        """Fewer tokens, if the banks are frozen. Their gradients are sums over all the tokens."""
        needs = self.needs
        if parts == 1 or any(x.weight or x.scales or x.bias for x in needs.banks):
            return self
        forward = self.forward.corner(parts, last)
        rows = needs.x, False, needs.shares
        return replace(
            self,
            forward=forward,
            wanted=rows + (False,) * (len(forward.tensors()) - len(rows)),
            upstream=tuple(cut(x, [len(forward.x)], last) for x in self.upstream),
            kept=(),  # which the reference does not read
        )


@dataclass(frozen=True, eq=False)
class RoutedLinearGradients(Gradients[RoutedLinear]):
    """`kept` is the codes and the scales of a bank that has a `quantisation`, and else empty."""

    def corner(self, parts: int, last: bool) -> "RoutedLinearGradients":
        """A shorter K, on which only the rows and the weight depend."""
        x, bank = self.forward.x, self.forward.bank
        if parts == 1 or bank.bits != 16:
            return self
        depth = max(bank.sizes[2] // parts, 1)
        bank = replace(bank, weight=cut(bank.weight, [*bank.sizes[:2], depth], last))
        forward = replace(self.forward, x=cut(x, [len(x), depth], last), bank=bank)
        return replace(self, forward=forward)
