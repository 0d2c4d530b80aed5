"""The exercises, in the order of the tour. Each has a grader of the same name in graders/."""

import inspect
from dataclasses import dataclass
from pathlib import Path

from .gaps import Gap


@dataclass(frozen=True)
class Exercise:
    name: str
    chapter: str
    task: str
    gaps: list[Gap]
    links: tuple[str, ...] = ()  # what the grader is linked with. The files of one string are compiled as one
    flags: tuple[str, ...] = ()  # for compiling the grader
    spoilers: tuple[Gap, ...] = ()  # code near a gap that is much like its answer. The learner's copy leaves it out

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(gap.file for gap in self.gaps))

    @property
    def needs_cuda(self) -> bool:
        return any(file.endswith(".cu") for file in self.files)


TO_DO = "EXERCISE: write your code below this comment."
SPOILER = "Left out of this copy, since it is much like your answer. The grader does not call it."

REFERENCE = "cpu/reference/reference.cpp"
DEFINITIONS = "model/ops/definitions.cpp"
SAMPLING = "model/ops/sampling.cpp"
UNDER_REFERENCE = (  # for a grader that includes the reference itself, through checked_ops.h
    DEFINITIONS,
    "cpu/host_device.cpp model/ops/memory.cpp model/ops/int8.cpp model/ops/fp8_definitions.cpp "
    f"{SAMPLING} base/machine.cpp base/text.cpp",
)
REFERENCE_BACKEND = (REFERENCE, *UNDER_REFERENCE)
SIMULATOR = "tools/gpusim"
SIMULATED_RUNTIME = tuple(  # in groups whose private names do not clash
    " ".join(f"{SIMULATOR}/{name}.cpp" for name in group.split())
    for group in (
        "ptx/clock ptx/clusters ptx/floating ptx/transfer ptx/wgmma runtime/devices runtime/launches runtime/queue "
        "runtime/streams runtime/tensor_maps",
        "cost/ledger ptx/barriers ptx/bulk_copies ptx/conversion ptx/decoder ptx/driver_functions ptx/integer "
        "ptx/interpreter ptx/lanes ptx/module ptx/races ptx/warp_wide",
        "base/memory base/profile base/report base/settings cost/caches cost/instructions cost/model cost/occupancy "
        "cost/replay cost/sample cost/speeds ptx/access runtime/copies",
    )
)
KERNEL_FLAGS = ("-DHANDSPUN_ISA=exercise",)
TUNED_FLAGS = ("-O2", "-march=native", "-fno-tree-slp-vectorize", "-ffp-contract=fast")  # as in cpu/CMakeLists.txt

SOFTMAX = Exercise(
    name="softmax",
    chapter="01-step.md",
    task="the softmax, the loss and its gradient",
    gaps=[
        Gap(
            file=REFERENCE,
            function="void cross_entropy(",
            after="z[v] = cap * std::tanh(z[v] / cap); }",
            before="std::fill(z + V,",
            hint="""
                z[0] to z[V - 1] are one token's logits, and `target` is the token that really came next.
                1. Set at(loss, n, 0) to minus the logarithm of the probability that the softmax gives the target.
                2. Overwrite each logit with the derivative of that loss by it, times `share`.
                3. If cap > 0, the lines above have capped the logits: multiply by the cap's derivative too.
                The comment above this function has the formulas. std::exp overflows at 710, and a logit may be more.
                """,
        )
    ],
    links=REFERENCE_BACKEND,
)

BPE = Exercise(
    name="bpe",
    chapter="02-tokens.md",
    task="encoding a word by BPE's merges",
    gaps=[
        Gap(
            file="tokenizer/bpe.cpp",
            function="void BpeTokenizer::merge_plainly(",
            after="piece.size() <= kLongPiece);",
            hint="""
                Append the tokens of `piece` to `ids`, which may hold those of earlier pieces.
                Start with a token for each byte. While any two neighbours have a merge, join the pair whose merge has
                the lowest rank; of equal pairs, the leftmost.
                  byte_ids_[b]                        the token of byte b, from 0 to 255. A char may be negative
                  rank_of(left, right)                the rank of two tokens' merge, or kNoMerge, which is above all
                  vocabulary().merges[rank].result    the token that they become
                """,
        )
    ],
    links=(
        "tokenizer/bpe.cpp",
        "tokenizer/tokenizer.cpp tokenizer/vocabulary.cpp tokenizer/split.cpp tokenizer/token_finder.cpp "
        "tokenizer/nfc.cpp base/text.cpp base/hash.cpp",
    ),
)

ATTENTION = Exercise(
    name="attention",
    chapter="03-attention.md",
    task="one head: scores, the causal mask, and the mean of the values",
    gaps=[
        Gap(
            file=REFERENCE,
            function="void causal_softmax(",
            after="double* row = scores.row<double>(i);",
            before="} }",
            hint="""
                row[0] to row[keys - 1] are query i's scores. Overwrite them with its weights: the softmax over the keys
                that it sees, and 0 for the others.
                The queries are the last `queries` of the `keys` positions. A query sees the key at its own position and
                all before it; with window > 0, only its own and the `window` before that.
                """,
        ),
        Gap(
            file=DEFINITIONS,
            function="void DefaultOps::attention_weights(",
            before="copy(scores, p);",
            hint="""
                q is (Q, D) and k is (K, D), where D is q.cols. Leave the weights (Q, K) in `scores`, in two calls.
                  matmul({.a = A, .b = B, .c = C})    C = A·B. After .c may come .transpose_b = true, and then
                                                      .alpha = a factor: see Gemm in model/ops/gemm.h
                  causal_softmax(x, window)           yours, in cpu/reference/reference.cpp
                """,
        ),
        Gap(
            file=DEFINITIONS,
            function="void DefaultOps::attention(",
            after="options.window, scores, p);",
            before="} } }",
            hint="""
                p (Q, K) has this head's weights. Write the head's output (Q, D), in one call.
                head(x) is this head's part of q or y, and kv_head(x) its part of k or v.
                """,
        ),
    ],
    links=UNDER_REFERENCE,
    spoilers=(Gap(file=DEFINITIONS, function="void DefaultOps::attention_backward(", hint=SPOILER),),
)

LAYERNORM_BACKWARD = Exercise(
    name="layernorm-backward",
    chapter="04-backward.md",
    task="the backward pass of LayerNorm and RMSNorm",
    gaps=[
        Gap(
            file=REFERENCE,
            function="void norm_backward(",
            after="const int64_t C = x.cols;",
            hint="""
                Add to dx (N, C), dgain (1, C) and dbias (1, C) their gradients, given dy (N, C). N is x.rows.
                at(x, n, c) is an element. at(stats, n, 0) is row n's mean and at(stats, n, 1) its r, from norm() above.
                gain, dgain and dbias may each be absent, and then test false. An absent gain counts as 1.
                options.centre is false for RMSNorm.
                """,
        )
    ],
    links=REFERENCE_BACKEND,
)

ADAMW = Exercise(
    name="adamw",
    chapter="05-optimizer.md",
    task="AdamW's update",
    gaps=[
        Gap(
            file=REFERENCE,
            function="void adamw(",
            after="const double clip = clip_factor(update);",
            before="fill(piece.gradient, 0);",
            hint="""
                Update each element of piece.momentum (m), piece.variance (v) and piece.weights, from `clip` times its
                piece.gradient. All four are (piece.weights.rows, piece.weights.cols), and at(x, i, j) is an element.
                  hyper[kOneMinusBeta1], hyper[kOneMinusBeta2]    the new gradient's share in m, and its square's in v
                  hyper[kCorrection1], hyper[kCorrection2]        1 - beta^step, for m and for v. Store them uncorrected
                  hyper[kEpsilon]                                 is added after the square root
                  hyper[kWeightDecay], hyper[kLearningRate]       the decay is of the old weight, and times the rate
                """,
        )
    ],
    links=REFERENCE_BACKEND,
)

ROPE = Exercise(
    name="rope",
    chapter="06-llama.md",
    task="rotary position embedding",
    gaps=[
        Gap(
            file=REFERENCE,
            function="void rope(",
            after="const int64_t D = rotations.cols;",
            hint="""
                x is (x.rows, heads·D): sequences of T tokens, one below the other. at(x, n, c) is an element.
                Row t of rotations (T, D) is for position t: the cosines of its D/2 angles, and then their sines.
                In each head, turn the point (channel i, channel i + D/2) clockwise by angle i, in place: a quarter turn
                takes (1, 0) to (0, -1). If `opposite`, turn it the other way.
                """,
        )
    ],
    links=REFERENCE_BACKEND,
)

TOP_P = Exercise(
    name="top-p",
    chapter="07-sampling.md",
    task="drawing a token, with a temperature and top-p",
    gaps=[
        Gap(
            file=SAMPLING,
            function="int32_t draw_token(",
            after="std::sort(ids.begin(), tail, likelier); }",
            stub="return best;",
            hint="""
                `ids` are the candidates that top-k has left. If options.top_p < 1, the likeliest come first.
                Otherwise they may be unsorted, so ids[0] need not be `best`. logits[best] is the largest logit.
                Their probabilities are the softmax, over them alone, of logits[id] / options.temperature.
                Keep the fewest first ones whose probabilities add up to options.top_p or more.
                Return one of those: as `uniform` goes from 0 to 1, each gets a stretch that goes by its probability.
                Your code replaces the `return` below.
                """,
        )
    ],
    links=(SAMPLING,),
)

LORA = Exercise(
    name="lora",
    chapter="08-chat.md",
    task="a LoRA adapter, forward and backward",
    gaps=[
        Gap(
            file="model/lora.cpp",
            function="void Adapter::forward(",
            after="const Out u = *narrow_;",
            hint="""
                x is (N, I), a_.value (P·r, I), b_.value (O, r) and y (N, O). Fill u (N, P·r), which backward() reads,
                and add the adapter's output to y, with the factor scale_.
                The layer is P matrices in one: parts_. A part has the r columns of u from part.first_channel on, and
                the part.outputs rows of b, and columns of y, from part.first_output on.
                  ops.matmul({.a = A, .b = B, .c = C})    C = A·B. After .c may come, in this order, .transpose_a,
                                                          .transpose_b, .accumulate (each = true) and .alpha = a factor
                  x.slice_rows(first, count), x.slice_cols(first, count)
                """,
        ),
        Gap(
            file="model/lora.cpp",
            function="void Adapter::backward(",
            after="const Scratch du = ops.scratch_like(u);",
            hint="""
                Add to b_.gradient, a_.gradient and dx their gradients, given dy (N, O). dx may be absent, and then
                tests false. du (N, P·r) is room for u's gradient, and starts with anything in it.
                """,
        ),
    ],
    links=(*UNDER_REFERENCE, "model/lora.cpp", "model/layers.cpp model/parameters.cpp model/workspace.cpp"),
)

GEMM = Exercise(
    name="gemm",
    chapter="09-gemm.md",
    task="the GEMM's micro-kernel, graded on its share of the peak",
    gaps=[
        Gap(
            file="cpu/kernels/tile.h",
            function="void add_outer_product(",
            hint="""
                Row i's number of a is a_rows[i][a_offset], and b_row is kVectors vectors of kLanes floats.
                  load(p)                               a Vec of the kLanes floats from p on
                  splat(x)                              a Vec with x in every lane
                  multiply_add<kOperands>(a, b, sum)    sum + a·b
                An array stays in registers only if every index is a constant: put UNROLLED before such a `for`.
                """,
        ),
        Gap(
            file="cpu/kernels/tile.h",
            function="void micro_kernel(",
            before="constexpr int kLastVector",
            declares="Vec accumulators[kRows][kVectors] = {};",
            hint="""
                Add a·b to the accumulators above, by one add_outer_product<kOperands>() for each k below tile.depth.
                The lines after yours store them. multiply_tile_plain() shows where a(i, k) and b(k, j) lie.
                a has tile.rows rows, which may be kRows - 1: read none past them.
                You may ignore tile.prefetch and kKnown.
                """,
        ),
    ],
    flags=(*KERNEL_FLAGS, *TUNED_FLAGS),
)

CUDA_NORM = Exercise(
    name="cuda-norm",
    chapter="10-cuda.md",
    task="LayerNorm as a CUDA kernel, in the simulator",
    gaps=[
        Gap(
            file="cuda/kernels/norm.cu",
            function="__global__ void __launch_bounds__(kThreads) plain_norm_kernel(",
            hint="""
                The grid has a warp of kWarp threads for each of the x.rows rows, and more to fill its last block.
                Find your row and lane from blockIdx.x, blockDim.x and threadIdx.x. The file's top has the formulas.
                  load(x, row, col), store(y, row, col, value)    an element, as a float. A row has x.cols
                  warp_sum(value)                                 the sum over the warp. All 32 lanes must call it
                  store_stats(stats, row, mean, r)                all lanes call this too
                  present(gain), present(bias)                    each is (1, C), or absent: then 1 and 0
                `centre` is false for RMSNorm. y may be absent too: then y.cols is 0, and only stats is written.
                __launch_bounds__, above, only tells the compiler the largest size of a block.
                """,
        )
    ],
    links=SIMULATED_RUNTIME,
    spoilers=(
        Gap(
            file="cuda/kernels/norm.cu",
            function="__global__ void __launch_bounds__(kThreads) plain_norm_backward_kernel(",
            hint=SPOILER,
        ),
    ),
)

FLASH_ATTENTION = Exercise(
    name="flash-attention",
    chapter="11-flash-attention.md",
    task="attention in one pass, by the online softmax",
    gaps=[
        Gap(
            file="cpu/kernels/attention.h",
            function="void attention_plain(",
            after="const int64_t D = head.q.cols;",
            hint="""
                For each of the head.q.rows queries i, write row(y, i)[0 .. D - 1], and row(log_sum_exp, 0)[i], the
                natural logarithm of Σ exp(score). A score is q·k / sqrt(D). Both outputs start with anything in them.
                Go over a query's keys once, using each value along with its key, and keep no list of scores.
                  visible_keys(head, {i, i + 1})                    query i sees the keys from .begin to before .end
                  row(head.q, i), row(head.k, j), row(head.v, j)    each points at D floats
                  dot_product(a, b, D), max(a, b), kInfinity, __builtin_expf, __builtin_logf, __builtin_sqrtf
                """,
        )
    ],
    flags=KERNEL_FLAGS,
)

BF16 = Exercise(
    name="bf16",
    chapter="12-precision.md",
    task="rounding a float to bf16",
    gaps=[
        Gap(
            file="model/ops/bf16.h",
            function="explicit Bf16(",
            after="const auto wide = std::bit_cast<uint32_t>(value);",
            hint="""
                `wide` is the float's 32 bits: a sign, 8 of exponent and 23 of mantissa. Set `bits` to the upper 16 of
                the nearest float whose lower 16 are 0. Of two that are equally near, take the one whose `bits` is even.
                What is too large becomes infinity, whose exponent is all ones and whose mantissa is 0.
                A NaN has that exponent and any other mantissa. It must stay a NaN, of any kind.
                """,
        )
    ],
)

EXERCISES = {
    exercise.name: exercise
    for exercise in (
        SOFTMAX,
        BPE,
        ATTENTION,
        LAYERNORM_BACKWARD,
        ADAMW,
        ROPE,
        TOP_P,
        LORA,
        GEMM,
        CUDA_NORM,
        FLASH_ATTENTION,
        BF16,
    )
}


def stubbed(root: Path, chosen: Exercise | None = None) -> dict[str, str]:
    """Each file that has gaps, with all its answers cut out. Only the chosen exercise's gaps get their hints."""
    sources: dict[str, str] = {}
    for exercise in EXERCISES.values():
        for gap in exercise.gaps:
            if chosen and gap.file not in chosen.files:
                continue
            comment = f"Left out for an exercise. `tools/exercise {exercise.name}` makes a copy in which to write it."
            if exercise is chosen:
                comment = f"{TO_DO}\n{inspect.cleandoc(gap.hint)}"
            sources[gap.file] = gap.cut(sources.get(gap.file) or (root / gap.file).read_text(), comment)
    for spoiler in chosen.spoilers if chosen else ():
        sources[spoiler.file] = spoiler.cut(sources[spoiler.file], spoiler.hint)
    return sources
