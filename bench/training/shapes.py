"""The published OPT configurations, so that no checkpoint has to be downloaded."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, slots=True)
class Shape:
    width: int
    layers: int
    heads: int
    vocabulary: int = 50272
    positions: int = 2048

    @property
    def layer_parameters(self) -> int:
        attention = 4 * (self.width**2 + self.width)
        feed_forward = 8 * self.width**2 + 5 * self.width
        norms = 4 * self.width
        return attention + feed_forward + norms

    @property
    def largest_block_parameters(self) -> int:
        return max(self.layer_parameters, max(self.vocabulary, self.positions + 2) * self.width)

    @property
    def parameters(self) -> int:
        # OPT reserves two extra positions, and its output layer is tied to the token embedding.
        embeddings = (self.vocabulary + self.positions + 2) * self.width
        final_norm = 2 * self.width
        return embeddings + self.layers * self.layer_parameters + final_norm


SHAPES = {
    "opt-tiny": Shape(width=64, layers=4, heads=4, vocabulary=512, positions=1024),  # For tests.
    "opt-125m": Shape(width=768, layers=12, heads=12),
    "opt-1.3b": Shape(width=2048, layers=24, heads=32),
    "opt-2.7b": Shape(width=2560, layers=32, heads=32),
    "opt-6.7b": Shape(width=4096, layers=32, heads=32),
    "opt-13b": Shape(width=5120, layers=40, heads=40),
}
