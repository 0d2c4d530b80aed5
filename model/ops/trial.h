// The harness that compares two forms of an op: each runs the same case in a Trial, and their records are compared.
// The tests' op suite compares a backend with the reference by it, and the CUDA self-check tuned kernels with plain.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "model/ops/device.h"

namespace handspun::trial {

// Every activation, so that no check leaves one out.
constexpr Activation kActivations[] = {Activation::gelu, Activation::exact_gelu, Activation::relu_squared};

// How far a result may lie from the reference's, as a share of its size plus the RMS of its neighbours.
// Storing a value errs by u = 2^-24 in fp32 and 2^-8 in bf16. All arithmetic is fp32: a formula with an exp or a root
// gets 16 u, and the errors of a sum's terms add like a random walk, of which four deviations are allowed.
struct Tolerance {
  int64_t terms = 1;    // in the longest sum
  int roundings = 0;    // of intermediate results to the activations' type
  double exponent = 0;  // the largest argument of an exp, whose absolute error becomes the result's relative one
  double gain = 1;      // how much the op magnifies all these errors
  double floor = 0;     // the size of the terms, where they cancel to something far smaller
};

// The random number that is drawn for each element.
enum class Noise : uint8_t {
  normal,   // mean 0 and variance 1
  uniform,  // in [0, 1), which is much quicker to draw
};

// An element's first value, from its place and its random number.
using Values = std::function<double(int64_t row, int64_t col, double noise)>;
Values normal(double spread = 1, double mean = 0);  // for Noise::normal
Values uniform(double low, double high);            // for Noise::uniform
Values constant(double value);

// How a tensor lies in its allocation. The gaps hold NaN, which must not be read or overwritten.
enum class Layout : uint8_t { dense, strided, misaligned };

// One run of a case by one set of ops. It makes the case's tensors, with the same values in every run.
class Trial {
 public:
  struct Record {
    std::string name;
    DType dtype;  // on the backend
    Out whole;    // with the gaps
    Tolerance tolerance;
    enum { exact, close, ignored } compare;
    std::vector<double> values;  // of `whole`, after the run
  };

  // `device` carries values to and from the memory of `ops`.
  Trial(Device& device, Ops& ops, Precision precision, Layout layout, Noise noise)
      : ops(ops), act(precision.activations), full(precision.full), layout(layout), device_(device), noise_(noise) {}
  Trial(Device& device, Precision precision, Layout layout)
      : Trial(device, device.ops(), precision, layout, Noise::normal) {}

  Out input(int64_t rows, int64_t cols, DType dtype, const Values& values = normal());  // must stay as it is
  Out output(std::string name, int64_t rows, int64_t cols, DType dtype, Tolerance tolerance = {});  // starts as NaN
  Out updated(std::string name, int64_t rows, int64_t cols, DType dtype, Tolerance tolerance = {},
              const Values& values = normal());
  Out unchecked(int64_t rows, int64_t cols, DType dtype, const Values& values = normal());
  Out ids(const std::vector<int32_t>& values);
  Out random_ids(int64_t count, int64_t limit);

  // Returns what `make` does, whose tensors are contiguous whatever the layout.
  template <class Make>
  auto contiguous(Make make) {
    const Layout usual = std::exchange(layout, Layout::dense);
    const auto result = make();
    layout = usual;
    return result;
  }

  bool on_reference() const { return ops.precision().full == DType::f64; }

  // Ends the trial. There is a record for each tensor, in the order of their making.
  std::vector<Record> download();

  Ops& ops;
  const DType act, full;  // the backend's types. The reference gets values rounded to them, in fp64
  Layout layout;

 private:
  Out add(Record record, int64_t rows, int64_t cols, const Values& values);

  Device& device_;
  Noise noise_;
  std::vector<Record> records_;
};

// The element in which two records of a tensor differ most.
struct Difference {
  int64_t row = 0, col = 0;
  double expected = 0, actual = 0;
  double size = 0;  // in units of that element; infinite if only one of the two is a NaN
};

// `units` has a yardstick for each element of `expected`.
Difference largest_difference(const Trial::Record& expected, const Trial::Record& actual,
                              std::span<const double> units);

// For each element, the error that the record's tolerance allows a backend with these activations.
std::vector<double> allowed_errors(const Trial::Record& expected, DType activations);

// The largest relative error of storing a value in this type.
double roundoff(DType dtype);

}  // namespace handspun::trial
