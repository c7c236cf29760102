"""`model.transfer`: how the named model's weights are mixed with a reference's before a run starts."""

from typing import Self

from pydantic import NonNegativeInt, model_validator

from harness.config.base import Location, Section
from harness.config.optim import Fraction, Kind

VOCABULARY: frozenset[Kind] = frozenset({"embedding", "head"})
DAMPING = ("backbone_lr_scale", "backbone_lr_steps")


class Transfer(Section):
    """In the order in which they act."""

    locating = frozenset({"reference"})

    reference: Location | None = None
    """A model, run or checkpoint of the same shape. Null is a fresh initialisation."""
    embedding_alpha: Fraction = 1.0
    """The named model's share of the embedding. The rest is the reference's."""
    head_alpha: Fraction = 1.0
    """Its share of the head."""
    match_rms: bool = False
    """Scale each other tensor to the root mean square of the reference's."""
    backbone_alpha: Fraction = 1.0
    """Its share of all those."""
    fresh_top_layers: NonNegativeInt = 0
    """So many of the last layers are the reference's."""
    down_alpha: Fraction = 1.0
    """Then its share of the MLPs' down projections."""
    norm_alpha: Fraction = 1.0
    """And of the norms."""
    backbone_lr_scale: Fraction | None = None
    """Multiplies the first rates of all but the embedding, the head, and what `down_alpha` or `norm_alpha` is 0 for."""
    backbone_lr_steps: NonNegativeInt = 0
    """For so many steps."""

    @model_validator(mode="after")
    def _check_keys_apply(self) -> Self:
        if len(self.changed_keys(*DAMPING)) == 1:
            raise ValueError("model.transfer.backbone_lr_scale and backbone_lr_steps go together. Set both")
        if self.reference and not self.rewrites:
            raise ValueError("model.transfer.reference is set, and nothing is taken from it. Set an alpha below 1")
        return self

    @property
    def rewrites(self) -> bool:
        return bool(self.changed_keys(*type(self).model_fields.keys() - {"reference", *DAMPING}))

    def alphas(self) -> dict[Kind, float]:
        return {
            "embedding": self.embedding_alpha,
            "head": self.head_alpha,
            "mlp_down": self.down_alpha,
            "norm": self.norm_alpha,
        }

    def undamped(self) -> frozenset[Kind]:
        return VOCABULARY | {kind for kind, alpha in self.alphas().items() if not alpha}
