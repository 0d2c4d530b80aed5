// Choosing a backend. This is the only place that names one.
#pragma once

#include "model/ops/device.h"
#include "train/run/ranks/host.h"
#include "train/settings/device_config.h"

namespace handspun {

// With `plan_only`, CUDA needs no card, and only dry runs work.
std::unique_ptr<Device> open_device(const DeviceConfig& config, bool plan_only = false,
                                    const Placement& placement = {});

// For a model that only scores or writes text.
std::unique_ptr<Device> open_device_for_inference(const DeviceConfig& config);

// For writing text, where bf16 is above all the weights' type: a CPU that is slow at bf16 products multiplies as under
// --dtype auto.
std::unique_ptr<Device> open_device_for_writing(DeviceConfig config);

// The type in which it multiplies matrices.
const char* arithmetic_of(Device& device);

// "cpu, fp32: ..."
std::string describe(Device& device);

// One line of `handspun doctor`. Something that is merely absent is not a fault.
struct Finding {
  std::string topic, text;
  bool fault = false;
};

// What this build and machine offer. It runs the self-check on every card.
std::vector<Finding> examine_devices();

// The GPUs that it would run on; 0 for the CPU.
int count_gpus(const DeviceConfig& config);

// Of those, the ones that keep up with the fastest. They come first. It says which cards are left out.
int count_gpus_worth_using(const DeviceConfig& config);

// The instruction set that it would use on this processor.
std::string cpu_isa(const DeviceConfig& config);

// Refuses if this build or machine cannot give each rank a GPU, and says what it lacks.
void require_gpus_for_ranks(const DeviceConfig& config, int ranks);

}  // namespace handspun
