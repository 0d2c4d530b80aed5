#include "cpu/backend.h"

#include <sched.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/machine.h"
#include "base/stopwatch.h"
#include "cpu/backend_amx.h"
#include "cpu/backend_ops.h"
#include "cpu/host_device.h"

namespace handspun {
namespace {

constexpr int kMaxThreads = 1024;

// A micro-batch's rows pay for packing the weights. Threads that split the rows each pack them again, so need more.
constexpr int64_t kTokensForOneThread = 1024;
constexpr int64_t kTokensForATeam = 4096;

struct Isa {
  const char* name;
  const Kernels* kernels;
};

// These checks include the operating system's support for the registers.
std::vector<Isa> usable() {
  std::vector<Isa> isas;
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
  if (has_avx2 && has_avx512) isas.push_back({"avx512", &avx512::kKernels});
  if (has_avx2) isas.push_back({"avx2", &avx2::kKernels});
#endif
  isas.push_back({"portable", &portable::kKernels});
  return isas;
}

Isa choose_isa(const std::string& name) {
  std::string names = "auto";
  for (const Isa& isa : usable()) {
    if (name == "auto" || name == isa.name) return isa;
    names += std::string(", ") + isa.name;
  }
  refuse("this processor cannot run --isa {}. Choose one of: {}.", name, names);
}

bool has_bf16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// The build's table, in which gemm_amx and gemv_int16 are set only if they are to be used.
Kernels kernels_for(const Isa& isa, const CpuOptions& options) {
  Kernels kernels = *isa.kernels;
  if (options.amx_stand_in) {
    kernels.gemm_amx = kernels.gemm_amx_stand_in;
  } else if (options.bf16 && can_use_amx(kernels)) {
    kernels.peak_flops_bf16 = kernels.peak_flops_amx;
  } else {
    kernels.gemm_amx = nullptr;
  }
  if (!options.int16) kernels.gemv_int16 = nullptr;
  return kernels;
}

std::unique_ptr<CpuOps> make_ops(Memory& memory, const Kernels& kernels, Team& team, const CpuOptions& options) {
  if (options.plain_gemm) return std::make_unique<PlainGemmOps>(memory, kernels, team, options.bf16);
  if (options.fusion) return std::make_unique<FusedCpuOps>(memory, kernels, team, options.bf16);
  return std::make_unique<CpuOps>(memory, kernels, team, options.bf16);
}

class CpuDevice final : public HostDevice {
 public:
  CpuDevice(Isa isa, int threads, const CpuOptions& options)
      : isa_name_(isa.name),
        kernels_(kernels_for(isa, options)),
        bf16_(options.bf16),
        fp8_(options.fp8),
        micro_batch_tokens_(options.one_of_several && threads == 1 ? kTokensForOneThread : kTokensForATeam),
        team_(threads, options.rehearsal),
        ops_(make_ops(memory_, kernels_, team_, options)) {}

  Ops& ops() override { return *ops_; }

  DeviceInfo info() const override {
    const int threads = team_.size();
    return {.kind = "cpu",
            .description = fmt::format("{}, {} thread{}, {}{}", processor_name(), threads, threads == 1 ? "" : "s",
                                       isa_name_, kernels_.gemm_amx ? " with AMX" : ""),
            .micro_batch_tokens = micro_batch_tokens_,
            .overhead_bytes = ops_->workspace_bytes(),
            .bf16_products = bf16_,
            .trains_in_fp8 = fp8_};
  }

  void burst(const std::function<void()>& work) override { team_.stand_by(work); }

  // The best of many short rounds, since anything else that the machine does can only slow one down. New threads can
  // share a core for a while, so it goes on for longer until each has been seen on its own.
  Peak peak() override {
    constexpr int64_t kRoundsPerTask = 2048;
    const int64_t tasks = 256 * team_.size();  // about 2 ms in all, which fits in one time slice
    const int cores_wanted = std::min(team_.size(), usable_cores());
    const auto kernel = bf16_ ? kernels_.peak_flops_bf16 : kernels_.peak_flops;
    double best = 0;
    team_.stand_by([&] {
      const Stopwatch total;
      double seconds_allowed = 1;
      while (total.seconds() < seconds_allowed || best == 0) {
        std::vector<int> core_of_thread(team_.size(), -1);
        double flops = 0;
        const Stopwatch round;
        team_.run(tasks, [&](int64_t task, int thread) {
          const double task_flops = kernel(kRoundsPerTask);
          if (task == 0) flops = task_flops * tasks;
          core_of_thread[thread] = sched_getcpu();
        });
        best = std::max(best, flops / round.seconds());
        std::set<int> cores(core_of_thread.begin(), core_of_thread.end());
        cores.erase(-1);
        if (std::ssize(cores) >= cores_wanted) seconds_allowed = 0.15;
      }
    });
    return {best, bf16_ ? "measured bf16 dot-product peak" : "measured fp32 FMA peak"};
  }

 private:
  const char* isa_name_;
  Kernels kernels_;
  bool bf16_, fp8_;
  int64_t micro_batch_tokens_;
  Team team_;
  std::unique_ptr<CpuOps> ops_;
};

}  // namespace

std::unique_ptr<Device> make_cpu_device(const CpuOptions& options) {
  require(options.threads >= 0 && options.threads <= kMaxThreads,
          "--threads is {}, but must be from 1 to {}, or 0 for every usable core.", options.threads, kMaxThreads);
  const int threads = options.threads > 0 ? options.threads : usable_cores();
  const bool imitates = options.isa == "avx2" || options.isa == "portable";
  require(!options.bf16 || imitates || has_bf16(),
          "--dtype {} needs AVX-512 BF16 (AMD since Zen 4, Xeon since Sapphire Rapids), which this processor lacks. "
          "Leave it out, or add --isa {} to imitate its rounding, which gains no speed.",
          options.fp8 ? "fp8" : "bf16", usable().size() > 1 ? "avx2" : "portable");
  return std::make_unique<CpuDevice>(choose_isa(options.isa), threads, options);
}

bool has_fast_bf16(const std::string& isa) { return (isa == "auto" || isa == "avx512") && has_bf16(); }

std::vector<std::string> usable_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : usable()) names.emplace_back(isa.name);
  return names;
}

}  // namespace handspun
