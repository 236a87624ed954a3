"""Compressors as users would write them."""

import jax.numpy as jnp

import gradreduce as gr


class ScaledInt8(gr.Compressor):
    """In Horovod's style, with a scale that differs between replicas."""

    @staticmethod
    def compress(tensor):
        scale = jnp.maximum(jnp.max(jnp.abs(tensor)) / 127, 1e-37)
        return jnp.round(tensor / scale).astype(jnp.int8).ravel(), (scale, tensor.shape, "a note")

    @staticmethod
    def decompress(tensor, ctx):
        return (tensor * ctx[0]).reshape(ctx[1])


class RoundingWithResidual(gr.compression.StatefulCompressor):
    def init(self, tensor):
        return {"residual": tensor}

    def compress(self, tensor, state):
        corrected = tensor + state["residual"]
        payload, ctx = ScaledInt8.compress(corrected)
        return payload, ctx, {"residual": corrected - self.decompress(payload, ctx)}

    def decompress(self, tensor, ctx):
        return ScaledInt8.decompress(tensor, ctx)
