"""The preshuffled layout, from its index formula alone."""

import torch


def unshuffled(shuffled):
    n, k = shuffled.shape
    vector = 16 // shuffled.element_size()
    row, column = (
        torch.arange(n, device=shuffled.device)[:, None],
        torch.arange(k, device=shuffled.device),
    )
    index = (
        row // 16 * 16 * k + column // vector * 16 * vector + row % 16 * vector + column % vector
    )
    return shuffled.flatten()[index]
