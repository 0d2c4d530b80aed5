// JSON arrays, JSONL and tables, and the text in their records: any bytes are refused, or read within their bounds, and
// the records do not depend on the size of the blocks.
// sources: data/records/records.cpp data/records/json.cpp data/records/csv*.cpp data/records/record_text.cpp
// sources: data/records/conversation.cpp data/byte_stream.cpp data/encoding.cpp
// sources: tokenizer/split.cpp base/log.cpp base/text.cpp
// seeds: tests/fuzz/seeds/text.jsonl tests/fuzz/seeds/records.*
#include <cassert>

#include "base/error.h"
#include "data/records/conversation.h"
#include "data/records/csv.h"
#include "data/records/json.h"
#include "data/records/record_text.h"

namespace handspun {
namespace {

using Open = std::unique_ptr<RecordReader> (*)(std::unique_ptr<ByteStream>, const std::string&, const DataOptions&);

std::unique_ptr<RecordReader> open_table(std::unique_ptr<ByteStream> stream, const std::string& name,
                                         const DataOptions& options) {
  return open_csv(std::move(stream), name, options, Fields::text);
}

std::vector<std::string> texts_of(const std::string& bytes, Open open, const DataOptions& options,
                                  size_t block_bytes) try {
  const auto records = open(open_memory(bytes), "fuzz", options);
  TextReader reader(options, /*nested=*/true);
  std::vector<std::string> texts;
  for (RecordBlock block; records->read(block, block_bytes); block = {}) {
    for (const RecordBlock::Entry& entry : block.entries) {
      if (entry.is_bad) continue;
      const RecordText record = reader.read(block[entry]);
      assert(record.is_object || !record.problem.empty());
      // A row always becomes good JSON. Only a cell that should hold a conversation can be wrong.
      assert(open != open_table || record.problem.empty() || read_conversation(block[entry]).has_fields);
      if (record.problem.empty()) texts.push_back(record.text);
    }
  }
  return texts;
} catch (const InputError&) {
  return {"refused"};
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const std::string bytes(data, size);
  DataOptions options;
  if (size % 4 == 0) options.text_keys = {"text,meta.tags"};
  for (const Open open : {open_json_lines, open_json_values, open_table}) {
    assert(texts_of(bytes, open, options, 16) == texts_of(bytes, open, options, kBatchBytes));
  }
  return 0;
}

}  // namespace handspun
