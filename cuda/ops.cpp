// What all of CudaOps' methods share. ops.h says where each op is.
#include "cuda/ops.h"

#if __has_include(<nvtx3/nvToolsExt.h>)  // some distributions package it apart from the toolkit
#include <nvtx3/nvToolsExt.h>
#endif

#include "base/error.h"
#include "cuda/engine.h"

namespace handspun::cuda {

// Each chunk of the head reads and rewrites all of dw, which thousands of rows hide behind their arithmetic.
constexpr Chunks kChunks{.head_rows = 4096, .muon_matrices = 16};

CudaOps::CudaOps(Memory& memory, DType activations, Engine* engine, Variants variants)
    : DefaultOps(memory, {.activations = activations, .full = DType::f32}, kChunks),
      variants(std::move(variants)),
      engine_(engine) {}

CudaOps::~CudaOps() = default;

Engine& CudaOps::engine() const {
  if (engine_ == nullptr) fail("an op was run on a device that can only plan. This is a bug in handspun.");
  return *engine_;
}

cudaStream_t stream_of(const GemmStream& on) { return on.stream.get(); }
cudaStream_t CudaOps::stream() const { return stream_of(engine().main); }

// A launch returns no status. If it was refused, the runtime keeps the reason until it is asked.
void CudaOps::check_launch(const char* name) {
  const cudaError_t status = cudaGetLastError();
  if (status != cudaSuccess) check(status, fmt::format("launching {}", name).c_str());
}

#ifdef NVTX_VERSION
CudaOps::ProfilerRange::ProfilerRange(const char* name) { nvtxRangePushA(name); }
CudaOps::ProfilerRange::~ProfilerRange() { nvtxRangePop(); }
#else
CudaOps::ProfilerRange::ProfilerRange(const char* /*name*/) {}
CudaOps::ProfilerRange::~ProfilerRange() = default;
#endif

}  // namespace handspun::cuda
