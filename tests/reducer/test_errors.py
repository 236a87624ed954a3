import jax
import jax.numpy as jnp
import numpy as np
import pytest
from replicas import run

import gradreduce as gr
from gradreduce.compression import PowerSGD, TopK, TwoBit

Reducer = gr.DistributedGradReducer
X = np.ones((2, 3), np.float32)
ROWS = gr.RowTensor([0], [[1.0]], (3, 1))


def update_with_state_of(like, grads, **options):
    reducer = Reducer(**options)
    return run(lambda _: reducer.update(grads, reducer.init(like)), X)


BAD_USE = {
    "inside jax.pmap": lambda: Reducer()(X),
    "'batch'. The mapped axes here are .'data',.": lambda: run(Reducer("batch"), X, mode="pmap"),
    "axis_name must be": lambda: Reducer(()),
    r"has allreduce_filter\['b'\]": lambda: run(Reducer(allreduce_filter={"b": True}), {"a": X}),
    r"nothing about grads\[1\]": lambda: run(Reducer(ps_parameters=[True]), [X, X]),
    "must be True or False; got 1": lambda: Reducer(allreduce_filter=[1]),
    "result for grads must be": lambda: run(Reducer(allreduce_filter=lambda *_: None), X),
    "is traced": lambda: run(Reducer(allreduce_filter=lambda _, x: x.sum() > 0), X),
    "degree must be an integer of at least 1": lambda: Reducer(degree=0),
    "bucket_bytes": lambda: Reducer(bucket_bytes=-1),
    "accumulation_steps must": lambda: Reducer(accumulation_steps=1.5),
    "mean must": lambda: Reducer(mean="sum"),
    "sparse_as_dense": lambda: Reducer(sparse_as_dense="yes"),
    "Unknown compression '3bit'.*'2bit'": lambda: Reducer(compression="3bit"),
    "Unknown key 'treshold'.*'threshold'": lambda: Reducer(
        compression={"type": "2bit", "treshold": 1}
    ),
    "needs a 'type'": lambda: Reducer(compression={"threshold": 1}),
    "subclass of gr.Compressor": lambda: Reducer(compression=3),
    "threshold must be a positive": lambda: TwoBit(-0.5),
    "neg_threshold must be a negative": lambda: TwoBit(neg_threshold=1, pos_threshold=1),
    "pos_threshold must be a positive": lambda: TwoBit(neg_threshold=-1, pos_threshold=np.nan),
    "or both": lambda: TwoBit(neg_threshold=-1),
    "implementation must": lambda: TwoBit(implementation="triton"),
    "give a number": lambda: TwoBit("auto").quantize(X, X),
    "The residual has shape": lambda: TwoBit().quantize(X, X[0]),
    "Pass the shape that was quantized": lambda: TwoBit().dequantize(np.uint32([0]), (17,)),
    "fraction": lambda: TopK(0),
    "rank must": lambda: PowerSGD(0),
    "TwoBit.* keeps state.*wrap.*reducer.update": lambda: Reducer(compression="2bit").wrap(sum),
    "accumulation_steps keeps state": lambda: run(Reducer(accumulation_steps=2), X),
    "TopK.* keeps state": lambda: run(Reducer(compression=lambda *_: "topk"), X),
    r"reducer.wrap\(loss_fn\)": lambda: Reducer()(lambda params: 0.0),
    "needs mean=True": lambda: run(lambda g: Reducer(degree=2)(g, weight=1), X),
    "one number for each replica": lambda: run(lambda g: Reducer()(g, weight=g), X),
    "needs float leaves": lambda: run(lambda g: Reducer()(g.astype(int), weight=1), X),
    r"grads\['on'\] is bool": lambda: run(Reducer(), {"on": X > 0}),
    "must come from reducer.init": lambda: Reducer().update(X, None),
    "holds several replicas": lambda: Reducer().update(X, gr.replicate(Reducer().init(X))),
    "holds shapes": lambda: update_with_state_of(X[0], X, compression="2bit"),
    r"entry for grads\[1\]": lambda: update_with_state_of([X], [X, X], accumulation_steps=2),
    "would not use": lambda: update_with_state_of([X, X], [X], compression="2bit"),
    "init did not see": lambda: update_with_state_of(jnp.ones((3, 1)), ROWS, accumulation_steps=2),
    "room for 1": lambda: update_with_state_of(ROWS, ROWS + ROWS, accumulation_steps=2),
    "replicas must": lambda: Reducer().traffic(X, 0),
    "No mapped axis": lambda: jax.jit(lambda x: gr.per_replica(x, "data"))(X),
}


@pytest.mark.parametrize("message", BAD_USE)
def test_bad_use_names_the_cause_briefly(message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        BAD_USE[message]()
    assert len(str(caught.value)) < 300
