// Turns a kernel's tokens into instructions: scopes, operands, labels, calls and source lines.
#include <cxxabi.h>

#include <cstring>
#include <utility>

#include "tools/gpusim/base/settings.h"
#include "tools/gpusim/ptx/statement.h"

namespace handspun::gpusim {
namespace {

std::string demangle(Token name) {
  char* plain = abi::__cxa_demangle(string(name).c_str(), nullptr, nullptr, nullptr);
  std::string result = plain ? plain : string(name);
  free(plain);
  return result;
}

bool is_in_toolkit(Token path) {
  const auto has = [&](Token part) { return path.find(part) != Token::npos; };
  return has("/include/") && (has("/cuda") || has("/targets/") || path.starts_with("/usr/"));
}

// Appends a variable to an area of `used` bytes, and returns its offset.
u32 place(u32& used, u32 alignment, u64 size) {
  const u32 offset = (used + alignment - 1) / alignment * alignment;
  used = offset + size;
  return offset;
}

std::optional<u32> fixed_register(Token name) {
  static const auto& scalars = *new std::map<Token, u32>{{"_", kSink},
                                                         {"%cluster_ctarank", kRankInCluster},
                                                         {"%cluster_nctarank", kBlocksInCluster},
                                                         {"%laneid", kLaneIndex},
                                                         {"%warpid", kWarpIndex},
                                                         {"%dynamic_smem_size", kDynamicSharedSize},
                                                         {"%lanemask_eq", kLaneMasks},
                                                         {"%lanemask_lt", kLaneMasks + 1},
                                                         {"%lanemask_le", kLaneMasks + 2},
                                                         {"%lanemask_gt", kLaneMasks + 3},
                                                         {"%lanemask_ge", kLaneMasks + 4}};
  static const auto& vectors = *new std::map<Token, u32>{{"%tid.", kThreadIndex},
                                                         {"%ntid.", kBlockSize},
                                                         {"%ctaid.", kBlockIndex},
                                                         {"%nctaid.", kGridSize},
                                                         {"%cluster_ctaid.", kIndexInCluster},
                                                         {"%cluster_nctaid.", kClusterSize},
                                                         {"%clusterid.", kClusterIndex},
                                                         {"%nclusterid.", kClustersInGrid}};
  if (const auto found = scalars.find(name); found != scalars.end()) return found->second;
  const auto found = vectors.find(name.substr(0, name.size() - 1));
  const size_t axis = Token("xyz").find(name.back());
  if (found == vectors.end() || axis == Token::npos) return std::nullopt;
  return found->second + axis;
}

struct Symbol {
  u32 reg = 0;  // a register, or the constant that holds a variable's address
  Space space = Space::kGeneric;
  u32 bytes = 0;  // of a register; 1 for a predicate
};

struct Jump {
  Token label;
  size_t instruction;
};

// What a pair of braces declares.
struct Scope {
  std::map<Token, Symbol> symbols;
  std::map<Token, u32> families;  // `%r<9>`, with the size of its registers
  std::map<Token, size_t> labels;
  std::vector<Jump> jumps;
};

class Decoder {
 public:
  Decoder(Module& module, int device) : module_(module), device_(device) {}

  Kernel decode(Token name) {
    const Function& function = module_.functions[name];
    if (!function.body.at) fault("the PTX has no kernel %s", demangle(name).c_str());
    kernel_.name = demangle(name);
    kernel_.max_threads = function.max_threads;
    kernel_.min_blocks = function.min_blocks;
    kernel_.cluster = function.cluster;
    kernel_.lines = {"an unknown line (compile with -lineinfo)"};
    kernel_.shared_arrays.resize(1);
    kernel_.shared_addresses = {kernel_.registers++};
    Scope scope;
    for (const Declaration& parameter : function.parameters) {
      const u32 offset = place(kernel_.parameter_bytes, parameter.alignment, parameter.size);
      kernel_.parameters.push_back({offset, static_cast<u32>(parameter.size)});
      scope.symbols[parameter.name] = {constant(offset), Space::kParameter};
    }
    read_function(function, scope);
    kernel_.code.push_back({.flow = Flow::kExit, .line = line_});

    kernel_.shared_arrays[0].offset = place(kernel_.static_shared_bytes, dynamic_alignment_, 0);
    for (u32 i = 0; i < kernel_.shared_addresses.size(); ++i) {
      const u32 base = kernel_.has_products ? kReservedSharedBytes : (i + 1) << kSharedArrayShift;
      kernel_.constants.emplace_back(kernel_.shared_addresses[i], base + kernel_.shared_arrays[i].offset);
    }
    std::string list;
    for (const auto& [statement, line] : refused_) list += "\n  " + statement + " at " + line;
    if (!list.empty())
      fault("kernel %s has instructions that are not simulated:%s", kernel_.name.c_str(), list.c_str());
    return std::move(kernel_);
  }

 private:
  static constexpr Token kReturn = "(return)";

  void read_function(const Function& function, const Scope& parameters) {
    if (scopes_.size() > 64) fault("kernel %s is recursive, which is not simulated", kernel_.name.c_str());
    const Cursor caller = std::exchange(cursor_, function.body);
    scopes_.push_back(parameters);
    read_block();
    scopes_.back().labels[kReturn] = kernel_.code.size();
    close_scope();
    cursor_ = caller;
  }

  void read_block() {
    cursor_.expect("{");
    scopes_.emplace_back();
    while (!cursor_.accept("}")) {
      if (cursor_.peek() == "{") {
        read_block();
      } else if (cursor_.peek(1) == ":") {
        scopes_.back().labels[cursor_.next()] = kernel_.code.size();
        cursor_.next();
      } else if (cursor_.accept(".loc")) {
        read_location();
      } else if (cursor_.accept(".pragma") || cursor_.accept(".callprototype") || cursor_.accept(".branchtargets")) {
        cursor_.skip_past(";");
      } else if (cursor_.peek().starts_with('.')) {
        read_variables();
      } else if (!cursor_.accept(";")) {
        read_statement();
      }
    }
    close_scope();
  }

  // Points jumps at this scope's labels, and hands the others outwards.
  void close_scope() {
    const Scope scope = std::move(scopes_.back());
    scopes_.pop_back();
    for (const Jump& jump : scope.jumps) {
      if (const auto label = scope.labels.find(jump.label); label != scope.labels.end())
        kernel_.code[jump.instruction].offset = label->second;
      else if (scopes_.empty())
        fault("the PTX has no label %s", string(jump.label).c_str());
      else
        scopes_.back().jumps.push_back(jump);
    }
  }

  // `.loc 2 397 9, function_name f, inlined_at 1 10 5`. Lines inside the toolkit's headers give way to their caller's.
  void read_location() {
    const auto position = [&] { return std::array{cursor_.integer(), cursor_.integer(), cursor_.integer()}; };
    const auto here = position();
    const Token path = module_.files[here[0]];
    std::string text = format("%s:%lu", string(path.substr(path.rfind('/') + 1)).c_str(), here[1]);
    if (cursor_.accept(",")) {
      cursor_.skip_past("inlined_at");
      const std::string& caller = kernel_.lines[line_at_[position()]];
      text = is_in_toolkit(path) ? caller : text + " from " + caller;
    }
    const auto [entry, added] = line_numbers_.emplace(text, kernel_.lines.size());
    if (added) kernel_.lines.push_back(text);
    line_at_[here] = entry->second;
    if (here[1] != 0) line_ = entry->second;  // line 0 is code that the compiler made up
  }

  void read_variables() {
    for (Declaration variable = read_declaration(cursor_);; read_name(cursor_, variable)) {
      if (variable.numbered)
        scopes_.back().families[variable.name] = variable.element_size;
      else
        scopes_.back().symbols[variable.name] = define(variable);
      if (!cursor_.accept(",")) return cursor_.expect(";");
    }
  }

  // The arguments of calls live in local memory.
  Symbol define(const Declaration& variable) {
    if (variable.space == "reg") return {kernel_.registers++, Space::kGeneric, variable.element_size};
    if (variable.space == "local" || variable.space == "param")
      return {constant(place(kernel_.local_bytes, variable.alignment, variable.size)), Space::kLocal};
    if (variable.space != "shared")
      return {constant(module_.address_of_variable(variable.name, device_)), Space::kGlobal};
    if (variable.size == 0) {
      dynamic_alignment_ = std::max(dynamic_alignment_, variable.alignment);
      return {kernel_.shared_addresses[0], Space::kShared};
    }
    Symbol& array = shared_[variable.name];  // one array, however often its function is inlined
    if (!array.reg) {
      const u32 offset = place(kernel_.static_shared_bytes, variable.alignment, variable.size);
      kernel_.shared_arrays.push_back({offset, static_cast<u32>(variable.size)});
      kernel_.shared_addresses.push_back(kernel_.registers++);
      array = {kernel_.shared_addresses.back(), Space::kShared};
    }
    return array;
  }

  u32 constant(u64 value) {
    const auto [entry, added] = constants_.emplace(value, kernel_.registers);
    if (added) kernel_.constants.emplace_back(kernel_.registers++, value);
    return entry->second;
  }

  Symbol look_up(Token name) {
    const Token family = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto found = scope->symbols.find(name); found != scope->symbols.end()) return found->second;
      if (const auto found = scope->families.find(family); found != scope->families.end() && family != name)
        return scope->symbols[name] = {kernel_.registers++, Space::kGeneric, found->second};
    }
    if (const auto found = module_.variables.find(name); found != module_.variables.end()) return define(found->second);
    if (name == "WARP_SZ") return {constant(kLanes)};
    if (const std::optional<u32> fixed = fixed_register(name)) return {*fixed};
    refuse("the operand " + string(name));
    return {};
  }

  void refuse(const std::string& what) { refused_.emplace(what, kernel_.lines[line_]); }

  Symbol read_value(const Statement& s) {
    if (cursor_.accept("!")) {
      Statement negation{.opcode = "not", .modifiers = {"pred"}};
      const u32 source = read_value(s).reg, result = kernel_.registers++;
      kernel_.code.push_back({.run = decode_integer(negation), .line = line_, .r = {result, source}});
      return {result};
    }
    const bool negative = cursor_.peek() == "-";
    const Token word = cursor_.peek(negative);
    if (!isdigit(word[0])) return look_up(cursor_.next());
    if (word.find('.') == Token::npos) return {constant(cursor_.integer())};
    cursor_.at += 1 + negative;  // a decimal fraction, which only inline assembly has
    const double value = (negative ? -1 : 1) * strtod(string(word).c_str(), nullptr);
    return {constant(s.modifiers.back() == "f64" ? std::bit_cast<u64>(value) : bits_of(static_cast<float>(value)))};
  }

  // A value, `a|b` or `{a, b}`.
  void read_values(Statement& s, bool is_address) {
    Instruction& in = s.instruction;
    const bool list = cursor_.accept("{");
    s.list_sizes.push_back(0);
    do {
      const Symbol value = read_value(s);
      if (in.operands == 0) s.wide_result = value.bytes == 8;
      s.predicate_last = value.bytes == 1;
      in.copies_register = s.opcode == "mov" && in.operands == 1 && value.bytes != 0;
      if (is_address) s.symbol_space = value.space;
      if (in.operands < in.r.size()) in.r[in.operands++] = value.reg;
      s.operands.push_back(value.reg);
      ++s.list_sizes.back();
    } while (cursor_.accept(list ? "," : "|"));
    if (list) cursor_.expect("}");
  }

  // A second address, which only copies have, keeps its offset in `extra`. That of a tensor holds its coordinates.
  void read_operands(Statement& s) {
    Instruction& in = s.instruction;
    for (int addresses = 0; !cursor_.accept(";"); cursor_.accept(",")) {
      const bool address = cursor_.accept("[");
      read_values(s, address);
      if (s.list_sizes.size() == 1 && !address) in.results = in.operands;
      const u64 offset = cursor_.accept("+") ? cursor_.integer() : 0;
      if (offset && (!address || addresses > 1)) refuse("an offset outside the first two addresses");
      if (!address) continue;
      if (addresses == 0) in.offset = offset;
      if (addresses == 1) in.extra = offset;
      ++addresses;
      if (cursor_.accept(",")) read_values(s, false);
      cursor_.expect("]");
    }
  }

  void read_statement() {
    Statement s;
    Instruction& in = s.instruction;
    in.line = line_;
    if (cursor_.accept("@")) {
      in.guard_negated = cursor_.accept("!");
      in.guard = look_up(cursor_.next()).reg;
    }
    const Token word = cursor_.next();
    in.word = word;
    s.opcode = word.substr(0, word.find('.'));
    for (Token rest = word.substr(s.opcode.size()); !rest.empty(); rest.remove_prefix(s.modifiers.back().size() + 1))
      s.modifiers.push_back(rest.substr(1, rest.find('.', 1) - 1));

    if (s.opcode == "call") return read_call(in);
    if (s.opcode == "bra" || s.opcode == "ret") return jump(in, s.opcode == "ret" ? kReturn : cursor_.next());
    if (s.opcode == "brx") return read_jump_table(in);
    if (s.opcode == "exit") {
      in.flow = Flow::kExit;
      return kernel_.code.push_back(in);
    }
    read_operands(s);
    const bool orders_blocks = word.find(".proxy") == Token::npos && word.find("mbarrier") == Token::npos &&
                               word.find(".cluster") == Token::npos;
    const bool is_fence = s.opcode == "membar" || s.opcode == "fence" || word.find(".acq") != Token::npos;
    kernel_.has_fence |= is_fence && orders_blocks;
    kernel_.has_compare_and_swap |= word.find(".cas.") != Token::npos;
    for (const auto decode : {decode_access, decode_warp_wide, decode_conversion, decode_floating, decode_integer,
                              decode_partial_barrier, decode_cluster, decode_bulk_copy, decode_wgmma}) {
      Statement attempt = s;
      attempt.instruction.run = decode(attempt);
      if (!attempt.instruction.run || !attempt.modifiers.empty()) continue;
      if (attempt.needs_capability > settings().card.capability)
        refuse(format("%s, which needs a card of sm_%d,", string(word).c_str(), attempt.needs_capability));
      return emit(attempt);
    }
    refuse(string(word));
  }

  void emit(Statement& s) {
    Instruction& in = s.instruction;
    kernel_.has_clocks |= s.needs_clocks;
    kernel_.has_products |= s.opcode == "wgmma";
    if (s.keeps_long_operands) {
      in.offset = kernel_.long_operands.size();
      kernel_.long_operands.insert(kernel_.long_operands.end(), s.operands.begin(), s.operands.end());
    }
    kernel_.code.push_back(in);
    if (!s.then) return;
    s.then->guard = in.guard;
    s.then->guard_negated = in.guard_negated;
    s.then->line = in.line;
    kernel_.code.push_back(*s.then);
  }

  void jump(Instruction in, Token label) {
    in.flow = Flow::kBranch;
    scopes_.back().jumps.push_back({label, kernel_.code.size()});
    kernel_.code.push_back(in);
  }

  // `brx.idx index, table` becomes a comparison and a branch for each label in `table: .branchtargets ...`.
  void read_jump_table(const Instruction& in) {
    if (in.guard) refuse("a predicated brx");
    const u32 index = look_up(cursor_.next()).reg, matches = kernel_.registers++;
    cursor_.expect(",");
    Cursor table = cursor_;
    const Token name = cursor_.next();
    while (table.peek() != name || table.peek(1) != ":") --table.at;
    table.skip_past(".branchtargets");
    for (u32 i = 0; !table.accept(";"); table.accept(","), ++i) {
      Statement test{.opcode = "setp", .modifiers = {"eq", "u32"}, .list_sizes = {1, 1, 1}};
      test.instruction = {.operands = 3, .line = line_, .r = {matches, index, constant(i)}};
      test.instruction.run = decode_conversion(test);
      kernel_.code.push_back(test.instruction);
      jump({.guard = matches, .line = line_}, table.next());
    }
  }

  // `call (result), name, (arguments)`. The callee's parameters become other names for the caller's variables.
  void read_call(Instruction in) {
    std::vector<Symbol> values;
    Token name;
    for (int depth = 0; cursor_.peek() != ";";) {
      const Token token = cursor_.next();
      depth += (token == "(") - (token == ")");
      if (token == "(" || token == ")" || token == ",") continue;
      if (depth) values.push_back(look_up(token));
      if (!depth && name.empty()) name = token;
    }
    const Function& callee = module_.functions[name];
    if (!callee.body.at) {
      in.run = driver_function(name);
      if (!in.run) return refuse("a call of " + demangle(name));
      for (const Symbol& value : values) in.r.at(in.operands++) = value.reg;
      return kernel_.code.push_back(in);
    }
    if (in.guard) refuse("a predicated call");
    Scope scope;
    size_t next = 0;
    for (const auto* list : {&callee.results, &callee.parameters})
      for (const Declaration& parameter : *list) scope.symbols[parameter.name] = values.at(next++);
    read_function(callee, scope);
    line_ = in.line;
  }

  Module& module_;
  int device_;
  Kernel kernel_;
  Cursor cursor_;
  std::vector<Scope> scopes_;
  std::map<u64, u32> constants_;
  std::map<Token, Symbol> shared_;
  u32 dynamic_alignment_ = 1, line_ = 0;
  std::map<std::array<u64, 3>, u32> line_at_;
  std::map<std::string, u32> line_numbers_;
  std::map<std::string, std::string> refused_;  // what, and the first line that has it
};

}  // namespace

Kernel decode_kernel(Module& module, Token name, int device) { return Decoder(module, device).decode(name); }

}  // namespace handspun::gpusim
