"""Uses checkpoints from two ranks of two devices, and prints what each case gave as JSON."""

import json
import sys
import threading
import time
import warnings
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import gradreduce as gr
from gradreduce import cluster
from gradreduce.checkpoint import _ranks, _version_2

gr.init()
_ranks._PAUSES_SECONDS = 0, 0.1  # A folder that is not shared will not become so.
root, process = Path(sys.argv[1]), jax.process_index()
# As on a TPU pod, where JAX numbers the processes in an order of its own.
rank, gather = 1 - gr.rank(), cluster.allgather_text
cluster.rank, cluster.allgather_text = lambda: rank, lambda *args: gather(*args)[::-1]
VALUES = np.arange(32, dtype=np.float32).reshape(4, 8)


def sharded(values, shape, *spec):
    sharding = NamedSharding(Mesh(np.reshape(jax.devices(), shape), ("data", "model")), P(*spec))
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def pmapped(values):
    state = gr.replicate(gr.DistributedGradReducer(compression="2bit").init(values[0]))
    own = jax.device_put(values[2 * process : 2 * process + 2], state.windows.sharding)
    return {"reducer": state._replace(compressor={"": {"residual": own}}), **gr.replicate({"w": 1})}


def holds(array, values):
    return all(np.array_equal(x.data, values[x.index]) for x in array.addressable_shards)


def own_rows():
    gr.save_checkpoint(root / "pmap", pmapped(VALUES), 1, metadata={"rank": rank})
    state = gr.restore_checkpoint(root / "pmap", pmapped(0 * VALUES))
    is_own = holds(state["reducer"].compressor[""]["residual"], VALUES[2 * process :][:2])
    return is_own, gr.checkpoint_metadata(root / "pmap")


def another_mesh():
    state = {"params": sharded(VALUES, (4, 1), "data"), "count": jax.numpy.int32(3)}
    gr.save_checkpoint(root / "sharded", state, 1)
    like = {"params": sharded(0 * VALUES, (2, 2), "model", "data"), "count": jax.numpy.int32(0)}
    state = gr.restore_checkpoint(root / "sharded", like)
    return holds(state["params"], VALUES), int(state["count"])


def same_leading_axis():
    """Whether each tree comes back, and the shape that `restore_params` finds."""
    found = {}
    for name, w in {"model": VALUES, "equal": 0 * VALUES + 1, "rows": VALUES + process}.items():
        state = {"params": {"w": jax.numpy.asarray(w), "b": np.zeros(4, np.float32)}}
        gr.save_checkpoint(root / name, state, 1)
        restored = gr.restore_checkpoint(root / name, jax.tree.map(lambda x: 0 * x, state))
        is_back = np.array_equal(restored["params"]["w"], w)
        found[name] = is_back, gr.restore_params(root / name)["w"].shape
    fewer = {"params": {"w": 0 * VALUES[:3], "b": np.zeros(3, np.float32)}}
    is_refused = "float32[3] in" in outcome(lambda: gr.restore_checkpoint(root / "equal", fewer))
    mapped = gr.replicate(jax.tree.map(lambda x: x[0], fewer))
    return (
        found,
        is_refused,
        holds(gr.restore_checkpoint(root / "equal", mapped)["params"]["w"], np.ones((4, 8))),
    )


def damage_that_one_rank_reads():
    for step in (1, 2):
        gr.save_checkpoint(root / "damaged", pmapped(step * VALUES), step)
    if rank == 0:
        file = next(root.glob("damaged/2/arrays/*/0.0"))  # It holds only this rank's residuals.
        file.write_bytes(bytes(file.stat().st_size))
    gr.barrier()
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        latest = gr.latest_checkpoint(root / "damaged")
        state = gr.restore_checkpoint(root / "damaged", pmapped(0 * VALUES))
    is_older = holds(state["reducer"].compressor[""]["residual"], VALUES[2 * process :][:2])
    return latest, is_older, sum("2 is damaged" in str(x.message) for x in heard)


def one_rank_asks_alone():
    _ranks.whoever_calls.__self__._patience = 0.1
    answers = [gr.latest_checkpoint(root / "pmap")] if rank else [1]
    gr.barrier()
    return [*answers, gr.latest_checkpoint(root / "pmap")]


def in_background():
    """Rank 1 writes only when told, so the main threads' calls fall in the middle of the save."""
    write, may_write = _version_2.write_pieces, threading.Event()
    if rank:
        _version_2.write_pieces = lambda *args: may_write.wait() and write(*args)
    total = jax.jit(lambda x: x.sum())
    total(sharded(VALUES, (4, 1), "data")).block_until_ready()
    state = pmapped(VALUES)
    saving = gr.save_checkpoint(root / "later", state, 1, metadata=rank, wait=False)
    jax.tree.map(lambda x: x.delete(), state)
    for number in range(20):
        gr.barrier()
        assert gr.allgather_object(number) == [number] * 2 and not gr.stop_requested()
    # One rank waits for its save, and the other for that rank, for longer than a deadlock may last.
    threading.Timer(3.5, may_write.set).start()
    if not rank:
        saving.wait()
    cluster.count_step()
    summed = total(sharded(VALUES, (4, 1), "data"))
    gr.barrier()
    _version_2.write_pieces = write
    state = gr.restore_checkpoint(root / "later", pmapped(0 * VALUES))
    is_own = holds(state["reducer"].compressor[""]["residual"], VALUES[2 * process :][:2])
    return is_own, float(summed), gr.checkpoint_metadata(root / "later")


def failure_that_one_rank_has_heard_of():
    def full(*_):
        raise OSError("The disk is full.")

    write = _version_2.write_pieces
    _version_2.write_pieces = full if rank else write
    saving = gr.save_checkpoint(root / "later", scalar, 2, wait=False)
    heard = "disk is full" in outcome(saving.wait) if not rank else True
    refused = "disk is full" in outcome(lambda: gr.save_checkpoint(root / "later", scalar, 3))
    _version_2.write_pieces = write
    gr.save_checkpoint(root / "later", scalar, 3, keep=1, wait=False)
    return heard, refused, gr.latest_checkpoint(root / "later")


def outcome(case):
    try:
        return case()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


lopsided = root / ("pmap" if rank else "empty")
scalar = [np.float32(0)]
cases = {
    "own rows": own_rows,
    "another mesh": another_mesh,
    "same leading axis": same_leading_axis,
    "damage": damage_that_one_rank_reads,
    "unshared save": lambda: gr.save_checkpoint(root / f"own{rank}", scalar, 1),
    "unshared latest": lambda: gr.latest_checkpoint(lopsided),
    "unshared restore": lambda: gr.restore_checkpoint(lopsided, scalar),
    "other runs": lambda: gr.restore_checkpoint(root / ["pmap", "sharded"][rank], scalar),
    "other steps": lambda: gr.save_checkpoint(root / "bad", scalar, rank),
    "other values": lambda: gr.save_checkpoint(root / "bad", [np.float32(rank)], 1),
    "bad metadata": lambda: gr.save_checkpoint(root / "bad", scalar, 1, metadata=[0, {0}][rank]),
    "taken": lambda: gr.save_checkpoint(root / "pmap", scalar, 1),
    "other waits": lambda: gr.save_checkpoint(root / "bad", scalar, 1, wait=bool(rank)),
    "other resets": lambda: gr.restore_checkpoint(root / "pmap", scalar, reset_reducer=bool(rank)),
    "background": in_background,
    "background failure": failure_that_one_rank_has_heard_of,
    "alone": one_rank_asks_alone,
}
print(json.dumps({name: outcome(case) for name, case in cases.items()}))

# The program ends with a save under way, which rank 1 is late to write.
write_pieces = _version_2.write_pieces
_version_2.write_pieces = lambda *args: time.sleep(0.5 * rank) or write_pieces(*args)
gr.save_checkpoint(root / "last", {"params": sharded(VALUES, (4, 1), "data")}, 1, wait=False)
