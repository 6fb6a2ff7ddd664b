#include "backend/steps/elementwise.h"

#include <cstring>

#include "fused/pointwise.h"

namespace ortmlx::steps {
namespace {

std::optional<Opcode> opcode_of(const array& node) {
#define ORTMLX_ENTRY(name, value) {#name, Opcode::name},
  static const std::unordered_map<std::string_view, Opcode> kOpcodes{{"AsType", Opcode::convert},
                                                                     {"Select", Opcode::select},
                                                                     {fused::Activate::kName, Opcode::activate},
                                                                     {fused::Check::kName, Opcode::check_index},
                                                                     ORTMLX_ALL_FUNCTIONS(ORTMLX_ENTRY)};
#undef ORTMLX_ENTRY
  const auto found = kOpcodes.find(node.primitive().name());
  if (found == kOpcodes.end()) return std::nullopt;
  const Opcode opcode = found->second;
  const Type type = type_of(node);
  if (opcode == Opcode::activate && !is_float(type)) return std::nullopt;
  if (opcode >= Opcode::ArcCos && opcode <= Opcode::Tanh && !is_float(type)) return std::nullopt;
  if (opcode >= Opcode::BitwiseAnd && opcode <= Opcode::LogicalOr && is_float(type)) return std::nullopt;
  return opcode;
}

// The weight that `node` repeats, if it has one element.
WeightPtr single_weight(const array& node) {
  WeightPtr weight = viewed_weight(node);
  return weight && weight->count() == 1 ? weight : nullptr;
}

// True if the result is one of the arguments or a truth value, and so needs no rounding.
bool is_exact(Opcode opcode) {
  return opcode == Opcode::select || opcode == Opcode::Maximum || opcode == Opcode::Minimum || is_check(opcode) ||
         opcode >= Opcode::LogicalAnd;
}

// Writes a group in single-assignment form, where a value is the number of its instruction.
class Compiler {
 public:
  Compiler(Builder& builder, const std::function<bool(const array&)>& is_member)
      : builder_(builder), is_member_(is_member) {}

  std::vector<View> loaded;

  uint8_t value_of(const array& node) {
    if (const auto found = values_.find(node.id()); found != values_.end()) return found->second;
    const uint8_t value = is_member_(node) ? compute(node) : fetch(node);
    values_.emplace(node.id(), value);
    return value;
  }

  Program finish(Type stored_type) {
    // Storing rounds anyway.
    if (code_.back().opcode == Opcode::narrow && code_.back().type == stored_type && stored_type != Type::boolean) {
      code_.pop_back();
    }
    std::vector<size_t> last_use(code_.size(), 0);
    for (size_t i = 0; i < code_.size(); ++i) {
      for (const uint8_t argument : arguments_[i]) last_use[argument] = i;
    }
    Program program{
        .length = static_cast<int>(code_.size()), .registers = 0, .stored_type = stored_type, .instructions = {}};
    std::vector<uint8_t> idle;
    for (size_t i = 0; i < code_.size(); ++i) {
      Instruction& instruction = program.instructions[i] = code_[i];
      // Kernels may fill constants once, ahead of their loops, so those share no register.
      if (idle.empty() || instruction.opcode == Opcode::constant)
        idle.push_back(static_cast<uint8_t>(program.registers++));
      instruction.result = idle.back();
      idle.pop_back();
      const std::array slots{&instruction.a, &instruction.b, &instruction.c};
      for (size_t slot = 0; slot < slots.size() && !arguments_[i].empty(); ++slot) {
        const uint8_t argument = arguments_[i][std::min(slot, arguments_[i].size() - 1)];
        *slots[slot] = program.instructions[argument].result;
        if (last_use[argument] == i && code_[argument].opcode != Opcode::constant) {
          idle.push_back(*slots[slot]);
          last_use[argument] = 0;
        }
      }
    }
    return program;
  }

 private:
  uint8_t add(Opcode opcode, Type domain, Type type, std::vector<uint8_t> arguments, uint64_t immediate = 0) {
    code_.push_back({opcode, domain, type, 0, 0, 0, 0, immediate});
    arguments_.push_back(std::move(arguments));
    return static_cast<uint8_t>(code_.size() - 1);
  }

  uint8_t fetch(const array& node) {
    const Type domain = domain_of(type_of(node));
    if (const WeightPtr weight = single_weight(node)) {
      uint64_t bits = 0;
      with_domain(domain, [&]<class T>(T) {
        const T value = is_float(domain) ? static_cast<T>(weight->numbers()[0]) : static_cast<T>(weight->integers()[0]);
        std::memcpy(&bits, &value, sizeof value);
      });
      return add(Opcode::constant, domain, domain, {}, bits);
    }
    loaded.push_back(builder_.view(node));
    return add(Opcode::load, domain, loaded.back().type, {}, loaded.size());
  }

  uint8_t compute(const array& node) {
    std::vector<uint8_t> arguments;
    for (const array& input : node.inputs()) arguments.push_back(value_of(input));
    const Type type = type_of(node);
    const Type domain = domain_of(type);
    const Type argument_domain = domain_of(type_of(node.inputs().back()));
    Opcode opcode = *opcode_of(node);
    uint64_t immediate = 0;
    if (const auto* activation = fused::as<fused::Activate>(node)) {
      immediate = static_cast<uint64_t>(activation->kind);
    } else if (const auto* check = fused::as<fused::Check>(node)) {
      if (check->kind == fused::Check::Kind::position) opcode = Opcode::check_position;
      if (check->kind == fused::Check::Kind::nonzero) opcode = Opcode::check_nonzero;
      immediate = builder_.add_check(*check) << 32U | static_cast<uint64_t>(check->size);
    } else if (opcode == Opcode::convert && type == Type::boolean) {
      opcode = Opcode::NotEqual;
      arguments.push_back(add(Opcode::constant, argument_domain, argument_domain, {}));
    }
    const uint8_t result = opcode == Opcode::convert
                               ? add(opcode, domain, argument_domain, std::move(arguments))
                               : add(opcode, argument_domain, type, std::move(arguments), immediate);
    return type == domain || is_exact(opcode) ? result : add(Opcode::narrow, domain, type, {result});
  }

  Builder& builder_;
  const std::function<bool(const array&)>& is_member_;
  std::vector<Instruction> code_;
  std::vector<std::vector<uint8_t>> arguments_;
  NodeMap<uint8_t> values_;
};

// An upper bound on what a group asks of a program.
struct Demand {
  int values = 0;
  int loads = 0;

  Demand with(const array& node) const {
    Demand sum{values + (is(node, "AsType") ? 1 : 0), loads - 1};
    for (const array& input : node.inputs()) {
      ++sum.values;
      sum.loads += single_weight(input) ? 0 : 1;
    }
    return sum;
  }
  bool fits() const { return values < Program::kMaxRegisters && loads < kMaxLoopOperands; }
};

// Allocates the result in the layout of its fullest input. An axis that every input repeats along is
// computed once and stays a broadcast.
View allocate_result(Builder& builder, const array& node, const std::vector<View>& inputs) {
  if (builder.is_output(node)) return builder.allocate(type_of(node), node.shape());
  Shape shape(node.ndim(), 1);
  for (const View& input : inputs) shape = mx::broadcast_shapes(shape, input.compact().shape);
  const auto leader = std::ranges::find_if(inputs, [&](const View& input) { return input.compact().shape == shape; });
  return builder.allocate(builder.target().storage(type_of(node)), shape,
                          leader == inputs.end() ? Axes{} : leader->memory_order());
}

bool is_laid_out_alike(const View& result, const View& input) {
  return input.offset == 0 && size_of(input.type) == size_of(result.type) &&
         input.broadcast(input.shape).strides == result.broadcast(input.shape).strides;
}

}  // namespace

bool ElementwiseGroups::accepts(const array& node) { return opcode_of(node).has_value(); }

// From the last node back, a node joins the group of its readers if they all belong to one.
ElementwiseGroups::ElementwiseGroups(const Tape& tape) {
  constexpr uintptr_t kMixed = 0;
  NodeMap<uintptr_t> readers;
  NodeMap<Demand> demands;
  for (const array& output : tape.outputs()) readers[output.id()] = kMixed;
  for (auto node = tape.nodes().rbegin(); node != tape.nodes().rend(); ++node) {
    uintptr_t root = kMixed;
    if (opcode_of(*node)) {
      root = readers.at(node->id());
      if (root == kMixed || !demands.at(root).with(*node).fits()) root = node->id();
      Demand& demand = demands.try_emplace(root, Demand{1, 1}).first->second;
      demand = demand.with(*node);
      roots_.emplace(node->id(), root);
    }
    for (const array& input : node->inputs()) {
      uintptr_t& reader = readers.try_emplace(input.id(), root).first->second;
      if (reader != root) reader = kMixed;
    }
  }
}

void ElementwiseGroups::schedule(Builder& builder, const array& node) const {
  if (roots_.at(node.id()) != node.id()) return;
  const std::function is_member = [&](const array& other) {
    const auto found = roots_.find(other.id());
    return found != roots_.end() && found->second == node.id();
  };
  Compiler compiler(builder, is_member);
  compiler.value_of(node);
  const std::vector<View>& inputs = compiler.loaded;
  const View result = allocate_result(builder, node, inputs);

  std::vector<View> operands{result};
  std::vector<Strides> strides{result.strides};
  for (const View& input : inputs) {
    operands.push_back(input);
    strides.push_back(input.strides);
    const auto reads_it_otherwise = [&](const View& other) {
      return other.buffer == input.buffer && !is_laid_out_alike(result, other);
    };
    if (!builder.is_constant(input) && std::ranges::none_of(inputs, reads_it_otherwise))
      builder.offer_donor(result, input);
  }
  const ElementwiseJob job{make_loop<kMaxLoopOperands>(result.shape, result.memory_order(), strides),
                           compiler.finish(result.type)};
  builder.emit(operands, builder.target().kernel(job));
  builder.bind(node, result.broadcast(node.shape()));
}

}  // namespace ortmlx::steps
