"""The graders catch the usual mistakes, each by the check that explains it, and the course runs in a hand-out."""

import os
import re
import subprocess
import sys

import pytest
from answers import EXERCISES, IS_CHECKOUT, Learner, answer_of, exercise
from gpu import needs_cuda
from support import BUILD

# Every value is read again after the last key, as a softmax that is not online would.
SECOND_PASS = """
    for (int64_t j = keys.begin; j < keys.end; ++j) output[0] += 0 * row(head.v, j)[0];
    row(log_sum_exp, 0)[i] ="""

# For each exercise: a text of its answer, what replaces it, and what the grader must then print from FAILED on.
MISTAKES = {
    "softmax": [
        ("*std::max_element(z, z + V)", "0", "adding 1000"),
        ("log_sum_exp - z[target]", "-std::log(std::exp(z[target] - max) / sum)", "rounds to 0"),
        ("share * cap_derivative", "cap_derivative", "times `share`"),
        ("share * cap_derivative", "share", "with a cap"),
        ("*std::max_element(z, z + V)", "z[V - 1]", "anywhere in the row"),
        ("z[v] * z[v] /", "(z[v] - max) * (z[v] - max) /", "with a cap.*subtracted the largest"),
    ],
    "bpe": [
        ("static_cast<uint8_t>(piece[i])", "piece[i] & 127", "above 127"),
        ("ids.insert(ids.end(), ", "ids.assign(", "earlier pieces"),
        ("if (at > 0) ranks[at - 1] = rank_of(tokens[at - 1], tokens[at]);", "", "on either side"),
        ("if (ranks[at] == kNoMerge) break;", 'while (ranks[at] == kNoMerge) asm volatile("");', "out of time"),
    ],
    "attention": [
        ("first <= j && j <= last", "first <= j", "with equal scores"),
        ("row + first, row + last + 1", "row, row + keys", "cannot see"),
        ("keys - queries + i", "i", "fewer queries"),
        ("last - window, 0", "last - window + 1, 0", "a window of 1"),
        ("1 / std::sqrt(q.cols)", "1", r"by sqrt\(D\)"),
        ("kv_head(v)", "head(v)", "four heads"),
        (".transpose_b = true, ", "", r"\.a is \(2, 4\) and \.b is \(2, 4\).*\.c is \(2, 2\)"),
        ("*std::max_element(row + first, row + last + 1)", "row[first]", "anywhere in the row"),
    ],
    "layernorm-backward": [
        ("at(dx, n, j) +=", "at(dx, n, j) =", "is added"),
        ("at(dgain, 0, c) +=", "at(dgain, 0, c) =", "several rows"),
        (" - xhat[j] * through_r", "", "all three paths"),
        ("if (options.centre) ", "", "RMSNorm"),
        ("if (dbias) ", "", "dbias may be absent"),
    ],
    "adamw": [
        ("m / hyper[kCorrection1]", "m", "the first step"),
        ("std::sqrt(v_hat) + hyper[kEpsilon]", "std::sqrt(v_hat + hyper[kEpsilon])", "an epsilon"),
        ("clip * ", "", "clipping"),
        ("hyper[kWeightDecay] * w", "hyper[kWeightDecay] * (w - hyper[kLearningRate] * step)", "before the step"),
    ],
    "rope": [
        ("b * cos - a * sin", "b * cos - at(x, n, head + i) * sin", "a quarter turn"),
        ("n % T", "n", "each sequence"),
        (" * direction", "", "opposite"),
    ],
    "top-p": [
        (" - logits[best]", "", "overflow"),
        ("uniform * *last", "uniform * sum", "share all the draws"),
        (
            "ranges::lower_bound(sums, options.top_p * sum)",
            "upper_bound(sums.begin(), sums.end() - 1, options.top_p * sum)",
            "exactly",
        ),
        ("logits[best]", "logits[ids[0]]", "not sorted"),
    ],
    "lora": [
        (".accumulate = true,\n                .alpha", ".alpha", "forward adds"),
        (".alpha = scale_};\n    const Gemm to_db", "};\n    const Gemm to_db", "backward, with rank 2"),
        (".c = dx, .accumulate = true", ".c = dx", "backward adds"),
        ("if (!dx) return ops.matmul(to_da);", "if (!dx) return;", "dx may be absent"),
        (".c = u, .transpose_b = true", ".c = u", r"forward, with rank 1.*\.a is \(1, 2\) and \.b is \(1, 2\)"),
        ("a_.gradient, .transpose_a = true", "a_.gradient", r"backward, with rank 2.*\.a is \(3, 2\)"),
        ("if (!dx) return ops.matmul(to_da);", "", r"dx may be absent.*absent tensor, or none, for \.c"),
    ],
    "gemm": [
        ("(tile.rows - 1)", "(kRows - 1)", "last row.*crashed"),
        ("kKnown.b : tile.b_stride", "kKnown.b : kTileCols", "longer sums"),
        ("kKnown.a : tile.a.k_step", "kKnown.a : 1", "transposed"),
    ],
    "cuda-norm": [
        ("if (row >= x.rows) return;", "", "one row.*It stopped"),
        ("squares += centred * centred", "squares += load(x, row, col) * load(x, row, col) - mean * mean", "drown"),
        ("int col = lane; col < C; col += kWarp) sum", "int col = 0; lane == 0 && col < C; ++col) sum", "coalesced"),
        ("row >= x.rows", "row >= x.rows || lane >= C", "one row.*nan.*all 32 lanes"),
    ],
    "flash-attention": [
        ("output[d] * rescale", "output[d]", "comes last"),
        ("running_max = -kInfinity", "running_max = 0", "far from 0"),
        ("j = keys.begin", "j = 0", "a window"),
        ("row(log_sum_exp, 0)[i] =", SECOND_PASS, "2 passes"),
    ],
    "bf16": [
        (" + 0x7FFF + (wide >> 16 & 1)", "", "nearer neighbour"),
        ("0x7FFF + (wide >> 16 & 1)", "0x8000", "a tie"),
        ("nan ? 0x7FFF : ", "", "a NaN stays"),
    ],
}


@pytest.fixture(scope="module")
def learner(tmp_path_factory):
    return Learner(tmp_path_factory.mktemp("exercises"))


def cases():
    for name, it in EXERCISES.items():
        marks = [needs_cuda] if it.needs_cuda else []
        for number, mistake in enumerate(MISTAKES[name]):
            yield pytest.param(name, *mistake, marks=marks, id=f"{name}-{number}")


@pytest.mark.parametrize("name, right, wrong, complaint", list(cases()))
def test_a_usual_mistake_is_caught(name, right, wrong, complaint, learner):
    assert any(right in answer_of(gap) for gap in EXERCISES[name].gaps)
    learner.write_answer(name, lambda answer: answer.replace(right, wrong))
    printed = learner.grade(name, status=1)
    assert re.search(rf"^FAILED .*{complaint}", printed, re.M | re.S), printed


def test_the_solution_can_be_graded_in_place(tmp_path):
    assert exercise("bf16", "--solution", "--folder", tmp_path).endswith("Passed.\n")


@pytest.mark.skipif(not IS_CHECKOUT, reason="a hand-out is made from a git checkout")
def test_the_course_runs_in_a_handout(tmp_path):
    tree = tmp_path / "handout"
    exercise("--handout", tree)
    for sign in ("CMakeCache.txt", "cpu"):  # from these, the tests learn how the program was built
        (tree / "build" / sign).symlink_to(BUILD.resolve() / sign)
    command = [sys.executable, "-m", "pytest", "-q", "tests/cli/test_course.py"]
    environment = {**os.environ, "HANDSPUN_BUILD": str(tree / "build")}
    done = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
