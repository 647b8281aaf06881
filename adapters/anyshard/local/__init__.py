"""`parameters="local"`: a view on a global model, for scripts that were written for flat shards.

The user's `Parameter` objects become *pieces*: plain tensors over this rank's shards. The global parameters stay behind
them, and the core works with those as it always does. There is one rule. `parameters()` and `.grad` give pieces, and
within a call of the model its attributes give whole weights.

Nothing sees a write to a piece, so no rank can read the weights alone: each call needs all ranks.
"""
