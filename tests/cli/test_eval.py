"""`eval` on data and on HellaSwag, against a forward pass in NumPy."""

import gzip
import json
import math
import random

import numpy as np
import pytest
from gpt2_folder import CONFIG, random_weights, token_losses, write_folder
from support import checkpoints, column, handspun, handspun_json, refusal, train, write_text

WEIGHTS = random_weights()
CONTEXT = CONFIG["n_positions"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The start of an eval command."""
    return "eval", write_folder(tmp_path_factory.mktemp("eval") / "model", WEIGHTS), "--tokenizer", "bytes"


@pytest.mark.parametrize("batch", [1, 3, 100])
def test_any_batch_size_weighs_every_token_once(model, tmp_path, batch):
    ids = list(write_text(tmp_path / "text.txt", sentences=5).read_bytes())
    assert (len(ids) - 1) % CONTEXT > 0
    losses = np.concatenate(
        [token_losses(WEIGHTS, ids[at : at + CONTEXT + 1]) for at in range(0, len(ids) - 1, CONTEXT)]
    )
    loss = losses.mean()
    expected = {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": loss / math.log(2), "tokens": len(ids) - 1}
    score = handspun_json(*model, "--data", tmp_path / "text.txt", "--batch", batch)
    assert score == pytest.approx(expected, rel=1e-5)  # fp32 against fp64


def random_items(count):
    chance = random.Random(1)

    def words(most):
        return "".join(chance.choices("abcdefg ", k=chance.randint(0, most)))

    return [{"ctx": words(16), "endings": [words(7) + c for c in "wxyz"], "label": i % 4} for i in range(count)]


def jsonl(items):
    return "".join(json.dumps(item) + "\n" for item in items)


ITEMS = [*random_items(30), {"ctx": "", "endings": ["a" * 40, "b", "c", "d"], "label": "2"}]


@pytest.mark.parametrize("batch", [1, 7])
def test_hellaswag_picks_the_likeliest_ending_and_counts_the_items_that_it_cuts(model, tmp_path, batch):
    choices, choices_norm, truncated = [], [], 0
    for item in ITEMS:
        start, endings = list(item["ctx"].encode()) or [256], [list(f" {e}".encode()) for e in item["endings"]]
        losses = [token_losses(WEIGHTS, (start + ending)[-CONTEXT - 1 :])[-len(ending) :] for ending in endings]
        choices.append(np.argmin([loss.sum() for loss in losses]))
        choices_norm.append(np.argmin([loss.mean() for loss in losses]))
        truncated += len(start) + max(map(len, endings)) > CONTEXT + 1
    labels = np.array([int(item["label"]) for item in ITEMS])
    assert truncated > 1 and choices != choices_norm

    (tmp_path / "items.jsonl").write_text(jsonl(ITEMS))
    done = handspun(*model, "--hellaswag", tmp_path / "items.jsonl", "--batch", batch, "--json")
    assert f"{truncated} of 31 items are longer" in done.stderr
    assert json.loads(done.stdout) == {
        "accuracy": np.mean(labels == choices),
        "accuracy_norm": np.mean(labels == choices_norm),
        "items": 31,
        "truncated": truncated,
        "choices": choices,
        "choices_norm": choices_norm,
    }


def test_the_usual_variants_of_a_hellaswag_file_give_the_same_result(model):
    text = jsonl(ITEMS[:5])
    expected = handspun_json(*model, "--hellaswag", "-", "--items", 5, input=jsonl(ITEMS).encode())
    windows = text.replace("\n", "\r\n\r\n").strip()
    for content in (windows.encode("utf-8-sig"), windows.encode("utf-16"), gzip.compress(text.encode())):
        assert handspun_json(*model, "--hellaswag", "-", input=content) == expected


@pytest.mark.parametrize(
    "line, words",
    [
        ("{", "not a JSON object"),
        (json.dumps({"text": "a"}), '"ctx"'),
        (json.dumps(ITEMS[0] | {"endings": ["a", "b", "c", 4]}), '"endings"'),
        (json.dumps(ITEMS[0] | {"label": 4}), '"label"'),
        (json.dumps(ITEMS[0] | {"label": ""}), "validation set"),
    ],
)
def test_a_bad_item_is_refused_by_line(model, line, words):
    message = refusal(*model, "--hellaswag", "-", input=(jsonl(ITEMS[:2]) + "\n" + line).encode())
    assert " line 4 " in message and words in message


def test_an_empty_set_or_none_or_two_are_refused(model):
    assert "no items" in refusal(*model, "--hellaswag", "-", input=b"\n")
    assert "at least 2" in refusal(*model, "--data", "-", input=b"a")
    assert "either --data or --hellaswag" in refusal(*model)
    assert "either --data or --hellaswag" in refusal(*model, "--data", "a", "--hellaswag", "b")


def test_an_overfitting_run_warns_and_keeps_its_best_model(text, tmp_path):
    run, few = tmp_path / "run", write_text(tmp_path / "few.txt", sentences=2)
    flags = ["--val", text, "--eval-tokens", 1000, "--eval-every", 10, "--steps", 150, "--dropout", 0.1]
    warnings = train(few, run, *flags).stderr
    assert "repeats its data" in warnings and "turned upward" in warnings
    losses = column(run, "val_loss", "eval")
    assert min(losses) < losses[-1]
    for saved, loss in [(run / "best", min(losses)), (checkpoints(run)[-1], losses[-1])]:  # so dropout was off
        assert handspun_json("eval", saved, "--data", text, "--eval-tokens", 1000)["loss"] == pytest.approx(loss)


def test_a_wobble_in_a_loss_near_zero_is_no_warning(tmp_path):
    run, text = tmp_path / "run", tmp_path / "text.txt"
    text.write_text("ab" * 5000)
    shape = ["--layers", 1, "--heads", 1, "--width", 16, "--context", 8, "--isa", "portable"]
    flags = [*shape, "--eval-tokens", 64, "--eval-every", 10, "--steps", 200, "--lr", 0.03, "--dropout", 0.3]
    warnings = train(text, run, *flags).stderr
    losses = column(run, "val_loss", "eval")
    assert any(1.02 * min(losses[:i]) < losses[i] < 0.001 for i in range(1, len(losses)))
    assert "turned upward" not in warnings
