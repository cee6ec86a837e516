"""The pass, as in the model's diagram. Every thread runs it, and each line is a step that they share."""

from core.backends.fused.arrays import Activations, Cache, ForwardBatch, Weights
from core.backends.fused.attention import attend, rotate_and_cache
from core.backends.fused.layers import add_and_norm, matmul, quantize, swiglu
from core.backends.fused.team import Team


def forward(team: Team, model: Weights, cache: Cache, batch: ForwardBatch, x: Activations) -> None:
    """From the embeddings in `x.hidden` to `x.logits`. The step before a matmul leaves it its input, in integers."""
    for layer in range(len(model.qkv.tiles)):
        # Attention
        add_and_norm(team, x, batch.rows, model.qkv, layer, model.epsilon)
        matmul(team, x, model.qkv, layer, x.qkv)
        rotate_and_cache(team, x, model, cache, batch, layer)
        attend(team, x, model, cache, batch, layer)
        quantize(team, x, x.attended, model.output, layer)
        matmul(team, x, model.output, layer, x.update)

        # The MLP
        add_and_norm(team, x, batch.rows, model.gate_up, layer, model.epsilon)
        matmul(team, x, model.gate_up, layer, x.gate_up)
        swiglu(team, x, model.down, layer)
        matmul(team, x, model.down, layer, x.update)

    # The head, for the wanted rows alone
    for last in range(len(model.head.tiles)):
        add_and_norm(team, x, batch.wanted, model.head, last, model.epsilon)
        matmul(team, x, model.head, last, x.logits)
