"""The shift and scale that give scores mean 0 and standard deviation 1."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Normalization:
    """Stored in the model's config, since decoder heads have no bias to fold a shift into."""

    shift: float = 0.0
    scale: float = 1.0

    def __call__(self, raw_scores: Tensor) -> Tensor:
        return (raw_scores - self.shift) / self.scale

    @classmethod
    def from_scores(cls, raw_scores: Tensor) -> "Normalization":
        """raw_scores: [completions]"""
        std = raw_scores.std(correction=0).item()
        return cls(shift=raw_scores.mean().item(), scale=std if std > 1e-6 else 1.0)

    @classmethod
    def from_config(cls, config: object) -> "Normalization":
        return cls(getattr(config, "score_shift", 0.0), getattr(config, "score_scale", 1.0))

    def to_config(self) -> dict[str, float]:
        return {"score_shift": self.shift, "score_scale": self.scale}
