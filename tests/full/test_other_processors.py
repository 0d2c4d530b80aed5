"""The op suite on builds of the kernels that this processor may lack: NEON and AVX-512."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
OP_SUITE = ROOT / "tests/full/op_suite"


def run(*command):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout
    return result.stdout


def skip_without(packages_by_tool):
    missing = [package for tool, package in packages_by_tool.items() if not shutil.which(tool)]
    if not Path("/usr/src/googletest").is_dir():
        missing.append("googletest")
    if missing:
        pytest.skip(f"needs the packages {', '.join(missing)}")


def run_op_suite(build, *options):
    run("cmake", "-G", "Ninja", "-S", OP_SUITE, "-B", build, *options)
    run("cmake", "--build", build)
    output = run("ctest", "--test-dir", build, "--verbose")
    assert re.search(r"\[  PASSED  \] [1-9]\d+ tests", output), output
    return output


def test_the_op_suite_passes_on_arm(tmp_path):
    skip_without({"aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu", "qemu-aarch64": "qemu-user"})
    run_op_suite(tmp_path, "--toolchain", ROOT / "cmake/aarch64.cmake")


def avx512_kernels_in_avx2(folder):
    """Clang reads the source as for AVX-512, and LLVM then builds each wide operation from narrower ones."""
    avx512 = [f"-mavx512{part}" for part in ("f", "dq", "vl", "bw", "bf16")]
    flags = ["-std=c++20", "-O2", "-mfma", "-fPIC", "-ffp-contract=fast", "-fno-math-errno", "-fno-exceptions"]
    source = [f"-I{ROOT}", "-DHANDSPUN_ISA=avx512", "-include", OP_SUITE / "avx512_stand_ins.h"]
    unoptimised, kernels = folder / "kernels.ll", folder / "kernels.o"
    as_ir = ["-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-o", unoptimised]
    run("clang++", *flags, *avx512, *source, *as_ir, ROOT / "cpu/kernels/kernels.cpp")
    features = re.compile(r'"target-features"="[^"]*"')
    unoptimised.write_text(features.sub('"target-features"="+avx2,+fma"', unoptimised.read_text()))
    run("clang++", "-O2", "-fPIC", "-c", unoptimised, "-o", kernels)
    return kernels


def test_the_op_suite_passes_with_avx512s_tiles_and_bf16_pairs(tmp_path):
    skip_without({"clang++": "clang"})
    if not {"avx2", "fma"} <= set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip("needs a processor with AVX2")
    output = run_op_suite(tmp_path / "build", f"-DAVX512_KERNELS={avx512_kernels_in_avx2(tmp_path)}")
    assert re.search(r"\[       OK \] Backends/OpTest\.\w+/avx512", output), output
