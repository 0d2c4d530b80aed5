// --weights: the type in which a model that is not being trained holds its matrices. Each token that is written reads
// them all, so their size sets the speed.
#pragma once

#include "base/error.h"
#include "model/config.h"
#include "model/ops/device.h"
#include "train/settings/option.h"

namespace handspun {

// The name has no dashes in front.
inline Option weight_type_option(std::string& type) {
  return {.name = "weights",
          .target = &type,
          .help =
              "On the CPU, hold the matrices in this type (default: auto, as they are stored). "
              "int8 also rounds a new token's inputs to int16, unless --dtype is fp32",
          .choices = {"auto", "fp32", "bf16", "int8"}};
}

inline ModelConfig with_weight_type(ModelConfig config, const std::string& type, Device& device) {
  require(type != "int8" || device.ops().precision().narrow_weights,
          "--weights int8 is for --device cpu, but the device is {}. On a GPU, --dtype chooses the weights' type.",
          device.info().kind);
  for (const DType dtype : {DType::f32, DType::bf16, DType::i8}) {
    if (type == name_of(dtype)) config.stored_type = dtype;
  }
  return config;
}

}  // namespace handspun
