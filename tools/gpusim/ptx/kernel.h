// A kernel decoded for the interpreter: calls are inlined, and every operand is a register.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "tools/gpusim/base/numbers.h"
#include "tools/gpusim/ptx/module.h"

namespace handspun::gpusim {

struct Warp;
struct Instruction;

constexpr int kLanes = 32;
using Mask = u32;  // a bit per lane
constexpr Mask kAllLanes = ~Mask{0};

// Carries out one instruction for the lanes in the mask.
using Handler = void (*)(Warp&, const Instruction&, Mask);

// What an instruction waits for, if other warps must do something first.
struct Wait {
  bool (*is_over)(Warp&, const Instruction&, Mask);
  std::string (*describe)(Warp&, const Instruction&, Mask);  // for the report of a deadlock
  bool times_out = false;
};

enum class Flow : u8 {
  kNext,
  kBranch,
  kExit,
  kBarrier,    // waits for the block
  kMembers,    // waits for the lanes that its last operand names
  kWholeWarp,  // waits for all 32 lanes
  kLiveLanes,  // waits for all lanes that have not exited
  kWait,       // waits as Instruction::wait says
};

// A generic address shows its space in its top byte. Global and constant addresses are generic as they are.
enum class Space : u8 { kGeneric, kGlobal, kShared = 0x51, kLocal, kParameter };

struct Instruction {
  Handler run = nullptr;
  const Wait* wait = nullptr;
  Flow flow = Flow::kNext;
  bool guard_negated = false, flush = false, saturate = false, ordered = false;  // .ftz, .sat; .volatile and the like
  bool is_volatile = false, copies_register = false, multicast = false;
  Rounding rounding = kNearest;
  Space space = Space::kGeneric;
  u8 operands = 0, results = 0;  // the results come first
  u8 size = 0, count = 0;        // of an access: bytes in an element, and elements
  u8 mode = 0;                   // the handler's own
  u32 guard = 0;                 // a predicate register, or 0
  u32 line = 0;                  // in Kernel::lines
  std::array<u32, 14> r{};       // the operands as written, with lists flattened
  u64 offset = 0;                // added to the address; or a branch's target
  u64 extra = 0;                 // the handler's own
  Token word;                    // as written, such as `ld.global.v4.f32`
};

// Registers that every kernel has. Writes to `_` go to kSink; x, y and z follow each other.
enum FixedRegister : u32 {
  kSink,
  kCarry,
  kThreadIndex,
  kBlockSize = kThreadIndex + 3,
  kBlockIndex = kBlockSize + 3,
  kGridSize = kBlockIndex + 3,
  kIndexInCluster = kGridSize + 3,
  kClusterSize = kIndexInCluster + 3,
  kClusterIndex = kClusterSize + 3,
  kClustersInGrid = kClusterIndex + 3,
  kRankInCluster = kClustersInGrid + 3,
  kBlocksInCluster,
  kLaneIndex,
  kWarpIndex,
  kDynamicSharedSize,
  kLaneMasks,  // eq, lt, le, gt, ge
  kFixedRegisters = kLaneMasks + 5
};

// Shared array i has addresses from (i + 1) << kSharedArrayShift, plus its offset in the block's memory. So an overrun
// does not reach the next array, yet banks and alignment are as on a card. Array 0 is the dynamic one.
constexpr int kSharedArrayShift = 20;

// wgmma's descriptors have room for only 18 bits of an address. So a kernel with wgmma has the card's own addresses:
// its arrays follow each other, after the bytes that the driver keeps.
constexpr u32 kReservedSharedBytes = 1024;

// In a cluster, the top bits of a shared address are its block's rank, plus 1. As on a card, that goes for the thread's
// own block too, so they must be masked out of a wgmma's descriptor. With none, an address is in the own block.
constexpr int kRankShift = 28;

struct Extent {
  u32 offset, size;
};

struct Kernel {
  std::string name;  // demangled
  std::vector<Instruction> code;
  std::vector<u32> long_operands;  // those of each wgmma, from its Instruction::offset on
  std::vector<std::string> lines;
  u32 registers = kFixedRegisters;
  std::vector<std::pair<u32, u64>> constants;  // register, value
  std::vector<Extent> parameters, shared_arrays;
  std::vector<u32> shared_addresses;  // a register for each shared array
  u32 parameter_bytes = 0, static_shared_bytes = 0, local_bytes = 0;
  u64 max_threads = 0, min_blocks = 1;
  std::array<u32, 3> cluster;
  bool has_fence = false, has_compare_and_swap = false;
  bool has_clocks = false;    // its warps wait for each other in part, or for work in the background
  bool has_products = false;  // wgmma
};

// Faults, listing every instruction that is not simulated.
Kernel decode_kernel(Module& module, Token name, int device);

}  // namespace handspun::gpusim
