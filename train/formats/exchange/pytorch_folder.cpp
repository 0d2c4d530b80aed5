#include "train/formats/exchange/pytorch_folder.h"

#include <algorithm>

#include "base/error.h"
#include "model/ops/bf16.h"
#include "train/formats/exchange/huggingface_tokenizer.h"
#include "train/formats/exchange/their_tensors.h"
#include "train/formats/exchange/weight_files.h"
#include "train/formats/json_file.h"

namespace handspun {
namespace {

// Null if the folder has none.
const char* config_file_in(const fs::path& folder) {
  for (const Arch arch : all_architectures()) {
    const char* name = tensor_map(arch).config_file;
    if (fs::exists(folder / name)) return name;
  }
  return nullptr;
}

std::vector<int64_t> pytorch_shape(const TheirTensor& tensor) {
  switch (tensor.layout) {
    case Layout::vector: return {tensor.cols};
    case Layout::transposed: return {tensor.cols, tensor.rows};
    case Layout::matrix:
    case Layout::per_token:
    case Layout::per_position: break;
  }
  return {tensor.rows, tensor.cols};
}

// Row r of `matrix` (rows, cols) becomes column r of `result`, whose rows are `stride` apart. It goes by squares that
// are a cache line wide, so that both sides use whole lines.
void transpose(const float* matrix, int64_t rows, int64_t cols, float* result, int64_t stride) {
  constexpr int64_t kSide = 16;
#pragma omp parallel for if (rows * cols > 100000)
  for (int64_t first_col = 0; first_col < cols; first_col += kSide) {
    const int64_t width = std::min(kSide, cols - first_col);
    for (int64_t first_row = 0; first_row < rows; first_row += kSide) {
      const int64_t height = std::min(kSide, rows - first_row);
      const float* from = matrix + first_row * cols + first_col;
      float* to = result + first_col * stride + first_row;
      // A square's rows would evict each other if they are a multiple of 4 kB apart, so it is gathered first.
      float square[kSide][kSide];
      for (int64_t r = 0; r < height; ++r) {
        for (int64_t c = 0; c < width; ++c) square[c][r] = from[r * cols + c];
      }
      for (int64_t c = 0; c < width; ++c) std::copy_n(square[c], height, to + c * stride);
    }
  }
}

std::vector<float> transposed(const std::vector<float>& matrix, int64_t rows, int64_t cols) {
  std::vector<float> result(matrix.size());
  transpose(matrix.data(), rows, cols, result.data(), /*stride=*/rows);
  return result;
}

// A piece at a time: a second whole matrix would take fresh pages, which cost more than the copying does.
void read_transposed(const WeightFiles& files, const TheirTensor& tensor, std::span<float> ours) {
  std::vector<float> widened;
  files.stream(tensor.pytorch, tensor.cols, tensor.rows, [&](const StoredRows& piece) {
    const auto* theirs = reinterpret_cast<const float*>(piece.bytes.data());
    if (piece.dtype != DType::f32) {
      widened.resize(piece.rows * tensor.rows);
      piece.widen(widened);
      theirs = widened.data();
    }
    transpose(theirs, piece.rows, tensor.rows, &ours[piece.first_row], /*stride=*/tensor.cols);
  });
}

bool is_zero(const WeightFiles& files, const std::string& name, int64_t count) {
  std::vector<float> values(count);
  files.read(name, 0, values);
  return values == std::vector<float>(count);
}

// A vector may be put together from several of theirs, and a transposed matrix has no rows of ours until it is whole.
bool comes_in_rows(const TheirTensor& tensor) {
  return tensor.layout != Layout::vector && tensor.layout != Layout::transposed;
}

void stream_parameter(const WeightFiles& files, const std::vector<TheirTensor>& tensors, const ParameterSpec& spec,
                      const RowVisitor& visit) {
  std::vector<float> whole;
  for (const TheirTensor& tensor : tensors) {
    if (tensor.ours.name != spec.name) continue;
    if (comes_in_rows(tensor)) {
      files.stream(tensor.pytorch, tensor.rows, tensor.cols, [&](StoredRows piece) {
        piece.first_row += tensor.first_row;
        visit(piece);
      });
    } else {
      whole.resize(spec.count());
      const std::span<float> part = std::span(whole).subspan(tensor.first(), tensor.count());
      if (tensor.layout == Layout::transposed) {
        read_transposed(files, tensor, part);
      } else {
        files.read(tensor.pytorch, 0, part);
      }
    }
  }
  if (!whole.empty()) visit(StoredRows::of(whole, spec));
}

// A piece at a time, since an embedding may be the largest part of a model.
bool holds_the_same(const WeightFiles& files, const TheirTensor& tensor, const std::string& other) {
  bool same = true;
  std::vector<float> values, others;
  files.stream(tensor.pytorch, tensor.rows, tensor.cols, [&](const StoredRows& piece) {
    values.resize(piece.rows * tensor.cols);
    others.resize(values.size());
    piece.widen(values);
    files.read(other, piece.first_row * tensor.cols, others);
    same = same && values == others;
  });
  return same;
}

// A file may hold a tied matrix under either of its names, or both. `embedding` gets a name that the file has.
void resolve_tied_head(WeightFiles& files, TheirTensor& embedding, const std::string& name) {
  if (!files.has(name)) return;
  TheirTensor head = embedding;
  head.pytorch = name;
  if (!files.has(embedding.pytorch)) {
    embedding = head;
    return;
  }
  files.expect(embedding.pytorch, pytorch_shape(embedding));
  files.expect(head.pytorch, pytorch_shape(head));
  require(holds_the_same(files, embedding, head.pytorch),
          "'{}' in {} differs from '{}', but this model uses one matrix for both.", head.pytorch,
          files.folder().string(), embedding.pytorch);
}

// Refuses a tensor that is missing, misshapen or unknown.
void check_tensors(WeightFiles& files, const std::vector<TheirTensor>& tensors, const ModelConfig& config) {
  const TensorMap map = tensor_map(config.arch);
  for (const TheirTensor& tensor : tensors) {
    const std::vector<int64_t> padded = {config.padded_vocab(), tensor.cols};
    const bool is_padded =
        map.pads_vocabulary && tensor.layout == Layout::per_token && files.shape(tensor.pytorch) == padded;
    files.expect(tensor.pytorch, is_padded ? padded : pytorch_shape(tensor));
  }
  for (int64_t block = 0; block < config.layers; ++block) {
    for (const char* name : map.ignored) files.ignore(with_block(name, std::to_string(block)));
  }
  for (const std::string& name : zero_biases(config)) {
    files.expect(name, {config.width});
    require(is_zero(files, name, config.width), "tensor '{}' in {} is not zero, but handspun's {} has no such bias.",
            name, files.folder().string(), name_of(config.arch));
  }
  files.refuse_others();
}

bool has_nonzero_bias(const WeightFiles& files, const std::vector<TheirTensor>& tensors) {
  for (const TheirTensor& tensor : tensors) {
    if (!tensor.ours.name.ends_with(".bias")) continue;
    if (!is_zero(files, tensor.pytorch, tensor.count())) return true;
  }
  return false;
}

bool has_bf16_matrices(const WeightFiles& files, const std::vector<TheirTensor>& tensors) {
  return std::ranges::all_of(tensors, [&](const TheirTensor& tensor) {
    return tensor.layout == Layout::vector || files.is_bf16(tensor.pytorch);
  });
}

struct TypeNames {
  const char* in_safetensors;
  const char* in_config;
};

TypeNames names_of(DType dtype) {
  switch (dtype) {
    case DType::f32: return {"F32", "float32"};
    case DType::bf16: return {"BF16", "bfloat16"};
    case DType::f64:
    case DType::fp8:
    case DType::i8:
    case DType::i32: break;
  }
  fail("a folder cannot be written in {}. This is a bug in handspun.", name_of(dtype));
}

void write_weights(const StoredModel& model, DType dtype, const fs::path& file) {
  const std::string prefix = tensor_map(model.config.arch).export_prefix;
  const char* type = names_of(dtype).in_safetensors;
  const std::vector<TheirTensor> tensors = their_tensors(model.config);
  std::vector<TensorHeader> headers;
  headers.reserve(tensors.size());
  for (const TheirTensor& tensor : tensors) headers.push_back({prefix + tensor.pytorch, type, pytorch_shape(tensor)});
  for (const std::string& name : zero_biases(model.config))
    headers.push_back({prefix + name, type, {model.config.width}});

  const auto values_at = [&](size_t i) {
    if (i >= tensors.size()) return std::vector<float>(model.config.width);
    const TheirTensor& tensor = tensors[i];
    if (tensor.layout == Layout::transposed) return transposed(values_of(tensor, model), tensor.rows, tensor.cols);
    return values_of(tensor, model);
  };
  write_safetensors(file, headers, {{"format", "pt"}}, [&](size_t i, const ByteSink& write) {
    const std::vector<float> values = values_at(i);
    if (dtype == DType::f32) return write(bytes_of(std::span(values)));
    const std::vector<Bf16> rounded(values.begin(), values.end());
    write(bytes_of(std::span(rounded)));
  });
}

}  // namespace

bool is_pytorch_folder(const fs::path& folder) { return config_file_in(folder) != nullptr; }

// Of the architectures that use this config file, model_type picks one. A file that has none is of the first.
ModelConfig read_pytorch_config(const fs::path& folder) {
  const char* name = config_file_in(folder);
  require(name != nullptr, "{} has no {}.", folder.string(), kHuggingFaceConfigFile);
  const Json fields = read_json_file(folder / name);
  const Json type = fields["model_type"];
  std::vector<JsonOutput> supported;
  for (const Arch arch : all_architectures()) {
    const TensorMap map = tensor_map(arch);
    if (std::string_view(map.config_file) != name) continue;
    if (map.model_types.empty() || !type.exists()) return map.read_config(fields);
    for (const char* model_type : map.model_types) {
      if (type.copy() == model_type) return map.read_config(fields);
      supported.emplace_back(model_type);
    }
  }
  type.refuse_as_unsupported(supported);
}

StoredModel read_pytorch_folder(const fs::path& folder) {
  ModelConfig config = read_pytorch_config(folder);
  const auto files = std::make_shared<WeightFiles>(folder);
  std::vector<TheirTensor> tensors = their_tensors(config);
  const TensorMap map = tensor_map(config.arch);
  const bool tied = map.tied_head != nullptr && !config.untied;
  for (TheirTensor& tensor : tensors) {
    if (tied && tensor.ours.name == "tokens") resolve_tied_head(*files, tensor, map.tied_head);
  }
  check_tensors(*files, tensors, config);
  // Another program that trains our export of a model without biases moves its zeros, and keeps our config.
  if (map.always_has_biases && !config.bias) config.bias = has_nonzero_bias(*files, tensors);
  if (has_bf16_matrices(*files, tensors)) config.stored_type = DType::bf16;

  const auto stream = [files, tensors](const ParameterSpec& spec, const RowVisitor& visit) {
    stream_parameter(*files, tensors, spec, visit);
  };
  return {.folder = folder, .config = config, .tokenizer = tokenizer_in(folder), .stream = stream};
}

void write_huggingface_folder(const StoredModel& model, DType dtype, const fs::path& folder) {
  JsonOutput fields = tensor_map(model.config.arch).write_config(model.config);
  fields.add("torch_dtype", names_of(dtype).in_config);
  write_weights(model, dtype, folder / "model.safetensors");

  if (model.tokenizer) write_huggingface_tokenizer(*model.tokenizer, model.config.context, folder);
  add_token_ids(fields, model.tokenizer.get());
  // Last, so that a folder left by a crash is not taken for a model.
  write_file(folder / kHuggingFaceConfigFile, fields.indented());
}

}  // namespace handspun
