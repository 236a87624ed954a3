import itertools
import re

import jax
import numpy as np
import optax
import pytest
import word_embeddings as example
from support import text

import gradreduce as gr

SENTENCE = "The café\u2019s naïve owner said, \u201cWe don\u2019t serve crème brûlée today.\u201d\n"
WORDS = "the café's naïve owner said we don't serve crème brûlée today"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_give_the_same_words(encoding, newline, tmp_path):
    prose = text.python_reference()[:5000].encode("ascii", "ignore").decode()
    (tmp_path / "a.txt").write_text(SENTENCE + prose, encoding, newline=newline)
    named = [] if encoding.startswith("utf-8") else [encoding]
    words = text.words_of(text.read(tmp_path / "a.txt", *named))
    assert words == WORDS.split() + text.words_of(prose)


def test_spellings_of_one_word_are_merged():
    words = text.words_of("Cafe\u0301 CAFÉ \ufb01ne fi\xadne it\u2019s it's")
    assert words == ["café", "café", "fine", "fine", "it's", "it's"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"", "too short"),
        (b"Only a few words.", "too short"),
        (b"the same words again " * 2000, "4 of them different"),
        (np.random.default_rng(0).bytes(5000), "not plain text"),
        (SENTENCE.encode("cp1252"), "--encoding"),
    ],
    ids=["missing", "empty", "short", "repetitive", "binary", "not UTF-8"],
)
def test_bad_text_gets_a_message(content, message, tmp_path, capsys):
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        example.main(["--text", str(tmp_path / "a.txt")])
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_sparse_training_equals_dense_training_on_one_device():
    corpus = text.corpus_of(text.words_of(text.python_reference()))
    first = example.init_tables(len(corpus.vocabulary))
    optimizer, count = optax.adagrad(0.1, initial_accumulator_value=1e-6), jax.device_count()

    def loss(tables, batch):
        word, near, random = (batch[k].reshape(count, -1) for k in ("word", "near", "random"))
        words, contexts = tables["words"][word], tables["contexts"]
        true = jax.nn.log_sigmoid((words * contexts[near]).sum(-1))
        false = jax.nn.log_sigmoid(-words @ contexts[random].swapaxes(1, 2))
        return -true.mean() - example.NEGATIVES * false.mean()

    expected, state, gradient = first, optimizer.init(first), jax.jit(jax.grad(loss))
    for batch in itertools.islice(example.batches(corpus), 5):
        updates, state = optimizer.update(gradient(expected, batch), state)
        expected = optax.apply_updates(expected, updates)
    actual = example.train(first, gr.DistributedGradReducer(), corpus, steps=5)
    for name in first:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-5)


@pytest.mark.slow
def test_the_example_learns_and_sends_only_rows(capsys):
    example.main([])
    output = capsys.readouterr().out
    before, after = map(float, re.findall(r"([\d.]+)%", output))
    assert before == pytest.approx(50, abs=2) and after > 60
    assert re.search(r"uppercase: .*\blowercase\b", output), output
    assert re.search(r"left: .*\bright\b", output), output

    count, plain = jax.device_count(), output.replace(",", "")
    sent, dense = map(int, re.search(r"sent (\d+) bytes a step against (\d+)", plain).groups())
    ids = 2 * example.BATCH_SIZE // count + example.RANDOM_WORDS
    assert sent == (count - 1) * ids * 4 * (example.WIDTH + 1) < dense / 5


@pytest.mark.slow
def test_own_text_puts_words_of_one_topic_together(tmp_path, capsys):
    rng = np.random.default_rng(0)
    topics = [[topic + letter for letter in "abcdefghij"] for topic in ("sea", "sky", "land")]
    passages = [" ".join(rng.choice(topics[i % 3], 300)) for i in range(90)]
    (tmp_path / "a.txt").write_text("\n".join(passages), "utf-16")
    file = ["--text", str(tmp_path / "a.txt"), "--encoding", "utf-16"]
    example.main([*file, "--steps", "200", "--words", "Skya", "moon"])
    output = capsys.readouterr().out
    assert set(re.search(r"skya: (.*)", output)[1].split(", ")) < set(topics[1])
    assert "moon: too rare" in output
