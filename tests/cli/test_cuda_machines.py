"""What handspun says and does on machines with no card, a small one, an old one, or a bad driver."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from gpu import GPU, needs_cuda, simulator
from ranks import Running, wait_for
from support import BUILD, HANDSPUN, ROOT, TINY, checkpoints, column, handspun, handspun_json, refusal, train

needs_nccl = pytest.mark.skipif(not (BUILD / "gpusim" / "libnccl.so.2").exists(), reason="needs CUDA and NCCL's header")

ON_A_CARD = "--device auto --layers 1 --width 32 --heads 1 --context 8 --batch 2 --steps 1 --val-fraction 0".split()
UNUSABLE = [
    (["--no-driver"], "no NVIDIA driver is loaded. Install"),
    (["--old-driver"], "driver is too old"),
    (["--half-updated"], "driver is half updated"),
    (["--old-card"], "is too old: it is sm_61"),
    (["--gpus", 0], "sees no GPU"),
]


def test_doctor_works_on_any_machine():
    assert "usable cores" in handspun("doctor").stdout.decode()
    assert {"healthy", "cpu", "memory", "cuda", "parquet"} <= handspun_json("doctor").keys()


@needs_cuda
def test_doctor_reports_the_card_the_libraries_and_the_self_check():
    report = handspun_json("doctor", under=GPU)
    assert report["healthy"]
    assert "SMs" in report["gpu 0"] and "cuBLASLt" in report["cuda"] and "runs CUDA up to" in report["driver"]
    assert "TFLOP/s" in report["gpu 0"]
    assert "match their plain forms" in report["gpu 0 self-check"]


@needs_cuda
@pytest.mark.parametrize("machine, explanation", UNUSABLE)
def test_an_unusable_card_is_explained_and_refused_and_auto_trains_on_the_cpu(text, tmp_path, machine, explanation):
    under = simulator(*machine)
    assert explanation in handspun_json("doctor", under=under)["gpu"]
    flags = ["--data", text, "--out", tmp_path / "refused", *TINY, "--device", "cuda"]
    assert explanation in refusal("train", *flags, under=under)
    log = train(text, tmp_path / "run", "--steps", 2, "--device", "auto", under=under).stderr
    assert "device     cpu" in log
    if machine != ["--no-driver"]:  # then only the machine's own PCI bus could show a card
        assert log.count(explanation) == 1 and "using the CPU and not the NVIDIA card" in log
    assert "NVIDIA" not in train(text, tmp_path / "asked", "--steps", 1, under=under).stderr


@needs_cuda
def test_an_old_driver_is_offered_the_toolkit_that_it_runs():
    report = handspun_json("doctor", under=simulator("--old-driver"))
    major = int(re.search(r"runs CUDA up to (\d+)", report["driver"])[1])
    assert (f"install cuda-toolkit-{major}," in report["gpu"]) == (major >= 12)


@needs_cuda
@pytest.mark.parametrize("display, reason", [("gtx1080", "GTX 1080 (simulated) is too old"), ("t4", "would hold the")])
def test_a_display_card_beside_a_good_one_is_left_out(text, tmp_path, display, reason):
    log = train(text, tmp_path / "run", *ON_A_CARD, under=simulator("--gpus", 2, "--display-card", display)).stderr
    assert reason in log and "cuda, bf16: NVIDIA GeForce RTX 4070" in log
    assert column(tmp_path / "run", "sent_bytes") == [0]


@needs_nccl
def test_ranks_take_the_good_cards_after_a_display_card(text, tmp_path):
    train(text, tmp_path / "run", *ON_A_CARD, under=simulator("--gpus", 3, "--display-card", "gtx1080"))
    assert column(tmp_path / "run", "sent_bytes")[0] > 0


@needs_nccl
def test_nccls_own_failure_gives_its_version_and_cause_and_its_log_stays_off_stdout(text, tmp_path):
    """The real NCCL, which finds no network interface of this name."""
    shutil.copytree(BUILD / "gpusim", tmp_path / "gpusim", symlinks=True, ignore=shutil.ignore_patterns("libnccl*"))
    under = ["env", f"HANDSPUN_BUILD={tmp_path}", *simulator("--gpus", 2)]
    version = re.match(r"2\.(\d+)\.\d+", handspun_json("doctor")["nccl"])
    if not version and "does not load" in handspun_json("doctor")["nccl"]:
        pytest.skip("needs NCCL's library")
    env = os.environ | {"NCCL_DEBUG": "INFO", "NCCL_SOCKET_IFNAME": "=absent"}
    done = train(text, tmp_path / "run", *ON_A_CARD, under=under, env=env, status=1)
    assert done.stdout == b"" and "NCCL INFO" in done.stderr
    message = done.stderr[done.stderr.index(f"NCCL {version[0]} failed while starting") :]
    assert "no socket interface found" in message
    assert ("NCCL_CUMEM_HOST_ENABLE=0" in message) == (int(version[1]) >= 24)


@pytest.mark.parametrize("cards", [pytest.param(1, marks=needs_cuda), pytest.param(2, marks=needs_nccl)])
def test_a_card_that_disappears_ends_the_run_with_a_message_and_whole_checkpoints(text, tmp_path, cards):
    under = simulator("--gpus", cards, "--lose-card", tmp_path / "lost")
    with Running(text, tmp_path / "run", *ON_A_CARD, "--steps", 10**7, "--save-every", 1, under=under) as running:
        (tmp_path / "lost").touch()
        status, log = running.end()
    assert status == 1 and "failed while" in log and "--resume" in log, log
    saved = int(checkpoints(running.run)[-1].name.removeprefix("step-"))
    resumed = handspun("train", "--resume", running.run, "--device", "cpu", "--ranks", 1, "--stop-at", saved + 1)
    assert "damaged" not in resumed.stderr and column(running.run, "step") == list(range(1, saved + 2))


@pytest.mark.parametrize(
    "kernel, driver, toolkit, advised, not_advised",
    [
        ("6.1", "580.65.06", None, "install cuda-toolkit-13\n", "nvidia-open"),
        ("6.1", "550.163.01", None, "install cuda-toolkit-12\n", "nvidia-open"),
        ("6.1", "550.163.01", 13, "CUDACXX=/usr/local/cuda-12/bin/nvcc", "nvidia-open"),
        ("6.1", "470.256.02", 12, "install nvidia-open\n", "cuda-toolkit"),
        ("6.1", "not found", None, "install nvidia-open cuda-toolkit-13\n", "Windows"),
        ("6.1", "Failed to initialize NVML: Driver/library version mismatch", 13, "Restart", "install"),
        ("6.6-microsoft-standard-WSL2", "516.94", None, "in Windows", "nvidia-open"),
        ("6.1", "580.65.06", 12, "", "NVIDIA"),
    ],
)
def test_the_advice_fits_the_driver(tmp_path, kernel, driver, toolkit, advised, not_advised):
    for name, reply in {"uname": kernel, "nvidia-smi": driver, "nvcc": f"release {toolkit}.0"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{reply}'\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "CMakeCache.txt").write_text(f"CMAKE_CUDA_COMPILER:FILEPATH={tmp_path}/nvcc\n" if toolkit else "")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HANDSPUN_BUILD": str(tmp_path)}
    advice = subprocess.check_output(ROOT / "tools" / "cuda-advice", env=env, text=True)
    assert advised in advice and not_advised not in advice


@needs_cuda
def test_bf16_is_refused_on_a_card_without_it():
    assert "--dtype fp32" in refusal("bench", "--device", "cuda", "--dtype", "bf16", under=simulator("--card", "t4"))


@needs_cuda
def test_an_unknown_family_of_kernels_is_refused(monkeypatch):
    monkeypatch.setenv("HANDSPUN_CUDA_PLAIN", "norm,atention")
    assert "'atention' is no family" in refusal("bench", "--device", "cuda", under=simulator())


@needs_cuda
def test_gpt2_at_micro_batch_16_is_planned_without_a_card_and_needs_under_11_gb():
    flags = ["--device", "cuda", "--micro-batch", 16, "--preset", "gpt2-124m", "--context", 1024]
    plain, recomputing = (
        handspun_json("plan", *flags, *more, under=simulator("--no-driver")) for more in ([], ["--recompute"])
    )
    assert 18 * plain["parameters"] < recomputing["memory_bytes"] < 0.6 * plain["memory_bytes"]
    assert plain["memory_bytes"] < 11e9


@needs_cuda
def test_the_default_micro_batch_is_what_fits_the_card():
    def plan(megabytes):
        return handspun_json("plan", "--device", "cuda", under=simulator("--memory", megabytes))

    small, large = plan(6000), plan(12000)
    assert small["fits"] and large["fits"]
    assert 1 < small["micro_batch"] < 16 <= large["micro_batch"]


@needs_cuda
def test_a_model_that_cannot_fit_is_refused_with_the_numbers(text, tmp_path):
    flags = ["--data", text, "--out", tmp_path / "run", "--tokenizer", "bytes", "--preset", "gpt2-1.5b"]
    message = refusal("train", *flags, "--device", "cuda", under=simulator())
    assert "GB of GPU memory, but only 12." in message


@needs_cuda
@pytest.mark.parametrize("dies", [False, True])
def test_autotune_tries_an_unproven_variant_in_a_process_that_may_die(text, tmp_path, dies):
    flags = [*TINY, "--device", "cuda", "--layers", "1", "--batch", "1", "--steps", "1", "--val-fraction", "0"]
    command = [*simulator("--card", "h100"), HANDSPUN, "train", "--data", text, "--out", tmp_path / "run", *flags]
    run = subprocess.Popen([*command, "--autotune"], stderr=subprocess.PIPE, text=True)

    def trials():
        if Path(f"/proc/{run.pid}/comm").read_text() != "handspun\n":  # the launcher has children of its own
            return []
        return Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()

    if dies:
        wait_for(trials)
        os.kill(int(trials()[0]), signal.SIGKILL)
    log = run.communicate(timeout=300)[1]
    assert run.returncode == 0, log
    assert ("without the kernels activation_in_wgmma: a trial of them was killed by signal 9" in log) == dies
    assert ("activation_in_wgmma is off: a step with it" in log) != dies


def gpu_check(*words, under):
    environment = {**os.environ, "HANDSPUN_BUILD": str(BUILD)}  # so that it does not build
    return subprocess.run(
        [*under, ROOT / "tools" / "gpu-check", *words], capture_output=True, text=True, env=environment
    )


@needs_cuda
def test_gpu_check_passes_in_simulation_and_claims_no_speed(tmp_path):
    done = gpu_check("--out", tmp_path / "result.txt", under=simulator("--gpus", 2))
    result = (tmp_path / "result.txt").read_text()
    assert done.returncode == 0, result
    assert "ok      both have the same losses" in result and "attention_backward" in result
    assert "ok      NCCL with --ranks 2" in result or not (BUILD / "gpusim" / "libnccl.so.2").exists()
    assert "ok      the GPU follows the CPU's losses" in result
    assert "ok      the GPU with gelu_in_gemm follows the CPU's losses" in result
    assert "ok      gelu_in_gemm gives the defaults' gradient norm" in result
    assert "ok      gelu_in_gemm, off by default" in result and "ok      two_streams, on by default" in result
    assert "ok      the GPU in fp8 follows the CPU's losses" in result and "ok      a step in fp8" in result
    assert "ok      its last losses average" in result and "so 0 run in bf16" in done.stdout
    assert "no speed in simulation" in done.stdout and "tok/s" not in done.stdout


@needs_cuda
def test_gpu_check_explains_a_machine_without_a_driver(tmp_path):
    done = gpu_check("--out", tmp_path / "result.txt", under=simulator("--no-driver"))
    assert done.returncode == 2 and "no NVIDIA driver" in done.stderr
