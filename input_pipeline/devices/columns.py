"""Derives a batch's columns on the device from tokens and their marks."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from input_pipeline import marks


@dataclass(frozen=True)
class Columns:
    row_length: int
    width: int  # the tokens in a row
    prompt_length: int  # above 0 for DPO
    with_source: bool

    def derive(self, rows: jax.Array) -> dict[str, jax.Array]:
        """`rows` are those of a slab: tokens, marks, and then the source plus one."""
        tokens, marked = rows[:, : self.width], rows[:, self.width : 2 * self.width]
        columns = self._pairs(tokens, marked) if self.prompt_length else self._causal(tokens, marked, rows[:, 1:])
        return columns | ({"source": rows[:, 2 * self.width] - 1} if self.with_source else {})

    def _pairs(self, tokens: jax.Array, marked: jax.Array) -> dict[str, jax.Array]:
        prompt, end = self.prompt_length, self.row_length
        parts = {"prompt": slice(0, prompt), "chosen": slice(prompt, end), "rejected": slice(end, None)}
        return {
            f"{name}_{kind}": array[:, part]
            for name, part in parts.items()
            for kind, array in (("ids", tokens), ("mask", marked))
        }

    def _causal(self, tokens: jax.Array, marked: jax.Array, shifted: jax.Array) -> dict[str, jax.Array]:
        """`shifted` is the slab from its second word on, which is cheaper than padding."""
        width = self.width
        if marks.holds_segment(self.row_length):
            segments = marked >> marks.SEGMENT_SHIFT
            next_segments = shifted[:, width : 2 * width] >> marks.SEGMENT_SHIFT
            counted = (marked & ((1 << marks.SEGMENT_SHIFT) - 1)) >> marks.POSITION_SHIFT
        else:
            counted = marked >> marks.POSITION_SHIFT
            segments = jnp.where(counted > 0, jnp.cumsum(counted == 1, axis=1, dtype=jnp.int32), 0)
            next_segments = jnp.roll(segments, -1, axis=1)
        positions = jnp.maximum(counted - 1, 0)
        return {
            "inputs": tokens,
            "inputs_position": positions,
            "inputs_segmentation": segments,
            "targets": jnp.where(jnp.arange(width) < width - 1, shifted[:, :width], 0),
            "targets_position": positions,
            "targets_segmentation": next_segments * (marked & marks.LOSS),  # A row's last token has no loss.
        }
