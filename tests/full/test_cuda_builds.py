"""The CUDA backend on every target, with the oldest toolkit, and packed for another machine."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from gpu import needs_cuda, simulator
from support import BUILD, ROOT

pytestmark = needs_cuda

NVCC = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == 0, done.stdout[-5000:]
    return done.stdout


@pytest.mark.parametrize("target", [75, 80, 86, 89, 90, 120])
def test_no_kernel_spills_or_uses_local_memory(target, tmp_path):
    if f"compute_{target}" not in run(NVCC, "--list-gpu-arch").split():
        pytest.skip(f"this nvcc has no sm_{target}")
    flags = f"-std=c++20 --extended-lambda --expt-relaxed-constexpr -cubin -arch=sm_{target} -Xptxas -v".split()
    report = run(NVCC, *flags, "-I", ROOT, *(ROOT / "cuda" / "kernels").glob("*.cu"), cwd=tmp_path)
    frames = re.findall(r"properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    assert len(frames) >= report.count("Compiling entry function") > 50
    assert [frame for frame in frames if frame[1:] != ("0", "0")] == []


def test_hoppers_kernels_neither_spill_nor_have_their_wgmma_serialized(tmp_path):
    """ptxas runs one wgmma at a time where it cannot keep their registers apart, and says so only in a note."""
    flags = "-std=c++20 --extended-lambda --expt-relaxed-constexpr -cubin -arch=sm_90a -Xptxas -v".split()
    report = run(NVCC, *flags, "-I", ROOT, *(ROOT / "cuda" / "kernels" / "hopper").glob("*.cu"), cwd=tmp_path)
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    assert len(frames) == report.count("Compiling entry function") > 10
    assert set(frames) == {("0", "0")}
    assert not re.search(r"C75\d\d|Performance Loss", report)


def test_cuda_12_builds_and_passes_the_device_tests():
    toolkit = Path(os.environ.get("HANDSPUN_CUDA12", BUILD / "cuda12-toolkit"))
    if not (toolkit / "bin" / "nvcc").exists():
        if not shutil.which("micromamba"):
            pytest.skip("needs micromamba, or HANDSPUN_CUDA12 set to a CUDA 12 toolkit")
        packages = "cuda-version=12.0 cuda-nvcc cuda-cudart-dev libcublas-dev".split()
        run("micromamba", "create", "-y", "-p", toolkit, "-c", "conda-forge", *packages)
    build = BUILD / "cuda12"
    options = [f"-DCMAKE_CUDA_COMPILER={toolkit}/bin/nvcc", f"-DCMAKE_CUDA_HOST_COMPILER={shutil.which('g++')}"]
    assert "Building with CUDA 12." in run("cmake", "-S", ROOT, "-B", build, "-G", "Ninja", *options)
    run("cmake", "--build", build, "--parallel", os.cpu_count(), "--target", "cuda_test", "gpusim")
    suites = "cuda_device|cuda_ops_bf16|wgmma"
    run("ctest", "--test-dir", build, "--output-on-failure", "--no-tests=error", "-R", suites)


def test_the_bundle_is_small_and_runs_elsewhere_with_its_own_libraries(tmp_path):
    run(ROOT / "tools" / "gpu-check", "--bundle", tmp_path / "made")
    bundle = (tmp_path / "made").rename(tmp_path / "moved")
    assert sum(path.stat().st_size for path in bundle.rglob("*")) < 50e6
    assert not re.search("mpi|arrow|parquet|nccl", run("ldd", bundle / "build" / "handspun").replace(str(bundle), ""))

    def check():
        """The loader lists each library that it starts, in every process."""
        for log in tmp_path.glob("loader.*"):
            log.unlink()
        inside = ["env", "-u", "HANDSPUN_BUILD", "LD_DEBUG=libs", f"LD_DEBUG_OUTPUT={tmp_path}/loader"]
        run(*simulator(), *inside, bundle / "tools" / "gpu-check", cwd=tmp_path)
        logs = "".join(log.read_text() for log in tmp_path.glob("loader.*"))
        loaded = set(re.findall(r"calling init: (.*/lib(?:fmt|spdlog)\.so.*)", logs))
        assert {Path(library).resolve().parent for library in loaded} == {bundle / "lib"}
        return (tmp_path / "gpu-check.txt").read_text()

    assert "sm_75, sm_80, sm_86, sm_89, sm_90" in check()
    run("env", "ARCH=sm_86", bundle / "tools" / "gpu-check", "--rebuild")
    assert "kernels for sm_86\n" in check()
