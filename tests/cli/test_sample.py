"""sample: streaming, seeds and prompts."""

import json
import os
import pty
import subprocess

import pytest
from support import command, handspun, handspun_json, peak_memory, refusal, train


@pytest.fixture(scope="module")
def model(text, tmp_path_factory):
    run = tmp_path_factory.mktemp("model")
    train(text, run, "--steps", 400, "--batch", 16, "--threads", 1)
    return ["sample", run, "--device", "cpu", "--threads", 1]


def test_it_writes_what_it_learned(model):
    assert handspun_json(*model, "--prompt", "The old dy", "--tokens", 3, "--temperature", 0)["text"] == "er "


def test_the_seed_fixes_the_text_and_the_cache_changes_nothing(model):
    first, again, other = (handspun_json(*model, "--seed", seed)["ids"] for seed in (1, 1, 2))
    assert first == again != other and len(first) == 200
    assert (
        handspun_json(*model, "--temperature", 0)["ids"]
        == handspun_json(*model, "--temperature", 0, "--no-cache")["ids"]
    )


def test_streamed_bytes_are_the_tokens_bytes_and_json_stays_valid(model):
    flags = [*model, "--prompt", "é", "--temperature", 100, "--tokens", 500]
    result = handspun_json(*flags)
    written = bytes(token for token in result["ids"] if token < 256)
    assert handspun(*flags).stdout.replace(b"<|endoftext|>", b"") == "é".encode() + written + b"\n"
    assert "\ufffd" in result["text"]


def test_a_terminal_gets_no_control_codes(model):
    ours, theirs = pty.openpty()
    subprocess.run(command(*model, "--prompt", "\x1b[2J", "--temperature", 100), stdout=theirs, check=True)
    shown = os.read(ours, 4096).decode()
    assert shown.startswith("\\x1b[2J") and "\x1b" not in shown


def test_a_long_prompt_keeps_its_end_with_a_warning(model):
    flags = ["--tokens", 10, "--temperature", 0]
    done = handspun(*model, "--prompt", "x" * 50 + "The weaver spins", *flags)
    assert "last 16" in done.stderr
    assert done.stdout.endswith(handspun(*model, "--prompt", "The weaver spins", *flags).stdout)


def test_characters_need_no_prompt_and_refuse_an_unknown_one(text, tmp_path):
    train(text, tmp_path, "--steps", 1, "--tokenizer", "chars", "--vocab-size", 200)
    assert set(handspun_json("sample", tmp_path, "--temperature", 50)["text"]) <= set(text.read_text())
    assert "#" in refusal("sample", tmp_path, "--prompt", "#")
    assert "Use --stop" in refusal("sample", tmp_path, "--until-end")


def test_it_stops_before_a_text_that_spans_tokens(model):
    flags = [*model, "--prompt", "The old dy", "--seed", 1]
    whole = handspun_json(*flags)
    text = whole["text"]
    stop = text[text.index("\n") - 1 :][:4]
    stopped = handspun_json(*flags, "--stop", "never written", "--stop", stop)
    assert (stopped["text"], stopped["stopped_by"]) == (text[: text.index(stop)], "stop")
    assert stopped["ids"] == whole["ids"][: len((stopped["text"] + stop).encode())]
    assert handspun(*flags, "--stop", stop).stdout.decode() == "The old dy" + stopped["text"] + "\n"
    assert handspun_json(*flags, "--stop", text[-3:] + "#")["text"] == text  # what was held back comes out at the end
    assert "--stop is empty" in refusal(*flags, "--stop", "")


def test_it_stops_at_the_end_token_only_if_asked(model):
    flags = [*model, "--temperature", 100, "--tokens", 2000]
    ids = handspun_json(*flags)["ids"]
    stopped = handspun_json(*flags, "--until-end")
    assert len(ids) == 2000 and stopped["ids"] == ids[: ids.index(256) + 1]
    assert handspun(*flags, "--until-end").stdout == bytes(stopped["ids"][:-1]) + b"\n"


def test_a_short_text_takes_no_memory_for_a_long_context(text, tmp_path):
    train(text, tmp_path, "--steps", 1, "--arch", "llama", "--width", 256, "--layers", 1, "--threads", 1)
    flags = ["--device", "cpu", "--threads", 1, "--tokens", 5]
    handspun("export", tmp_path, "--format", "hf", "--out", tmp_path / "hf")
    short = peak_memory("sample", tmp_path / "hf", *flags)
    config = tmp_path / "hf" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 131072}))
    assert peak_memory("sample", tmp_path / "hf", *flags) < short + 10e6  # RoPE's whole table would be 67 MB


@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_narrow_weights_change_the_loss_a_little(talker, weights):
    flags = [talker, "--device", "cpu", "--threads", 1]
    assert handspun_json("chat", *flags, "--prompt", "count", "--weights", weights)["text"] == "1 2 3 4 5"
    score = ["eval", *flags, "--data", talker.parent / "talk.jsonl"]
    assert 0 < abs(handspun_json(*score, "--weights", weights)["loss"] - handspun_json(*score)["loss"]) < 0.01


def test_int8_weights_multiply_integers_unless_dtype_is_fp32(model, text):
    score = ["eval", *model[1:], "--data", text, "--context", 8, "--batch", 1, "--eval-tokens", 64]

    def change(weights):
        flags = [*score, "--weights", weights]
        return abs(handspun_json(*flags)["loss"] - handspun_json(*flags, "--dtype", "fp32")["loss"])

    assert 0 < change("int8") < 1e-4
    assert change("bf16") == 0


def test_the_reference_device_refuses_dtype_bf16_on_any_processor(model):
    assert "--dtype" in refusal(*model[:2], "--device", "reference", "--dtype", "bf16", "--isa", "portable")


# bf16 products would be imitated, and their rounding would sooner or later change a draw.
def test_dtype_bf16_narrows_only_the_weights_where_the_processor_has_no_such_products(model):
    flags = [*model, "--isa", "portable", "--temperature", 2, "--tokens", 2000]
    assert handspun_json(*flags, "--dtype", "bf16")["ids"] == handspun_json(*flags, "--weights", "bf16")["ids"]
