"""`SamplerConfig`: what a sampler's batches are to hold."""

from collections.abc import Mapping
from dataclasses import dataclass

from replaystore.sampling.batch.deriving import Derivation
from replaystore.sampling.batch.goals import Goals
from replaystore.sampling.batch.hindsight import Hindsight
from replaystore.sampling.batch.metadata import MetadataKey
from replaystore.sampling.batch.plan import Items, RewardTransform
from replaystore.views.resizing import Size


@dataclass(frozen=True)
class SamplerConfig:
    """A sampler's checked arguments."""

    items: Items
    paths: list[str]
    reward_transform: RewardTransform | None
    hindsight: Hindsight | None
    goals: Mapping[str, Goals]
    sizes: Mapping[str, Size]  # of the fields that are resized
    metadata: tuple[MetadataKey, ...]
    initial_items: Items  # `items` as they were before any setting was changed
    derive: tuple[Derivation, ...] = ()

    @property
    def runs_user_code(self) -> bool:
        """Whether making a batch runs the user's code."""
        derives = any(derivation._inputs is None for derivation in self.derive)
        return self.hindsight is not None or self.reward_transform is not None or derives

    @property
    def terminates_before_planning(self) -> bool:
        """Whether a `terminated_fn` decides which rows are read. Of a transition of one step it only sets the flags."""
        if self.hindsight is None or self.hindsight._terminated_fn is None:
            return False
        shape = self.items.transition_shape()
        return shape is None or shape.n_step > 1 or bool(self.derive)

    @property
    def has_random_goals(self) -> bool:
        makers: list[Goals | Hindsight | None] = [*self.goals.values(), self.hindsight]
        return any(maker and "random" in maker._strategy.weights for maker in makers)
