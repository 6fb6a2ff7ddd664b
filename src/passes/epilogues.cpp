#include "fused/pointwise.h"
#include "fused/window.h"
#include "passes/match.h"
#include "passes/passes.h"

namespace ortmlx::passes {
namespace {

// A product or convolution that only `reader` needs, perhaps through reshapes, with its epilogue open
// for more.
template <class Spec>
class Producer {
 public:
  static std::optional<Producer> find(const Tape& tape, const array& operand_of_reader) {
    const array& node = before_reshapes(tape, operand_of_reader);
    if (!is_private(tape, node, Spec::kName)) return std::nullopt;
    Producer producer(node);
    return producer.spec_.epilogue.activation == Activation::none ? std::optional(producer) : std::nullopt;
  }

  bool scale(double factor) {
    fused::Epilogue& epilogue = spec_.epilogue;
    epilogue.alpha *= factor;
    return kIsProduct && !epilogue.has_bias && !epilogue.has_residual &&
           std::isnormal(static_cast<float>(epilogue.alpha));
  }

  bool add(const array& term) {
    fused::Epilogue& epilogue = spec_.epilogue;
    if (const Match bias = epilogue.has_bias ? std::nullopt : as_bias(term)) {
      epilogue.has_bias = true;
      inputs_.insert(inputs_.begin() + 2, *bias);
      return true;
    }
    if (epilogue.has_residual || (term.shape() != shape_ && is(term, "Broadcast"))) return false;
    epilogue.has_residual = true;
    inputs_.push_back(mx::reshape(term, shape_));
    return true;
  }

  bool activate(Activation kind) {
    spec_.epilogue.activation = kind;
    return true;
  }

  array rebuilt(const Shape& shape) const { return mx::reshape(fused::make(spec_, shape_, inputs_), shape); }

 private:
  static constexpr bool kIsProduct = std::is_same_v<Spec, fused::Product>;

  explicit Producer(const array& node) : spec_(*fused::as<Spec>(node)), shape_(node.shape()), inputs_(node.inputs()) {}

  Match as_bias(const array& term) const {
    if (!kIsProduct) return term.shape() == shape_ ? as_vector_along(term, 1) : std::nullopt;
    const bool keeps_columns = term.ndim() > 0 && term.shape(-1) == shape_.back();
    return keeps_columns ? as_vector_along(term, rank_of(term) - 1) : std::nullopt;
  }

  Spec spec_;
  Shape shape_;
  Arrays inputs_;
};

template <class Spec>
Match absorb(const Tape& tape, const array& node) {
  const auto into = [&](const array& source, auto extend) -> Match {
    auto producer = Producer<Spec>::find(tape, source);
    return producer && extend(*producer) ? Match(producer->rebuilt(node.shape())) : std::nullopt;
  };
  if (const auto* activation = fused::as<fused::Activate>(node)) {
    return into(operand(node, 0), [&](auto& producer) { return producer.activate(activation->kind); });
  }
  if (const auto scaled = as_scaled(node)) {
    return into(scaled->value, [&](auto& producer) { return producer.scale(scaled->factor); });
  }
  if (!is(node, "Add")) return std::nullopt;
  for (const int side : {0, 1}) {
    const auto add = [&](auto& producer) { return producer.add(operand(node, 1 - side)); };
    if (Match result = into(operand(node, side), add)) return result;
  }
  return std::nullopt;
}

}  // namespace

void fuse_epilogues(Tape& tape) {
  tape.rewrite([&](const array& node) -> Match {
    if (!is_single_or_half(type_of(node))) return std::nullopt;
    if (Match result = absorb<fused::Product>(tape, node)) return result;
    return absorb<fused::Conv>(tape, node);
  });
}

}  // namespace ortmlx::passes
