#include "train/run/devices.h"

#include <atomic>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/nvidia_driver.h"
#include "base/text.h"
#include "cpu/backend.h"
#include "cpu/reference/reference.h"
#include "train/run/ranks/communicators.h"
#ifdef HANDSPUN_HAS_CUDA
#include "cuda/backend.h"
#endif

namespace handspun {
namespace {

// Once, though a command may open several devices.
void warn_of_idle_card(const std::string& why) {
  static std::atomic<bool> warned = false;
  if (!warned.exchange(true)) log::warn("using the CPU and not the NVIDIA card, because {}", why);
}

// Null if --device is auto and there is no usable card.
std::unique_ptr<Device> open_cuda(const DeviceConfig& config, [[maybe_unused]] bool plan_only,
                                  [[maybe_unused]] int card) {
#ifdef HANDSPUN_HAS_CUDA
  const CudaSurvey survey = survey_cuda();
  if (survey.cards == 0 && config.kind == DeviceKind::automatic) {
    if (!survey.driver.empty() || find_nvidia_driver().has_card) warn_of_idle_card(survey.problem);
    return nullptr;
  }
  require(survey.cards > 0 || plan_only, "--device cuda found no usable GPU: {}", survey.problem);
  return make_cuda_device({.card = card,
                           .dtype = name_of(config.dtype),
                           .graphs = config.graphs,
                           .fusion = config.fusion,
                           .autotune = config.autotune,
                           .plan_only = plan_only});
#else
  require(config.kind == DeviceKind::automatic,
          "--device cuda needs a build with CUDA, and this one found no toolkit. Install it and "
          "run `cmake --preset release --fresh` and the build again, or use --device cpu.");
  if (find_nvidia_driver().has_card) {
    warn_of_idle_card("this build has no CUDA. tools/cuda-advice says what to install; then build again.");
  }
  return nullptr;
#endif
}

std::unique_ptr<Device> open_cpu(const DeviceConfig& config, const Placement& placement) {
  const int cores = placement.cores > 0 ? placement.cores : usable_cores();
  if (config.threads > cores) {
    log::warn("--threads is {}, but this {} may use only {} cores. That will be slower.", config.threads,
              placement.neighbours > 1 ? "rank" : "process", cores);
  }
  return make_cpu_device({.threads = config.threads > 0 ? static_cast<int>(config.threads) : cores,
                          .isa = config.isa,
                          .fusion = config.fusion,
                          .plain_gemm = config.plain_gemm,
                          .bf16 = config.dtype == ComputeDType::bf16 || config.dtype == ComputeDType::fp8,
                          .one_of_several = placement.cores > 0,
                          .fp8 = config.dtype == ComputeDType::fp8,
                          .int16 = config.dtype != ComputeDType::fp32});
}

std::string describe_driver(const std::string& newest_cuda) {
  const NvidiaDriver driver = find_nvidia_driver();
  std::vector<std::string> facts;
  if (!driver.version.empty()) facts.push_back("version " + driver.version);
  if (!newest_cuda.empty()) facts.push_back("runs CUDA up to " + newest_cuda);
  if (driver.in_wsl && driver.has_card) facts.emplace_back("lent by Windows to WSL");
  if (facts.empty()) return driver.has_card ? "none, though there is an NVIDIA card" : "none";
  return join(facts, ", ");
}

#ifdef HANDSPUN_HAS_CUDA
std::string describe_card(const CudaCard& card) {
  std::string text = fmt::format("{}, sm_{}, {} SMs, {} at {:.0f} GB/s (rated)", card.name, card.capability,
                                 card.multiprocessors, human_bytes(card.memory_bytes), card.bandwidth / 1e9);
  if (card.peak.flops > 0) text += fmt::format(", {:.1f} TFLOP/s ({})", card.peak.flops / 1e12, card.peak.source);
  return text;
}

std::vector<Finding> check_card(int index) {
  Finding finding{fmt::format("gpu {} self-check", index)};
  std::vector<std::string> used, unused;
  try {
    const auto device = make_cuda_device({.card = index});
    const std::vector<KernelCheck>& checks = self_check_of(*device);
    std::string failed;
    for (const KernelCheck& check : checks) {
      if (!check.passed) failed += fmt::format(" {} (off by {:.2g})", check.name, check.error);
      if (check.passed) used.push_back(check.name);
    }
    unused = unused_variants_of(*device);
    finding.fault = !failed.empty();
    finding.text = finding.fault ? "runs will use the plain kernels for" + failed
                                 : fmt::format("all {} tuned variants match their plain forms in {}", checks.size(),
                                               name_of(device->ops().precision().activations));
  } catch (const Error& error) {
    finding.text = error.what();
    finding.fault = true;
  }
  return {finding,
          {fmt::format("gpu {} uses", index), used.empty() ? "none" : join(used, " ")},
          {fmt::format("gpu {} may use", index), unused.empty() ? "none" : join(unused, " ")}};
}

std::vector<Finding> examine_cuda() {
  const CudaSurvey survey = survey_cuda();
  std::vector<Finding> findings = {
      {"cuda", fmt::format("runtime {}, cuBLASLt {}, kernels for {}", survey.runtime, survey.cublas, survey.targets)},
      {"driver", describe_driver(survey.driver)}};
  if (survey.cards == 0) findings.push_back({"gpu", "none usable: " + survey.problem});
  for (int i = 0; i < survey.cards; ++i) {
    const char* note = i < survey.matched ? "" : "; too slow for the others, so used only if --ranks asks for it";
    findings.push_back({fmt::format("gpu {}", i), describe_card(survey.found[i]) + note});
    for (Finding& finding : check_card(i)) findings.push_back(std::move(finding));
  }
  if (survey.cards > 0 && !survey.too_old.empty()) findings.push_back({"unused gpu", join(survey.too_old, " ")});
  return findings;
}
#else
std::vector<Finding> examine_cuda() {
  return {{"cuda", "not in this build. For an NVIDIA card, install the CUDA toolkit and run tools/build again."},
          {"driver", describe_driver("")}};
}
#endif

}  // namespace

std::vector<Finding> examine_devices() {
  std::string isas;
  for (const std::string& isa : usable_isas()) isas += (isas.empty() ? "" : ", ") + isa;
  std::vector<Finding> findings = {
      {"cpu", fmt::format("{}, {} usable cores; kernels: {}", processor_name(), usable_cores(), isas)},
      {"memory", human_bytes(available_host_bytes()) + " available"}};
  for (Finding& finding : examine_cuda()) findings.push_back(std::move(finding));
  try {
    const Mpirun mpirun = find_mpirun();
    findings.push_back({"mpi", fmt::format("{}; CPU ranks start through {}", mpirun.library_version, mpirun.path)});
  } catch (const InputError& absent) {
    findings.push_back({"mpi", absent.what()});
  }
  findings.push_back({"nccl", nccl_problem().empty() ? nccl_version() + " loads, for ranks on GPUs" : nccl_problem()});
  return findings;
}

std::unique_ptr<Device> open_device(const DeviceConfig& config, bool plan_only, const Placement& placement) {
  switch (config.kind) {
    case DeviceKind::reference:
      require(config.dtype == ComputeDType::automatic || config.dtype == ComputeDType::fp8,
              "--dtype is {}, but --device reference always computes in fp64. Leave it out.", name_of(config.dtype));
      return std::make_unique<ReferenceDevice>(/*fp8=*/config.dtype == ComputeDType::fp8);
    case DeviceKind::cuda:
    case DeviceKind::automatic:
      if (std::unique_ptr<Device> gpu = open_cuda(config, plan_only, placement.card)) return gpu;
      break;
    case DeviceKind::cpu: break;
  }
  return open_cpu(config, placement);
}

std::unique_ptr<Device> open_device_for_inference(const DeviceConfig& config) {
  require(config.dtype != ComputeDType::fp8,
          "--dtype fp8 is for training. Leave it out: a model that was trained in fp8 is stored like any other.");
  return open_device(config);
}

std::unique_ptr<Device> open_device_for_writing(DeviceConfig config) {
  const bool slow_at_bf16 = config.kind != DeviceKind::reference && !has_fast_bf16(config.isa);
  if (config.dtype == ComputeDType::bf16 && slow_at_bf16 && count_gpus(config) == 0) {
    config.dtype = ComputeDType::automatic;
  }
  return open_device_for_inference(config);
}

const char* arithmetic_of(Device& device) {
  if (device.info().trains_in_fp8) return name_of(DType::fp8);
  return name_of(device.info().bf16_products ? DType::bf16 : device.ops().precision().activations);
}

std::string describe(Device& device) {
  const DeviceInfo info = device.info();
  return fmt::format("{}, {}: {}", info.kind, arithmetic_of(device), info.description);
}

int count_gpus([[maybe_unused]] const DeviceConfig& config) {
#ifdef HANDSPUN_HAS_CUDA
  if (config.kind == DeviceKind::automatic || config.kind == DeviceKind::cuda) return survey_cuda().cards;
#endif
  return 0;
}

int count_gpus_worth_using(const DeviceConfig& config) {
  if (count_gpus(config) == 0) return 0;
#ifdef HANDSPUN_HAS_CUDA
  const CudaSurvey survey = survey_cuda();
  for (const std::string& why : survey.too_old) log::info("one GPU is left out: {}", why);
  for (int i = survey.matched; i < survey.cards; ++i) {
    log::info("one GPU is left out: the {} would hold the {} back.", survey.found[i].name, survey.found[0].name);
  }
  return survey.matched;
#else
  return 0;
#endif
}

std::string cpu_isa(const DeviceConfig& config) { return config.isa == "auto" ? usable_isas()[0] : config.isa; }

void require_gpus_for_ranks(const DeviceConfig& config, int ranks) {
  const int gpus = count_gpus(config);
  if (gpus == 0) open_cuda(config, /*plan_only=*/false, /*card=*/0);  // it says why there is none
  require(ranks <= gpus, "--ranks is {}, but each needs a GPU, and this machine has {}. Lower it, or use --device cpu.",
          ranks, gpus);
  require(nccl_problem().empty(), "ranks cannot use GPUs, because {}", nccl_problem());
}

}  // namespace handspun
