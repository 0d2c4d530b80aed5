// Chat templates, which come with downloaded models: any bytes are refused, or write the same text each time.
// sources: tokenizer/jinja/*.cpp tokenizer/split.cpp base/text.cpp
// seeds: tests/fuzz/seeds/chat.jinja
#include <cassert>

#include "tokenizer/jinja/template.h"

namespace handspun::jinja {
namespace {

Object variables() {
  List messages;
  for (const std::string role : {"system", "user", "assistant"}) {
    messages.emplace_back(Object{{"role", role}, {"content", " <think>é</think>\n" + role}});
  }
  return {{"messages", messages}, {"add_generation_prompt", true}, {"tools", nullptr}};
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) try {
  const Template program({data, size});
  assert(program.render(variables()) == program.render(variables()));
  return 0;
} catch (const InputError&) {
  return 0;
}

}  // namespace handspun::jinja
