// Checks each access of a kernel: bounds, unwritten bytes, and races.
#include <algorithm>
#include <cstring>
#include <set>

#include "tools/gpusim/ptx/machine.h"

namespace handspun::gpusim {
namespace {

constexpr u32 kPage = ShadowPage::kBytes, kSharedOffsetMask = (1 << kSharedArrayShift) - 1;

const char* name_of(Verb verb) { return verb == Verb::kRead ? "read" : verb == Verb::kUpdate ? "atomic" : "write"; }

}  // namespace

void Block::violation(Check check, const Instruction& in, const std::string& message) {
  if (!settings().allows(check)) throw Fault{message};
  const std::string& line = kernel.lines[in.line];
  if (immortal<std::set<std::pair<std::string, Check>>>().emplace(line, check).second)
    warn("kernel " + kernel.name + " at " + line + ": " + message);
}

u8* Block::reach(const Access& access, Space space, int lane, u64 address, u32 size, const u8* incoming) {
  if (u8* bytes = launch.observer ? launch.observer->reach(access, space, address, size) : nullptr) return bytes;
  if (space == Space::kGlobal) return reach_global(access, address, size, incoming);
  if (space == Space::kShared) return reach_shared(access, lane, address, size, incoming);
  const bool is_local = space == Space::kLocal;
  const u64 offset = static_cast<u32>(address), limit = is_local ? kernel.local_bytes : kernel.parameter_bytes;
  if (offset + size > limit || (!is_local && access.verb != Verb::kRead))
    fault("out-of-bounds %s of %u bytes at offset %d in %lu bytes of %s", name_of(access.verb), size,
          static_cast<int>(offset), limit, is_local ? "local memory" : "read-only arguments");
  if (!is_local) return const_cast<u8*>(launch.arguments.data()) + offset;
  return local.data() + (access.warp.first_thread + lane) * limit + offset;
}

// A warp counts as one party here, so that its 32 accesses can be checked as one range.
u8* Block::reach_global(const Access& access, u64 address, u32 size, const u8* incoming) {
  if (!recent_ || address < recent_->address || address + size > recent_->address + recent_->size)
    recent_ = &allocation_holding(address, size, device, name_of(access.verb));
  Allocation& allocation = *recent_;
  const u64 offset = address - allocation.address;
  if (allocation.unwritten_bytes) {
    if (access.verb != Verb::kWrite && !allocation.is_written(offset, size))
      violation(Check::kUnwritten, access.instruction,
                format("read of unwritten global memory among %u bytes at offset %lu in an allocation of %lu", size,
                       offset, allocation.size));
    if (access.verb != Verb::kRead) allocation.mark_written(offset, size);
  }
  if (allocation.shadow_pages.empty()) allocation.shadow_pages.resize(allocation.size / kPage + 1);
  for (u32 done = 0, part = 0; done < size; done += part) {
    const u64 at = offset + done;
    u32& place = allocation.shadow_pages[at / kPage];
    if (!place) {
      global_pages_.push_back({&allocation, at / kPage});
      place = global_pages_.size();
    }
    part = std::min<u32>(size - done, kPage - at % kPage);
    touch(access, global_pages_[place - 1].shadow.cover(at % kPage, part), stamp(access, 0), allocation.data + at,
          incoming ? incoming + done : nullptr, part, Space::kGlobal);
  }
  return allocation.data + offset;
}

Block::SharedPlace Block::locate_shared(const Access& access, u32 address, u32 size) const {
  const std::vector<Extent>& arrays = kernel.shared_arrays;
  const u32 start = rank_at(access.warp, address) * shared_stride;
  if (is_cluster) address &= (1 << kRankShift) - 1;
  u32 index = 0, offset = 0;
  if (kernel.has_products) {
    offset = address - kReservedSharedBytes;
    for (u32 i = 1; i < arrays.size() && offset < arrays[0].offset; ++i)
      if (arrays[i].offset <= offset) index = i;
  } else {
    index = ((address + kSharedOffsetMask / 2) >> kSharedArrayShift) - 1;  // the nearest array
    if (index >= arrays.size())
      fault("out-of-bounds %s of shared memory at %#x, far from any array", name_of(access.verb), address);
    offset = address - ((index + 1) << kSharedArrayShift);
  }
  const u32 within = offset - arrays[index].offset, limit = index ? arrays[index].size : launch.dynamic_shared_bytes;
  if (u64{within} + size > limit)
    fault("out-of-bounds %s of %u bytes at offset %d in a %s shared array of %u", name_of(access.verb), size,
          static_cast<int>(within), index ? "static" : "dynamic", limit);
  return {start + offset, within, limit};
}

u8* Block::reach_shared(const Access& access, int lane, u32 address, u32 size, const u8* incoming) {
  const auto [offset, within, limit] = locate_shared(access, address, size);
  if (is_cluster) visit(access, lane, address);
  const std::span<Cell> cells = shared_pages_[offset / kPage].cover(offset % kPage, size);
  for (Cell& cell : cells) {
    if (cell.reader.time < started_at) cell.reader = {};
    if (cell.writer.time < started_at) {
      cell.writer = {};
      if (access.verb == Verb::kRead || access.verb == Verb::kUpdate)
        violation(Check::kUnwritten, access.instruction,
                  format("read of unwritten shared memory at offset %u in an array of %u; is a barrier missing?",
                         within, limit));
    }
    if (cell.writer.in_flight)
      fault("%s of shared memory before the wait for the cp.async at %s", name_of(access.verb),
            kernel.lines[cell.writer.line].c_str());
  }
  const Stamp own = stamp(access, lane);
  touch(access, cells, own, &shared[offset], incoming, size, Space::kShared);
  if (has_clocks) {
    if (access.verb == Verb::kRead)
      remember_read(access.warp, own, offset, size);
    else if (!incoming || memcmp(&shared[offset], incoming, size) != 0)
      retire_reads(access, own, offset, size);
  }
  return &shared[offset];
}

void Block::land(const Warp& warp, const AsyncCopy& copy) {
  const u32 within = (copy.address & kSharedOffsetMask) - (kernel.has_products ? kReservedSharedBytes : 0);
  const u32 offset = warp.rank * shared_stride + within;
  for (Cell& cell : shared_pages_[offset / kPage].cover(offset % kPage, copy.size))
    cell.writer = {.time = now, .thread = warp.first_thread + copy.lane, .line = copy.line};
}

Stamp Block::stamp(const Access& access, int lane) const {
  return {.time = now,
          .thread = access.warp.first_thread + lane,
          .atomic = access.instruction.ordered,
          .is_volatile = access.instruction.is_volatile,
          .in_flight = access.verb == Verb::kAsyncWrite,
          .line = access.instruction.line};
}

// One reader per cell is enough, if an unordered one is kept in preference to a newer one: warps run in turn, so
// whoever writes next is unordered with that reader too.
void Block::touch(const Access& access, std::span<Cell> cells, Stamp stamp, const u8* present, const u8* incoming,
                  u32 size, Space space) {
  const bool reads = access.verb == Verb::kRead;
  const auto harmless = [&](Stamp earlier, Stamp writer, bool one_reads) {
    if (may_race(earlier, stamp, space)) return true;
    const bool by_atomic = writer.atomic && !writer.is_volatile;
    if (one_reads && by_atomic && kernel.has_compare_and_swap) return true;  // such a loop starts with a plain load
    return incoming && memcmp(present, incoming, size) == 0;
  };
  for (Cell& cell : cells) {
    if (!is_ordered(cell.writer, stamp, access.warp, space) && !harmless(cell.writer, cell.writer, reads))
      report_race(access, cell.writer, "write", stamp, space);
    const bool after_reader = is_ordered(cell.reader, stamp, access.warp, space);
    if (!reads) {
      if (!after_reader && !harmless(cell.reader, stamp, true)) report_race(access, cell.reader, "read", stamp, space);
      cell.writer = stamp;
    } else if (has_clocks && space == Space::kShared) {
      continue;  // remember_read keeps all readers
    } else if (after_reader) {
      cell.reader = stamp;
    } else {
      cell.reader.several_lanes = true;
    }
  }
}

void Block::report_race(const Access& access, Stamp earlier, const char* earlier_verb, Stamp later, Space space) {
  std::string who = "another lane, with no __syncwarp between";
  if (earlier.time < started_at)
    who = "another block";
  else if (earlier.thread >= kFirstLoadParty)
    who = "a bulk copy, with no wait on its mbarrier between";
  else if (earlier.thread >= kFirstStoreParty)
    who = "a bulk store, with no cp.async.bulk.wait_group between";
  else if (earlier.thread >= kFirstProductParty)
    who = "a wgmma, with no wgmma.wait_group and barrier between";
  else if (warps[earlier.thread / kLanes].rank != access.warp.rank)
    who = "another block of the cluster, with no barrier between";
  else if (earlier.thread / kLanes != later.thread / kLanes)
    who = format("warp %u, with no %s between", earlier.thread / kLanes, has_clocks ? "barrier" : "__syncthreads");
  violation(Check::kRace, access.instruction,
            format("race in %s memory: this %s and the %s at %s by %s", space == Space::kShared ? "shared" : "global",
                   name_of(access.verb), earlier_verb, kernel.lines[earlier.line].c_str(), who.c_str()));
}

void Block::collect(Footprint& footprint) {
  std::sort(global_pages_.begin(), global_pages_.end(), [](const GlobalPage& a, const GlobalPage& b) {
    return std::pair(a.allocation->address, a.number) < std::pair(b.allocation->address, b.number);
  });
  for (const GlobalPage& page : global_pages_) {
    page.allocation->shadow_pages[page.number] = 0;
    const u64 step = kPage / page.shadow.cells().size();
    u64 address = page.allocation->address + page.number * kPage;
    for (const Cell& cell : page.shadow.cells()) {
      if (cell.writer.time || cell.reader.time) footprint.add({address, address + step}, cell.writer.time != 0);
      address += step;
    }
  }
}

}  // namespace handspun::gpusim
