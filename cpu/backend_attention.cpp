// How attention is shared among the threads: by heads, and where those are too few, by runs of queries or keys.
// cpu/kernels/attention*.h compute each piece.
#include "cpu/backend_ops.h"

namespace handspun {
namespace {

// Picks head `index`, counted over all sequences: (T, D) out of (B·T, heads·D).
struct HeadOf {
  int64_t sequences, D;
  int64_t index;

  template <class Void>
  Tensor<Void> operator()(Tensor<Void> x) const {
    const int64_t T = x.rows / sequences;
    const int64_t heads = x.cols / D;
    return x.slice_rows(index / heads * T, T).slice_cols(index % heads * D, D);
  }
};

// The q, k and v of each head.
struct Heads {
  In q, k, v;
  AttentionOptions options;
  bool bf16;

  int64_t count() const { return options.sequences * options.heads; }
  int64_t group() const { return q.cols / k.cols; }  // heads that share one of k and v
  HeadOf own(int64_t index) const { return {options.sequences, q.cols / options.heads, index}; }
  HeadOf shared(int64_t index) const { return own(index / group()); }

  AttentionHead operator[](int64_t index) const {
    return {.q = own(index)(q), .k = shared(index)(k), .v = shared(index)(v), .window = options.window, .bf16 = bf16};
  }
};

// Up to this context a head has so little arithmetic that it would wait for its scattered rows, so the head before it
// prefetches them. Past it they would push that head's own out of the cache.
constexpr int64_t kShortContext = 256;

// For one query, a piece has this many keys. That shapes the rounding, so it is the same for any number of threads.
constexpr int64_t kKeysInARun = 64;

// A row of T positions for each head, cut at multiples of `tile` into about four pieces for each thread.
Grid runs_of_positions(int64_t heads, int64_t T, int64_t tile, int threads) {
  const int64_t cuts = threads == 1 ? 1 : ceil_div(4 * threads, std::max<int64_t>(heads, 1));
  return {.rows = heads, .cols = T, .height = 1, .width = round_up(ceil_div(T, cuts), tile)};
}

}  // namespace

void FusedCpuOps::qk_norm_rope(In x, In rotations, const QkNorm& qk_norm, Out y) {
  for_each_piece(Grid::by_rows(x), [&](Piece piece) {
    kernels_.qk_norm_rope(piece.of(x), rotations, piece.rows.begin, qk_norm, piece.of(y));
  });
}

// dgains sums over all rows, so each piece leaves its own part of it in a row of partial_sums.
void FusedCpuOps::qk_norm_rope_backward(In x, In rotations, const QkNorm& qk_norm, Out dx) {
  const Grid grid = Grid::by_rows(x);
  const Scratch partial_sums = scratch(qk_norm.dgains ? grid.size() : 0, rotations.cols, DType::f32);
  for_each_piece(grid, [&](Piece piece) {
    QkNorm own = qk_norm;
    own.dgains = partial_sums.slice_rows(piece.number, 1);
    kernels_.qk_norm_rope_backward(piece.of(x), rotations, piece.rows.begin, own, piece.of(dx));
  });
  if (qk_norm.dgains) column_sum(partial_sums, qk_norm.dgains);
}

// Of one sequence. No backward pass follows, so nothing is saved.
void FusedCpuOps::attention_of_one_query(In q, In k, In v, AttentionOptions options, Out y, Out workspaces) {
  const int64_t H = options.heads;
  const int64_t D = q.cols / H;
  const int64_t visible = options.window > 0 ? std::min(k.rows, options.window + 1) : k.rows;
  const In keys = k.slice_rows(k.rows - visible, visible);
  const In values = v.slice_rows(k.rows - visible, visible);
  const int64_t runs = ceil_div(visible, kKeysInARun);
  const Scratch y_of_runs = scratch(runs, q.cols, DType::f32);
  const Scratch log_sum_exps = scratch(runs, H, DType::f32);
  if (dry_run()) return;

  // Runs that are fewer than the threads are also cut between groups of heads.
  const int64_t group = q.cols / k.cols;
  const int64_t groups_in_a_piece = ceil_div(H / group, ceil_div(team_.size(), runs));
  const Grid grid{.rows = visible, .cols = k.cols, .height = kKeysInARun, .width = groups_in_a_piece * D};
  team_.run(grid.size(), [&](int64_t number, int thread) {
    const Piece piece = grid[number];
    const int64_t run = piece.rows.begin / kKeysInARun;
    const int64_t first_head = piece.cols.begin / D * group;
    const int64_t count = piece.cols.end / D * group - first_head;
    kernels_.attend_to_run(q.slice_cols(first_head * D, count * D), piece.of(keys), piece.of(values),
                           y_of_runs.slice_rows(run, 1).slice_cols(first_head * D, count * D),
                           log_sum_exps.slice_rows(run, 1).slice_cols(first_head, count),
                           workspaces.row<float>(thread));
  });

  // A head's runs are so few numbers that a piece joins those of several heads.
  const Grid heads{.rows = H, .cols = 1, .height = ceil_div(Grid::kElements, runs * D), .width = 1};
  team_.run(heads.size(), [&](int64_t number, int thread) {
    const Range own = heads[number].rows;
    for (int64_t head = own.begin; head < own.end; ++head) {
      kernels_.join_runs(y_of_runs.slice_cols(head * D, D), log_sum_exps.slice_cols(head, 1), y.slice_cols(head * D, D),
                         workspaces.row<float>(thread));
    }
  });
}

// `saved` (B·H, Q) keeps each query's log-sum-exp.
void FusedCpuOps::attention(In q, In k, In v, AttentionOptions options, Out y, Out saved) {
  const int64_t Q = q.rows / options.sequences;
  const int64_t K = k.rows / options.sequences;
  const int64_t D = q.cols / options.heads;

  // Enough for either way, because a text's first token takes the tiles and its later ones do not.
  const int64_t room = std::max(kernels_.attention_workspace(K, D, bf16_), options.heads * kKeysInARun);
  const Scratch workspaces = scratch(team_.size(), room, DType::f32);
  if (Q == 1 && K > 1) {
    for (int64_t b = 0; b < options.sequences; ++b) {
      attention_of_one_query(q.slice_rows(b, 1), k.slice_rows(b * K, K), v.slice_rows(b * K, K), options,
                             y.slice_rows(b, 1), workspaces);
    }
    return;
  }
  if (dry_run()) return;

  const Heads heads{.q = q, .k = k, .v = v, .options = options, .bf16 = bf16_};
  const Grid grid = runs_of_positions(heads.count(), Q, kQueryTile, team_.size());
  const bool prefetches = grid.width >= Q && K <= kShortContext;
  team_.run(grid.size(), [&](int64_t task, int thread) {
    const Piece piece = grid[grid.size() - 1 - task];  // late queries see the most keys, so they go first
    const int64_t index = piece.rows.begin;
    AttentionHead head = heads[index];
    const AttentionHead next = heads[std::max<int64_t>(index - 1, 0)];
    if (prefetches) head.next = &next;
    kernels_.attention(head, /*queries=*/piece.cols, heads.own(index)(y), piece.rows_of(saved),
                       workspaces.row<float>(thread));
  });
}

// dq sums over keys, and dk and dv over queries, so a head cannot simply be cut either way. A task therefore takes a
// whole group: all the heads that share k and v. If the last groups would leave too many threads idle, they are cut
// twice instead: into runs of keys for dk and dv, and runs of queries for dq. Both compute p and dp, which makes 7
// GEMMs out of 5, but each sum keeps its order.
void FusedCpuOps::attention_backward(In q, In k, In v, In y, In saved, In dy, AttentionOptions options, Out dq, Out dk,
                                     Out dv) {
  const int64_t T = q.rows / options.sequences;
  const int64_t D = q.cols / options.heads;
  const Heads heads{.q = q, .k = k, .v = v, .options = options, .bf16 = bf16_};
  const int64_t group = heads.group();
  const int64_t groups = heads.count() / group;
  const int64_t left_over = groups % team_.size();
  const int64_t cut_groups = 7 * left_over < 5 * team_.size() ? left_over : 0;
  const int64_t whole_groups = groups - cut_groups;
  const Scratch workspaces = scratch(team_.size(), kernels_.attention_workspace(T, D, bf16_), DType::f32);
  if (dry_run()) return;

  const auto backward_of = [&](int64_t index, bool wants_dq, bool wants_dk_dv) {
    return HeadBackward{.y = heads.own(index)(y),
                        .dy = heads.own(index)(dy),
                        .log_sum_exp = saved.slice_rows(index, 1),
                        .dq = wants_dq ? heads.own(index)(dq) : Out{},
                        .dk = wants_dk_dv ? heads.shared(index)(dk) : Out{},
                        .dv = wants_dk_dv ? heads.shared(index)(dv) : Out{},
                        .adds_to_dk_dv = index % group > 0};
  };
  const auto run_head = [&](int64_t index, Range queries, Range keys, bool wants_dq, bool wants_dk_dv, int thread) {
    AttentionHead head = heads[index];
    HeadBackward backward = backward_of(index, wants_dq, wants_dk_dv);
    const int64_t next_index = std::min(index + 1, heads.count() - 1);
    const AttentionHead next_head = heads[next_index];
    const HeadBackward next_backward = backward_of(next_index, wants_dq, wants_dk_dv);
    if (wants_dq && wants_dk_dv && T <= kShortContext) {
      head.next = &next_head;
      backward.next = &next_backward;
    }
    kernels_.attention_backward(head, backward, queries, keys, workspaces.row<float>(thread));
  };

  const auto run_group = [&](int64_t number, Range keys, bool wants_dq, int thread) {
    for (int64_t index = number * group; index < (number + 1) * group; ++index) {
      run_head(index, /*queries=*/{0, T}, keys, wants_dq, /*wants_dk_dv=*/true, thread);
    }
  };

  const Grid key_runs = runs_of_positions(cut_groups, T, kKeyTile, team_.size());
  const Grid query_runs = runs_of_positions(cut_groups * group, T, kQueryTile, team_.size());
  team_.run_stages({whole_groups, key_runs.size(), query_runs.size()}, [&](int stage, int64_t task, int thread) {
    if (stage == 0) {
      run_group(task, /*keys=*/{0, T}, /*wants_dq=*/true, thread);
    } else if (stage == 1) {
      const Piece piece = key_runs[task];
      run_group(whole_groups + piece.rows.begin, /*keys=*/piece.cols, /*wants_dq=*/false, thread);
    } else {
      const Piece piece = query_runs[task];
      const int64_t index = whole_groups * group + piece.rows.begin;
      run_head(index, piece.cols, /*keys=*/{0, piece.cols.end}, /*wants_dq=*/true, /*wants_dk_dv=*/false, thread);
    }
  });
}

}  // namespace handspun
