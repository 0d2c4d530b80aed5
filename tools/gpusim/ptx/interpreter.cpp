// Runs a launch. A warp keeps a list of paths and always advances the one with the lowest pc that can move, so lanes
// that part at a branch meet again where the branches join.
#include <algorithm>
#include <set>
#include <utility>

#include "tools/gpusim/ptx/machine.h"

namespace handspun::gpusim {
namespace {

u32 first_thread_in_block(const Warp& warp) { return warp.first_thread % warp.block->launch.threads_in_block(); }

Mask lanes_at_start(const Warp& warp) {
  return kAllLanes >>
         (kLanes - std::min<u32>(kLanes, warp.block->launch.threads_in_block() - first_thread_in_block(warp)));
}

// Sets the registers that are the same in every block.
void prepare(Warp& warp, const Launch& launch) {
  std::vector<Register>& r = warp.registers;
  r.resize(launch.kernel->registers);
  for (const auto& [reg, value] : launch.kernel->constants) r[reg].fill(value);
  for (const u32 reg : launch.kernel->shared_addresses) r[reg].fill(warp.block->address_in(warp.rank, r[reg].low[0]));
  r[kWarpIndex].fill(first_thread_in_block(warp) / kLanes);
  r[kDynamicSharedSize].fill(launch.dynamic_shared_bytes);
  r[kRankInCluster].fill(warp.rank);
  r[kBlocksInCluster].fill(launch.blocks_in_cluster());
  for (u32 axis = 0, rest = warp.rank; axis < 3; rest /= launch.cluster[axis++]) {
    r[kIndexInCluster + axis].fill(rest % launch.cluster[axis]);
    r[kClusterSize + axis].fill(launch.cluster[axis]);
    r[kClustersInGrid + axis].fill(launch.grid[axis] / launch.cluster[axis]);
  }
  for (u32 lane = 0; lane < kLanes; ++lane) {
    for (u32 axis = 0, rest = first_thread_in_block(warp) + lane; axis < 3; rest /= launch.block[axis++]) {
      r[kThreadIndex + axis].low[lane] = rest % launch.block[axis];
      r[kBlockSize + axis].low[lane] = launch.block[axis];
      r[kGridSize + axis].low[lane] = launch.grid[axis];
    }
    r[kLaneIndex].low[lane] = lane;
    const Mask self = 1U << lane, below = self - 1;
    u32 next = kLaneMasks;
    for (const Mask mask : {self, below, below | self, ~(below | self), ~below}) r[next++].low[lane] = mask;
  }
}

void add_path(Warp& warp, Path path) {
  if (!path.lanes) return;
  const auto place = std::find_if(warp.paths.begin(), warp.paths.end(), [&](Path p) { return p.pc >= path.pc; });
  if (place != warp.paths.end() && place->pc == path.pc)
    place->lanes |= path.lanes;
  else
    warp.paths.insert(place, path);
}

Mask active_lanes(const Warp& warp, const Instruction& in, Mask lanes) {
  if (!in.guard) return lanes;
  const Mask holds = true_lanes(warp.registers[in.guard]);
  return lanes & (in.guard_negated ? ~holds : holds);
}

// Whether every lane that a warp-wide instruction waits for is here. Lanes that have exited are not waited for.
bool members_present(const Warp& warp, const Instruction& in, Mask active) {
  if (in.flow == Flow::kWholeWarp) return active == kAllLanes;
  if (in.flow == Flow::kLiveLanes) return active == warp.alive;
  const Register& members = warp.registers[in.r[in.operands - 1]];
  Mask wanted = 0, strangers = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    const Mask self = active & 1U << lane;
    wanted |= self ? members.low[lane] : 0;
    strangers |= self & ~members.low[lane];
  }
  if (strangers) fault("lanes %#x run a warp-wide instruction whose mask leaves them out", strangers);
  return (wanted & warp.alive & ~active) == 0;
}

class Interpreter {
 public:
  Interpreter(const Launch& launch, int device) : block_(launch, device), code_(launch.kernel->code.data()) {}

  void run(Footprint& footprint) {
    const auto &grid = block_.launch.grid, &cluster = block_.launch.cluster;
    try {
      while (observer_ && observer_->next_block(block_, index_)) run_block();
      for (index_[2] = 0; !observer_ && index_[2] < grid[2]; index_[2] += cluster[2])
        for (index_[1] = 0; index_[1] < grid[1]; index_[1] += cluster[1])
          for (index_[0] = 0; index_[0] < grid[0]; index_[0] += cluster[0]) run_block();
    } catch (const Fault& error) {
      const auto index = [&](int axis) { return warp_->registers[kBlockIndex + axis].low[0]; };
      fault("at %s, block (%u, %u, %u), warp %u: %s", block_.kernel.lines[current_->line].c_str(), index(0), index(1),
            index(2), first_thread_in_block(*warp_) / kLanes, error.message.c_str());
    }
    block_.collect(footprint);
    KernelProfile& counters = profile().kernels[block_.kernel.name];
    ++counters.launches;
    counters.instructions += executed_;
    counters.tensor_core_instructions += block_.tensor_core_instructions;
    if (settings().profile.empty()) return;
    for (size_t i = 0; i < block_.traffic.size(); ++i) counters.lines[block_.kernel.lines[i]] += block_.traffic[i];
  }

 private:
  void run_block() {
    block_.started_at = block_.barrier_at = ++block_.now;
    std::fill(block_.local.begin(), block_.local.end(), 0xFF);  // NaN in every float format
    if (settings().allows(Check::kUnwritten)) std::fill(block_.shared.begin(), block_.shared.end(), 0xFF);
    for (Warp& warp : block_.warps) {
      std::vector<Register>& r = warp.registers;
      for (int axis = 0; axis < 3; ++axis) {
        r[kBlockIndex + axis].fill(index_[axis] + r[kIndexInCluster + axis].low[0]);
        r[kClusterIndex + axis].fill(index_[axis] / block_.launch.cluster[axis]);
      }
      warp.alive = lanes_at_start(warp);
      warp.paths = {{0, warp.alive}};
      warp.executed = 0;
      warp.copies.clear();
    }
    if (block_.has_clocks) block_.reset_clocks();
    time_outs_ = 0;
    run_warps();
    if (block_.has_clocks) block_.check_copies_have_ended();
    block_.check_visits_have_ended();
    for (const Warp& warp : block_.warps) executed_ += warp.executed;
  }

  // Each warp in turn runs until it has to wait.
  void run_warps() {
    while (std::ranges::any_of(block_.warps, &Warp::alive)) {
      bool moved = false;
      for (const Member& member : block_.members) {
        bool all_at_barrier = true;
        for (Warp& warp : member.warps) {
          moved |= run_warp(warp);
          for (const Path& path : warp.paths) all_at_barrier &= code_[path.pc].flow == Flow::kBarrier;
        }
        if (all_at_barrier) moved |= open_barrier(member.warps);
      }
      if (!moved && !time_out_polls()) report_deadlock();
    }
  }

  // Returns whether it moved.
  bool run_warp(Warp& warp) {
    warp_ = &warp;
    bool moved = false;
    for (size_t i = 0; i < warp.paths.size();) {
      const bool advanced = advance(warp, i);
      moved |= advanced;
      i = advanced ? 0 : i + 1;
    }
    return moved;
  }

  // Nothing can move. A poll of an mbarrier may be only a peek, so it fails now, and its thread goes on. If that
  // happens over and over and no barrier hears of it, the polls are waits that never end.
  bool time_out_polls() {
    constexpr int kPatience = 200;
    if (std::exchange(signals_at_time_out_, block_.signals) != block_.signals) time_outs_ = 0;
    if (++time_outs_ > kPatience) return false;
    for (Warp& warp : block_.warps)
      for (const Path& path : warp.paths)
        if (const Wait* wait = code_[path.pc].wait; wait && wait->times_out) warp.timed_out |= path.lanes;
    return true;
  }

  std::string describe_wait(Warp& warp, const Path& path) const {
    const Instruction& in = code_[path.pc];
    if (in.flow == Flow::kWait) return in.wait->describe(warp, in, active_lanes(warp, in, path.lanes));
    if (in.flow == Flow::kBarrier) return "the whole block";
    return format("lanes other than %#x, at a warp-wide instruction", path.lanes);
  }

  // Lists each different wait, with the first warp that is in it.
  [[noreturn]] void report_deadlock() {
    std::set<std::string> waits;
    std::string list;
    for (Warp& warp : block_.warps) {
      for (const Path& path : warp.paths) {
        const std::string wait = block_.kernel.lines[code_[path.pc].line] + " for " + describe_wait(warp, path);
        if (!waits.insert(wait).second) continue;
        if (list.empty()) {
          warp_ = &warp;
          current_ = code_ + path.pc;
        }
        list += format("\n  warp %u waits at %s", warp.index(), wait.c_str());
      }
    }
    fault("deadlock: no wait can ever end%s", list.c_str());
  }

  // Runs one path until it waits, splits, exits or catches up with the next. Returns whether it moved.
  bool advance(Warp& warp, size_t which) {
    const Path start = warp.paths[which];
    warp.paths.erase(warp.paths.begin() + which);
    const Instruction *in = code_ + start.pc,
                      *stop = which < warp.paths.size() ? code_ + warp.paths[which].pc : nullptr;
    Mask lanes = start.lanes;
    u64 steps = 0;
    for (; in != stop && lanes; ++steps) {
      current_ = in;
      if (observer_) observer_->see(warp, *in);
      const Mask active = active_lanes(warp, *in, lanes);
      if (!active) {
        ++in;
      } else if (in->flow == Flow::kNext) {
        if (has_products_) track_registers(warp, *in);
        in->run(warp, *in, active);
        ++in;
      } else if (in->flow == Flow::kBranch) {
        if (warp.executed + steps > budget_)
          fault("the warp has run %lu instructions and seems to hang; --budget sets that limit", budget_);
        if (active == lanes && warp.paths.empty()) {
          in = code_ + in->offset;
        } else {
          add_path(warp, {static_cast<u32>(in->offset), active});
          lanes &= ~active;
          stop = ++in;
        }
      } else if (in->flow == Flow::kExit) {
        warp.alive &= ~active;
        lanes &= ~active;
        ++in;
      } else if (in->flow == Flow::kWait) {
        if (!in->wait->is_over(warp, *in, active)) break;
        in->run(warp, *in, active);
        ++in;
      } else if (in->flow != Flow::kBarrier && members_present(warp, *in, active)) {
        if (has_products_) track_registers(warp, *in);
        warp.met_at = ++block_.now;
        in->run(warp, *in, active);
        ++in;
      } else {
        break;
      }
    }
    add_path(warp, {static_cast<u32>(in - code_), lanes});
    warp.executed += steps;
    return steps > 0;
  }

  // Lets the block pass the barrier at which it stands. Returns false if it has finished instead.
  bool open_barrier(std::span<Warp> warps) {
    const Instruction* barrier = nullptr;
    u32 arrived = 0;
    for (Warp& warp : warps) {
      for (const Path& path : warp.paths) {
        warp_ = &warp;
        current_ = code_ + path.pc;
        if (barrier && barrier != current_)
          fault("divergent barrier: other threads wait at %s", block_.kernel.lines[barrier->line].c_str());
        barrier = current_;
        arrived += std::popcount(active_lanes(warp, *barrier, path.lanes));
      }
    }
    if (!barrier) return false;
    if (arrived != block_.launch.threads_in_block())
      block_.violation(
          Check::kBarrier, *barrier,
          format("divergent barrier: only %u of %u threads reach it", arrived, block_.launch.threads_in_block()));
    ++block_.now;
    if (!block_.is_cluster) block_.barrier_at = block_.now;  // in a cluster, only the clocks say who has passed it
    if (block_.has_clocks) join_clocks(warps);
    barrier->run(*warp_, *barrier, kAllLanes);
    for (Warp& warp : warps) {
      for (Path& path : warp.paths) ++path.pc;
      warp.executed += warp.paths.size();
    }
    return true;
  }

  Block block_;
  const Instruction* code_;
  Observer* const observer_ = block_.launch.observer;
  const u64 budget_ = settings().budget;
  const bool has_products_ = block_.kernel.has_products;
  u64 executed_ = 0;
  u64 signals_at_time_out_ = 0;
  int time_outs_ = 0;

  // Where a fault happened.
  std::array<u32, 3> index_{};  // of the cluster's first block
  Warp* warp_ = nullptr;
  const Instruction* current_ = nullptr;
};

}  // namespace

Block::Block(const Launch& launch, int device)
    : launch(launch),
      kernel(*launch.kernel),
      device(device),
      is_cluster(launch.blocks_in_cluster() > 1),
      has_clocks(kernel.has_clocks || is_cluster),
      shared_stride(((kernel.static_shared_bytes + launch.dynamic_shared_bytes) / ShadowPage::kBytes + 1) *
                    ShadowPage::kBytes),
      members(launch.blocks_in_cluster()),
      shared(members.size() * shared_stride),
      local(members.size() * launch.threads_in_block() * kernel.local_bytes),
      traffic(kernel.lines.size()),
      shared_pages_(shared.size() / ShadowPage::kBytes) {
  for (u32 first = 0; first < members.size() * launch.threads_in_block(); first += kLanes) {
    warps.push_back({.block = this, .first_thread = first, .rank = first / launch.threads_in_block()});
    prepare(warps.back(), launch);
  }
  const size_t each = warps.size() / members.size();
  for (size_t rank = 0; rank < members.size(); ++rank)
    members[rank].warps = std::span(warps).subspan(rank * each, each);
}

void run_kernel(const Launch& launch, Footprint& footprint) { Interpreter(launch, footprint.device()).run(footprint); }

}  // namespace handspun::gpusim
