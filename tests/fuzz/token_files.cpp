// Shards, other tools' token files and prepared.json: any bytes are refused, or read within their bounds.
// sources: data/shard.cpp data/token_file.cpp data/prepared.cpp data/warnings.cpp data/truncation.cpp
// sources: tokenizer/*.cpp tokenizer/jinja/*.cpp base/*.cpp
// seeds: tests/fixtures/prepared-v1/*.tokens tests/fixtures/prepared-v*/prepared.json
#include <algorithm>
#include <cassert>
#include <cstring>

#include "base/error.h"
#include "base/hash.h"
#include "data/prepared.h"

namespace handspun {
namespace {

void read_all(const std::string& bytes, int width) try {
  constexpr int32_t kVocabSize = 1000;
  const TokenFile file("fuzz", bytes, width);
  file.fingerprint();
  std::vector<int32_t> ids(file.size());
  file.read(0, ids);
  file.check_ids_below(kVocabSize, 0, file.size());
  assert(std::ranges::all_of(ids, [](int32_t id) { return id >= 0 && id < kVocabSize; }));
} catch (const InputError&) {
}

// A fuzzer cannot guess a checksum, so this gives a shard of one block the right ones, to reach the checks behind them.
std::string with_checksums(std::string shard) {
  const auto store = [&](size_t at, size_t first, size_t count) {
    const uint64_t checksum = hash_bytes(std::string_view(shard).substr(first, count));
    std::memcpy(&shard[at], &checksum, sizeof checksum);
  };
  const size_t table = shard.size() - sizeof(uint64_t);
  store(table, sizeof(ShardHeader), table - sizeof(ShardHeader));
  store(offsetof(ShardHeader, checksum), table, sizeof(uint64_t));
  store(offsetof(ShardHeader, header_checksum), 0, offsetof(ShardHeader, header_checksum));
  return shard;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) try {
  const std::string bytes(data, size);
  read_all(bytes, size % 8 == 0 ? 32 : 16);
  if (has_64_bit_ids(bytes) || size % 16 == 0) read_all(bytes, 64);
  if (size >= sizeof(ShardHeader) + sizeof(uint64_t)) read_all(with_checksums(bytes), 16);
  // Nor would it soon get past the zeros that fill the headers of llm.c and llmq, or guess NumPy's dictionary.
  if (size >= 32) read_all(std::string(bytes).insert(32, 1024 - 32, '\0'), 16);
  read_all(std::string("\x93NUMPY\1\0\x24\0'descr': '<u2', 'shape': (", 36) + bytes, 16);
  ShardList::parse(bytes, "fuzz");
  return 0;
} catch (const InputError&) {
  return 0;
}

}  // namespace handspun
