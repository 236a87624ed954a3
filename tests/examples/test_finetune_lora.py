"""The LoRA example on a tiny random GPT-2, against that model written out in NumPy."""

import json
import re
import shutil
import signal
from pathlib import Path

import finetune_lora as example
import jobs
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from support import gpt2

WIDTH, HEADS, LAYERS, LENGTH = 32, 2, 2, 8
WORDS = list("abcdefghijklmnop")
CONFIG = {"model_type": "gpt2", "n_layer": LAYERS, "n_head": HEADS, "layer_norm_epsilon": 1e-5}
STEPS = 400


@pytest.fixture
def folder(tmp_path):
    """Holds a model, and a text in which each word tells the next."""
    rng = np.random.default_rng(0)
    shapes = {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (LENGTH, WIDTH)}
    layers = {"ln_f": (1,)}
    for i in range(LAYERS):
        layers |= {f"h.{i}.ln_1": (1,), f"h.{i}.attn.c_attn": (1, 3), f"h.{i}.attn.c_proj": (1, 1)}
        layers |= {f"h.{i}.ln_2": (1,), f"h.{i}.mlp.c_fc": (1, 4), f"h.{i}.mlp.c_proj": (4, 1)}
    for name, widths in layers.items():
        shape = tuple(WIDTH * x for x in widths)
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    weights = {name: 0.15 * rng.standard_normal(shape, "f") for name, shape in shapes.items()}
    weights |= {name: x + 1 for name, x in weights.items() if re.search(r"ln_.\.weight", name)}
    weights["h.0.attn.bias"] = np.tri(LENGTH, dtype=bool)
    (tmp_path / "base").mkdir()
    named = {f"transformer.{name}": x for name, x in weights.items()}
    safetensors.numpy.save_file(named, tmp_path / "base" / "model.safetensors")
    (tmp_path / "base" / "config.json").write_text(json.dumps(CONFIG))
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "a")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "base" / "tokenizer.json"))
    (tmp_path / "text.txt").write_text(" ".join(WORDS * 40))
    return tmp_path


def arguments(folder, run="run"):
    places = ["--model", folder / "base", "--text", folder / "text.txt", "--run", folder / run]
    return [*map(str, places), "--length", str(LENGTH), "--steps", str(STEPS), "--rate", "0.01"]


def held_out_loss(model_folder):
    """In float64, one passage, position and head at a time. 7 of the 71 passages are held out."""
    stored = safetensors.numpy.load_file(model_folder / "model.safetensors")
    w = {name.removeprefix("transformer."): np.float64(x) for name, x in stored.items()}

    def norm(name, x):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def softmax(x):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    losses = []
    for ids in (np.arange(71 * 9) % len(WORDS)).reshape(71, 9)[-7:]:
        x = w["wte.weight"][ids[:-1]] + w["wpe.weight"]
        for block in (f"h.{i}." for i in range(LAYERS)):
            q, k, v = np.split(linear(block + "attn.c_attn", norm(block + "ln_1", x)), 3, axis=1)
            mixed = np.zeros_like(x)
            for head in np.split(np.arange(WIDTH), HEADS):
                for t in range(LENGTH):
                    scores = k[: t + 1, head] @ q[t, head] / len(head) ** 0.5
                    mixed[t, head] = softmax(scores) @ v[: t + 1, head]
            x = x + linear(block + "attn.c_proj", mixed)
            h = linear(block + "mlp.c_fc", norm(block + "ln_2", x))
            h = h * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))) / 2
            x = x + linear(block + "mlp.c_proj", h)
        chances = softmax(norm("ln_f", x) @ w["wte.weight"].T)
        losses.append(-np.log(chances[np.arange(LENGTH), ids[1:]]).mean())
    return np.mean(losses)


def merged_as_peft_does(adapter_folder):
    """The base that the adapter names, with W + (alpha / r) B A for each module that it targets."""
    config = json.loads((adapter_folder / "adapter_config.json").read_text())
    factors = safetensors.numpy.load_file(adapter_folder / "adapter_model.safetensors")
    base = Path(config["base_model_name_or_path"])
    weights = safetensors.numpy.load_file(base / "model.safetensors")
    assert (config["peft_type"], config["task_type"]) == ("LORA", "CAUSAL_LM")
    for module in [name.removesuffix(".weight") for name in weights]:
        if any(module.endswith(f".{target}") for target in config["target_modules"]):
            a, b = (factors.pop(f"base_model.model.{module}.lora_{x}.weight") for x in "AB")
            assert a.shape[0] == b.shape[1] == config["r"]
            change = config["lora_alpha"] / config["r"] * b @ a
            weights[f"{module}.weight"] += change.T if config["fan_in_fan_out"] else change
    assert not factors
    return weights


@pytest.mark.slow
def test_two_processes_learn_stop_resume_and_export(folder):
    script, cache = Path(example.__file__), {"JAX_COMPILATION_CACHE_DIR": folder / "cache"}
    with jobs.start(script, args=arguments(folder), env=cache) as job:
        job.await_output("Step 10: loss")
        job.popen.send_signal(signal.SIGTERM)
        first = job.wait()
    (stopped,) = re.findall(r"Stopped after step (\d+)", first.stdout)
    assert not (folder / "run" / "model").exists()
    second = jobs.run(script, args=arguments(folder), env=cache)
    assert second.status == 0 and f"Resuming from step {stopped}." in second.stdout, second

    printed = dict(re.findall(r"Step (\d+): held-out loss ([\d.]+)", first.stdout + second.stdout))
    before, after = float(printed["0"]), float(printed[str(STEPS)])
    assert before == pytest.approx(held_out_loss(folder / "base"), abs=2e-4)
    assert after == pytest.approx(held_out_loss(folder / "run" / "model"), abs=2e-4)
    assert after < before / 4
    expected = merged_as_peft_does(folder / "run" / "adapter")
    for name, x in safetensors.numpy.load_file(folder / "run/model/model.safetensors").items():
        np.testing.assert_allclose(x, expected[name], atol=1e-5, err_msg=name)
    assert float(re.search(r"a saving of ([\d.]+)x", second.stdout)[1]) > 3
    saved = [x.stat().st_size for x in (folder / "run").glob(f"checkpoints/{STEPS}/arrays/*/*")]
    # The adapters, Adam's two moments and two residuals: nothing of the base.
    assert sum(saved) < 5 * 4 * LAYERS * 8 * 6 * WIDTH + 100
    assert example.gr.checkpoint_metadata(folder / "run" / "checkpoints")[1]["seen"] == 8 * STEPS


def test_each_epoch_holds_every_passage_once_whatever_the_batch_size():
    passages = np.arange(7)
    in_threes = np.concatenate([example.batch_at(passages, 3 * i, 3) for i in range(7)])
    assert in_threes.tolist() == example.batch_at(passages, 0, 21).tolist()
    epochs = in_threes.reshape(3, 7)
    assert (np.sort(epochs) == passages).all() and len({*map(tuple, epochs)}) == 3


def another_runs_checkpoint(folder):
    state = [np.float32(1)]
    example.gr.save_checkpoint(folder / "run" / "checkpoints", state, 1, metadata={"of": "other"})


def a_link_to_the_base(folder, name="model"):
    (folder / "run").mkdir()
    (folder / "run" / name).symlink_to(folder / "base")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda x: (x / "base" / "tokenizer.json").unlink(), "lacks tokenizer.json"),
        (lambda x: (x / "base" / "model.safetensors").write_text("?"), "Cannot load"),
        (lambda x: (x / "base" / "config.json").write_text('{"model_type": "t5"}'), "is 't5'"),
        (lambda x: (x / "text.txt").write_text("a b c"), "has 3 tokens"),
        (lambda x: shutil.rmtree(x / "base"), "is not a folder"),
        (a_link_to_the_base, "would replace"),
        (lambda x: a_link_to_the_base(x, "adapter"), "would replace"),
        pytest.param(another_runs_checkpoint, "another model, text", marks=pytest.mark.slow),
    ],
)
def test_bad_input_gets_a_message(fault, message, folder, capsys, monkeypatch):
    def no_hub(name, **_):
        raise OSError(f"{name} was not found")

    monkeypatch.setattr(gpt2.huggingface_hub, "snapshot_download", no_hub)
    monkeypatch.setattr(example.gr, "init", lambda: None)
    fault(folder)
    with pytest.raises(SystemExit, match="2"):
        example.main(arguments(folder))
    assert message in capsys.readouterr().err
