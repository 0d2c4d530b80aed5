// The tuned CPU backend: fp32 kernels for the processor's widest vectors, on all cores. docs/cpu.md explains it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cpu/team.h"
#include "model/ops/device.h"

namespace handspun {

struct CpuOptions {
  int threads = 0;              // 0 for usable_cores(). Results have the same bits for any number
  std::string isa = "auto";     // avx512, avx2 or portable; auto for the first that the processor has
  bool fusion = true;           // if false, the fused ops run their definitions
  bool plain_gemm = false;      // no fusion, and each GEMM is three loops: the lowest rungs of the ladder
  bool bf16 = false;            // GEMMs round their operands; an ISA other than avx512 imitates that
  bool one_of_several = false;  // ranks, each of which has its own activations
  bool fp8 = false;             // training imitates fp8's rounding in the blocks' linear layers
  bool int16 = false;           // a GEMV with int8 weights rounds its inputs, and multiplies integers

  // For tests and benchmarks.
  bool amx_stand_in = false;                       // with bf16: the AMX kernel, on plain C++. Not in the avx2 build
  std::vector<PieceSeconds>* rehearsal = nullptr;  // see Team
};

std::unique_ptr<Device> make_cpu_device(const CpuOptions& options);

// Whether bf16 products with this --isa are the processor's own, and not imitated or refused.
bool has_fast_bf16(const std::string& isa);

// The instruction sets that this processor can run, fastest first.
std::vector<std::string> usable_isas();

}  // namespace handspun
