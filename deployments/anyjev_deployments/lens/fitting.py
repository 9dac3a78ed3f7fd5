"""The tuned lens (Belrose et al. 2023), fitted by least squares, and how often it agrees with the full depth."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from anyjev_deployments.prompts.builder import Prompt

_PENALTIES = torch.logspace(-6, 0, 13, dtype=torch.float64)  # as shares of the states' total variance


@dataclass(frozen=True, slots=True)
class Lens:
    """Maps a state x to x + x · basis · change, so that with no change it is the logit lens."""

    basis: torch.Tensor  # [width, rank]
    change: torch.Tensor  # [rank, width]

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        return states + states @ self.basis @ self.change

    def folded_into(self, head: torch.Tensor) -> torch.Tensor:
        """The output layer [vocabulary, width] that reads a state as `head` reads the mapped one."""
        return head + head @ self.change.T @ self.basis.T


def fit_lens(early: torch.Tensor, full: torch.Tensor) -> Lens:
    """Ridge regression from `early` to `full`, both [prompts, width], with the penalty chosen by leaving one out.

    These models' output layers have no bias to hold the map's offset. It rides on the direction that all
    normalised states share, which is too strong for the penalty to shrink.
    """
    left, sizes, right = torch.linalg.svd(early.double(), full_matrices=False)
    missing = (full - early).double()
    projected = left.T @ missing

    def left_out_error(penalty: torch.Tensor) -> float:
        kept = sizes**2 / (sizes**2 + penalty)
        errors = (missing - left * kept @ projected) / (1 - left**2 @ kept)[:, None]
        return float(errors.square().sum())

    spread = (early - early.mean(dim=0)).square().sum().clamp(min=1e-6)
    penalty = min(_PENALTIES * spread, key=left_out_error)
    return Lens(right.T.float(), ((sizes / (sizes**2 + penalty))[:, None] * projected).float())


@dataclass(frozen=True, slots=True)
class Depth:
    blocks: int
    tuned: float
    """The share of the checking prompts on which the lens picks the full depth's option."""
    plain: float
    """The same with no map: the logit lens."""


def choices(states: torch.Tensor, prompts: Sequence[Prompt], head: torch.Tensor) -> torch.Tensor:
    """The option that each of [prompts, width] picks."""
    logits = ((head[list(p.label_ids)] @ state).numpy() for p, state in zip(prompts, states, strict=True))
    return torch.tensor([p.reading(row, 0).logprobs.argmax() for p, row in zip(prompts, logits, strict=True)])


def blind_agreement(chosen: Sequence[int], askings: Sequence[Hashable], fitting: int) -> float:
    """Of ignoring the state: each way of asking gets its commonest choice among the first `fitting` prompts."""
    pairs = list(zip(askings, chosen, strict=True))
    usual = dict(pair for pair, _ in reversed(Counter(pairs[:fitting]).most_common()))
    return sum(usual.get(asking) == choice for asking, choice in pairs[fitting:]) / len(pairs[fitting:])


def agreements(states: torch.Tensor, fitting: int, checking: Sequence[Prompt], head: torch.Tensor) -> list[Depth]:
    """`states` is [blocks, prompts, width]: `fitting` prompts to fit on, and then those of `checking`."""

    def share(mapped: torch.Tensor) -> float:
        return int((choices(mapped, checking, head) == wanted).sum()) / len(checking)

    wanted = choices(states[-1, fitting:], checking, head)
    return [
        Depth(blocks, share(fit_lens(early[:fitting], states[-1, :fitting])(early[fitting:])), share(early[fitting:]))
        for blocks, early in enumerate(states[:-1], 1)
    ]
