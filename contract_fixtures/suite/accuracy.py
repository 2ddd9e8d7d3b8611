"""What a subject declares about its arithmetic."""

from dataclasses import dataclass

from .revisions import NEWEST_REVISION

PRECISIONS = ("f32", "f16", "bf16")


@dataclass(frozen=True)
class Stages:
    """The narrowest float of each stage of the work."""

    weights: str = "f32"  # decoding them
    activations: str = "f32"
    output: str = "f32"  # the result and, unless `accumulator` is given, the products and the sums
    accumulator: str | None = None

    @property
    def sums(self) -> str:
        """The float in which products are added up."""
        return self.accumulator or self.output


@dataclass(frozen=True)
class Accuracy:
    """What a subject is held to: the arithmetic that it declares, under the tolerances of one suite revision."""

    precision: str | Stages = "f32"  # a name is that of every stage
    approximate: bool = False
    revision: int = NEWEST_REVISION
    x_format: str | None = None  # the format that it rounds activations to, if it names one

    @property
    def stages(self) -> Stages:
        if isinstance(self.precision, Stages):
            return self.precision
        return Stages(self.precision, self.precision, self.precision)

    @property
    def is_f32(self) -> bool:
        """Of weights and results. Every row of `x` is exact in any precision."""
        return self.stages.weights == self.stages.sums == self.stages.output == "f32"

    @property
    def is_tight(self) -> bool:
        """Whether a dense row's bound is sure to be far smaller than what a few of its terms add."""
        return self.is_f32 and not self.approximate

    @property
    def has_f16(self) -> bool:
        """Whether weights or results pass through fp16, with its short range."""
        return "f16" in (self.stages.weights, self.stages.sums, self.stages.output)
