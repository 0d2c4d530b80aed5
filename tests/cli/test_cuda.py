"""Training, sampling and scoring on CUDA, against the CPU."""

import functools
import itertools
import json

import numpy as np
import pytest
from gpu import GPU, needs_cuda, simulator
from support import checkpoints, column, handspun, handspun_json, outcome, read_safetensors, train

pytestmark = needs_cuda

# Sizes off every tile: 257 tokens, 19 positions, and micro-batches of 2 and 1.
SMALL = "--width 64 --heads 1 --context 19 --batch 3 --micro-batch 2 --lr 0.003 --eval-tokens 64".split()
CUDA = ["--device", "cuda"]
MODELS = {
    "gpt2": [],
    "gpt2 with dropout and muon": ["--dropout", 0.1, "--optimizer", "muon", "--layers", 1],
    "nanochat": ["--arch", "nanochat", "--optimizer", "muon", "--warmup", 1, "--lr", 0.001],
    "llama": "--arch llama --heads 2 --kv-heads 1 --head-size 64 --qk-norm --recompute".split(),
}


@pytest.fixture(scope="module")
def trained(text, tmp_path_factory):
    """The run folder for a model and more flags, trained once for 5 steps: enough to replay each graph twice."""

    # Some of a fresh nanochat's gradients are exactly 0, and AdamW turns their rounding noise into whole steps. No two
    # devices agree on those, so it starts from weights that have moved.
    started = tmp_path_factory.mktemp("started") / "run"
    train(text, started, *SMALL, "--steps", 5, *MODELS["nanochat"])

    @functools.cache
    def run(model, *flags):
        out = tmp_path_factory.mktemp("run") / "run"
        start = ["--init", started] if model == "nanochat" else []
        train(text, out, *SMALL, "--steps", 5, *CUDA, *MODELS[model], *start, *flags, under=GPU)
        return out

    return run


def largest_gap(run, other, name="loss", kind="train"):
    return np.abs(np.subtract(column(run, name, kind), column(other, name, kind))).max()


@pytest.mark.parametrize("dtype, tolerance", [("auto", 0.02), ("fp32", 1e-4)])
def test_twenty_steps_follow_the_cpu(text, tmp_path, dtype, tolerance):
    train(text, tmp_path / "cpu", *SMALL, "--steps", 20)
    train(text, tmp_path / "cuda", *SMALL, "--steps", 20, *CUDA, "--dtype", dtype, under=GPU)
    losses = column(tmp_path / "cuda", "loss")
    assert len(losses) == 20 and losses[-1] < losses[0] - 1
    assert largest_gap(tmp_path / "cuda", tmp_path / "cpu") < tolerance
    assert largest_gap(tmp_path / "cuda", tmp_path / "cpu", "val_loss", "eval") < tolerance


@pytest.mark.parametrize("variant", ["flash_mma", "all"])
def test_twenty_steps_on_an_h100_follow_the_cpu(text, tmp_path, monkeypatch, variant):
    """flash_mma is the default there too, so asking for it changes nothing."""
    monkeypatch.setenv("HANDSPUN_CUDA_USE", variant)
    flags = [*SMALL, "--layers", 1, "--steps", 20]
    profile = tmp_path / "profile.json"
    train(text, tmp_path / "cpu", *flags)
    train(text, tmp_path / "cuda", *flags, *CUDA, under=simulator("--card", "h100", "--profile", profile))
    assert largest_gap(tmp_path / "cuda", tmp_path / "cpu") < 0.02

    kernels = json.loads(profile.read_text())["kernels"]
    trained_with = [name for name in kernels if kernels[name]["launches"] >= 20]
    assert ["hopper" in name for name in trained_with if "attention_dkv_kernel" in name] == [variant == "all"]
    for epilogue in ("::Activate<", "::ActivateBackward<", "::Exponentiate<"):
        assert any(epilogue in name for name in trained_with) == (variant == "all")


@pytest.mark.parametrize("model", MODELS)
def test_each_model_follows_the_cpu(trained, model):
    cpu = trained(model, "--device", "cpu")
    assert largest_gap(trained(model), cpu) < 0.02
    assert largest_gap(trained(model, "--dtype", "fp32"), cpu) < 1e-4


@pytest.mark.parametrize("model", MODELS)
def test_each_matrix_moves_as_it_does_on_the_cpu(trained, model):
    """Five losses hardly show a wrong rate, but the weights do."""

    def weights(*flags):
        return read_safetensors(checkpoints(trained(model, *flags))[-1] / "model.safetensors")

    start, cpu = weights("--device", "cpu", "--steps", 0), weights("--device", "cpu")
    bf16, fp32 = weights(), weights("--dtype", "fp32")
    matrices = [name for name, tensor in start.items() if min(tensor.shape) > 1]
    assert len(matrices) >= 6
    for name in matrices:
        distance = np.linalg.norm(cpu[name] - start[name])
        assert np.linalg.norm(fp32[name] - cpu[name]) < 0.01 * distance, name
        # Muon gives its weakest directions a whole step, and bf16's rounding turns those. It does not lengthen them.
        assert np.linalg.norm(bf16[name] - cpu[name]) < 0.4 * distance, name
        assert np.linalg.norm(bf16[name] - start[name]) == pytest.approx(distance, rel=0.05), name


@pytest.mark.parametrize("model, flag", list(itertools.product(["gpt2", "nanochat"], ["--no-graphs", "--recompute"])))
def test_graphs_and_recomputing_change_no_bit(trained, model, flag):
    assert outcome(trained(model, flag)) == outcome(trained(model))


@pytest.mark.parametrize("model", MODELS)
def test_stopping_and_resuming_changes_no_bit(trained, model):
    run = trained(model, "--stop-at", 2)
    handspun("train", "--resume", run, under=GPU)
    assert outcome(run) == outcome(trained(model))


def test_no_fusion_changes_only_the_rounding(trained):
    assert 0 < largest_gap(trained("gpt2", "--no-fusion"), trained("gpt2")) < 0.02


def test_a_checkpoint_keeps_the_autotuned_and_the_plain_kernels(text, tmp_path, monkeypatch):
    flags = [*SMALL, "--steps", 4, *CUDA, "--autotune"]
    monkeypatch.setenv("HANDSPUN_CUDA_PLAIN", "attention")
    monkeypatch.setenv("HANDSPUN_CUDA_USE", "gelu_in_gemm,gelu_backward_in_gemm")
    assert (
        "autotune   bias_gradient_in_gemm is off" in train(text, tmp_path / "whole", *flags, under=simulator()).stderr
    )
    train(text, tmp_path / "halves", *flags, "--stop-at", 2, under=simulator())
    stored = (checkpoints(tmp_path / "halves")[-1] / "checkpoint.json").read_text()
    assert "plain attention" in stored and "use gelu_in_gemm" in stored and "algorithm " in stored

    monkeypatch.delenv("HANDSPUN_CUDA_PLAIN")
    monkeypatch.delenv("HANDSPUN_CUDA_USE")
    assert "autotune " not in handspun("train", "--resume", tmp_path / "halves", under=simulator()).stderr
    assert outcome(tmp_path / "halves") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("first, second", [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_checkpoint_moves_between_cpu_and_cuda(trained, first, second):
    run = trained("gpt2", "--device", first, "--stop-at", 3)
    assert f"device     {second}" in handspun("train", "--resume", run, "--device", second, under=GPU).stderr
    assert largest_gap(run, trained("gpt2", "--device", "cpu")) < 0.02


@pytest.mark.parametrize("model", ["gpt2", "nanochat"])
def test_eval_and_sample_agree_with_the_cpu(trained, model, tmp_path):
    run = trained(model)
    (tmp_path / "short.txt").write_text("The weaver spins grey wool.\nA spinner cards fine flax.\n")

    def score(*flags):
        return handspun_json("eval", run, "--data", tmp_path / "short.txt", *flags, under=GPU)["loss"]

    def sample(*flags):  # past the end of the context, so that the cache is refilled
        return handspun_json("sample", run, "--prompt", "The ", "--tokens", 20, "--seed", 1, *flags, under=GPU)["ids"]

    assert score(*CUDA) == pytest.approx(score("--device", "cpu"), abs=0.02)
    assert sample(*CUDA, "--dtype", "fp32") == sample("--device", "cpu")
    for how in (["--temperature", 0], ["--top-k", 20, "--top-p", 0.9]):
        assert sample(*CUDA, "--dtype", "fp32", *how) == sample("--device", "cpu", *how)
    assert len(sample(*CUDA)) == 20


def test_a_token_takes_one_graph_launch_and_no_other(trained, tmp_path):
    def counts(tokens):
        under = simulator("--profile", tmp_path / "profile.json")
        handspun("sample", trained("gpt2"), "--prompt", "The ", "--tokens", tokens, *CUDA, under=under)
        return json.loads((tmp_path / "profile.json").read_text())

    fewer, more = counts(3), counts(8)
    assert more["graph_launches"] - fewer["graph_launches"] == 5
    assert more["kernel_launches_outside_graphs"] == fewer["kernel_launches_outside_graphs"]


def test_bench_times_the_ops_and_gives_no_rate_for_a_simulated_card():
    flags = "--layers 1 --width 64 --heads 1 --context 16 --vocab-size 100 --batch 1 --steps 1".split()
    result = handspun_json("bench", *CUDA, *flags, under=simulator())
    assert {"attention", "attention_backward", "head_loss", "adamw"} <= {op["name"] for op in result["ops"]}
    assert result["tok_per_s"] is None


def test_a_step_takes_a_graph_launch_for_each_micro_batch_and_one_for_the_update(text, tmp_path):
    def counts(steps):
        under = simulator("--profile", tmp_path / "profile.json")
        train(text, tmp_path / str(steps), *SMALL, "--layers", 1, "--batch", 6, "--steps", steps, *CUDA, under=under)
        return json.loads((tmp_path / "profile.json").read_text())

    fewer, more = counts(2), counts(3)
    assert more["graph_launches"] - fewer["graph_launches"] == 3 + 1
    # Beside them: two copies of ids for each micro-batch, and zeroing the loss.
    assert more["kernel_launches_outside_graphs"] - fewer["kernel_launches_outside_graphs"] <= 2 * 3 + 1


def test_a_failed_capture_is_reported_and_changes_no_bit(text, tmp_path):
    flags = [*SMALL, "--steps", 3, "--layers", 1, *CUDA]
    failing = train(text, tmp_path / "eager", *flags, under=simulator("--fail-capture", "all"))
    assert failing.stderr.count("without CUDA graphs") == 1
    train(text, tmp_path / "graphs", *flags, under=simulator())
    assert outcome(tmp_path / "eager") == outcome(tmp_path / "graphs")


@pytest.mark.parametrize("machine, note", [(["--no-algorithm"], "has no algorithm"), (["--card", "t4"], "uses fp32")])
def test_a_machine_that_lacks_something_says_so_and_trains(trained, text, tmp_path, machine, note):
    flags = [*SMALL, "--steps", 5, "--stop-at", 2, *CUDA]
    assert note in train(text, tmp_path / "run", *flags, under=simulator(*machine)).stderr
    expected = column(trained("gpt2", "--device", "cpu"), "loss")[:2]
    assert column(tmp_path / "run", "loss") == pytest.approx(expected, abs=0.02)


def test_a_step_at_the_real_width_vocabulary_and_head_count_matches_the_cpu(text, tmp_path):
    real = "--layers 1 --width 768 --heads 12 --vocab-size 50257 --context 8 --batch 1 --steps 1 --val-fraction 0"
    train(text, tmp_path / "cpu", *real.split())
    train(text, tmp_path / "cuda", *real.split(), *CUDA, under=GPU)
    assert largest_gap(tmp_path / "cuda", tmp_path / "cpu") < 0.02
    assert column(tmp_path / "cuda", "grad_norm") == pytest.approx(column(tmp_path / "cpu", "grad_norm"), rel=0.02)

    # After one step, AdamW's state is the gradient and its square. Each passed through some ten roundings of 2^-8.
    cpu, cuda = (read_safetensors(checkpoints(tmp_path / run)[-1] / "optimizer.safetensors") for run in ("cpu", "cuda"))
    assert len(cpu) > 1
    for name, expected in cpu.items():
        assert np.linalg.norm(cuda[name] - expected) <= 0.04 * np.linalg.norm(expected), name
