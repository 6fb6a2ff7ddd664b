#include "backend/steps/builder.h"

#include <cstring>

#include "core/timeline.h"
#include "tape/origins.h"

namespace ortmlx::steps {
namespace {

void append_layout(std::string& key, const View& view) {
  append_bytes(key, view.type, view.offset, view.rank());
  for (int axis = 0; axis < view.rank(); ++axis) {
    append_bytes(key, view.shape[axis], view.shape[axis] == 1 ? int64_t{0} : view.strides[axis]);
  }
}

// True if no two elements of the view share an address.
bool is_one_to_one(const View& view) {
  int64_t reach = 1;
  const Axes order = view.memory_order();
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (view.shape[*axis] > 1 && std::abs(view.strides[*axis]) < reach) return false;
    reach += std::abs(view.strides[*axis]) * (view.shape[*axis] - 1);
  }
  return true;
}

int64_t elements_read_once(const std::vector<Builder::Piece>& pieces) {
  int64_t count = 0;
  for (const Builder::Piece& piece : pieces) count += is_one_to_one(piece.from) ? piece.from.count() : 0;
  return count;
}

}  // namespace

ElementwiseJob copy_job(const View& to, const View& from) {
  ElementwiseJob job{make_loop<kMaxLoopOperands>(to.shape, to.memory_order(), {to.strides, from.strides}), {}};
  Program& program = job.program;
  program.stored_type = to.type;
  program.instructions[program.length++] = {Opcode::load, domain_of(from.type), from.type, 0, 0, 0, 0, 1};
  if (domain_of(from.type) != domain_of(to.type)) {
    program.instructions[program.length++] = {Opcode::convert, domain_of(to.type), domain_of(from.type), 1, 0, 0, 0, 0};
  }
  program.registers = program.length;
  return job;
}

Builder::Builder(const Tape& tape, Target& target, std::shared_ptr<Checks> checks) : tape_(tape), target_(target) {
  schedule_.checks = std::move(checks);
  views_.reserve(tape.nodes().size());
  for (const array& output : tape.outputs()) outputs_.insert(output.id());
  for (const array& input : tape.inputs()) {
    const int base = Address::kFirstInput + static_cast<int>(schedule_.input_bytes.size());
    bind(input, View::dense(add_buffer(base, 0), type_of(input), input.shape()));
    schedule_.input_bytes.push_back(input.nbytes());
  }
}

bool Builder::is_output(const array& node) const { return outputs_.contains(node.id()); }

int Builder::add_buffer(int base, size_t arena_bytes, WeightPtr weight) {
  buffers_.push_back({base, std::move(weight)});
  allocations_.push_back({.size = arena_bytes});
  return static_cast<int>(buffers_.size()) - 1;
}

View Builder::allocate(Type type, Shape shape, const Axes& order) {
  const int buffer = add_buffer(Address::kArena, element_count(shape) * size_of(type));
  return View::dense(buffer, type, std::move(shape), order);
}

View Builder::constant(WeightPtr weight) {
  const Weight& held = *weight;
  return View::dense(add_buffer(Address::kAbsolute, 0, std::move(weight)), held.type(), held.shape());
}

void Builder::offer_donor(const View& result, const View& input) { allocations_[result.buffer].donor = input.buffer; }

void Builder::emit(const std::vector<View>& operands, Kernel kernel) {
  if (operands.size() > Operands::kMax) reject("an operation has more than ", Operands::kMax, " operands");
  const auto step = static_cast<int>(schedule_.steps.size());
  std::vector<Operand>& list = operands_.emplace_back();
  for (const View& view : operands) {
    list.push_back({view.buffer, view.offset * static_cast<intptr_t>(size_of(view.type))});
    if (!view) continue;
    Allocation& allocation = allocations_[view.buffer];
    if (allocation.first_step < 0) allocation.first_step = step;
    allocation.last_step = step;
  }
  schedule_.steps.push_back({std::move(kernel), {}});
}

void Builder::copy(const View& to, const View& from) {
  if (to.count() > 0) emit({to, from}, target_.kernel(copy_job(to, from)));
}

void Builder::copy_padded(View to, const View& from, const Shape& starts, const View& fill) {
  const View element{fill.buffer, fill.type, {}, {}, fill.offset};
  for (int axis = 0; axis < to.rank(); ++axis) {
    const int end = starts[axis] + from.shape[axis];
    for (const View& margin : {to.narrowed(axis, 0, starts[axis]), to.narrowed(axis, end, to.shape[axis] - end)}) {
      copy(margin, element.broadcast(margin.shape));
    }
    to = to.narrowed(axis, starts[axis], from.shape[axis]);
  }
  copy(to, from);
}

WeightPtr Builder::assemble_weight(Weight& source, const View& whole, const std::vector<Piece>& pieces) const {
  auto result = std::make_shared<Weight>(whole.type, whole.shape);
  const HostCopy copy = target_.host_copy();
  const int64_t covered = elements_read_once(pieces);
  if (covered < result->count()) std::memset(result->bytes().get(), 0, result->size());
  const Bytes bytes = source.bytes();
  for (const Piece& piece : pieces) copy(piece.to, result->bytes().get(), piece.from, bytes.get());

  if (covered * size_of(whole.type) == source.size() && whole.type == pieces[0].from.type) {
    source.release([=](std::byte* restored) {
      const Bytes assembled = result->bytes();
      for (const Piece& piece : pieces) copy(piece.from, restored, piece.to, assembled.get());
    });
  }
  return result;
}

View Builder::assemble(View whole, std::vector<Piece> pieces) {
  const WeightPtr source = buffers_[pieces[0].from.buffer].weight;
  if (!source) {
    whole.buffer = allocate(whole.type, whole.shape).buffer;
    for (Piece& piece : pieces) {
      piece.to.buffer = whole.buffer;
      copy(piece.to, piece.from);
    }
    return whole;
  }
  std::string key;
  append_layout(key, whole);
  for (const Piece& piece : pieces) {
    append_layout(key, piece.to);
    append_layout(key, piece.from);
  }
  const auto make = [&] { return assemble_weight(*source, whole, pieces); };
  if (elements_read_once(pieces) * size_of(pieces[0].from.type) == source->size()) {
    whole.buffer = constant(source->form(key, make)).buffer;
    return whole;
  }
  // Which part is read may follow from the signature, so the plans that read it own it.
  const WeightPtr part = source->part(key, make);
  if (part.use_count() == 1) schedule_.part_bytes += part->size();
  schedule_.weights.push_back(part);
  whole.buffer = constant(part).buffer;
  return whole;
}

View Builder::dense(const View& view, Type type, const Axes& order) {
  if (!view) return view;
  View result = View::dense(view.buffer, type, view.shape, order);
  if (view.count() == 0 || (view.type == type && view.is_dense(order))) {
    result.offset = view.offset;
    return result;
  }
  // A copy of a broadcast weight depends on the signature, so it must not outlive the plan.
  if (view.compact().count() == view.count()) return assemble(result, {{result, view}});
  result = allocate(type, view.shape, order);
  copy(result, view);
  return result;
}

View Builder::with_contiguous_rows(const View& view, Type type, int alignment) {
  if (view.type == type && view.has_aligned_rows(alignment)) return view;
  View distinct = view.compact();
  distinct.shape.back() = view.shape.back();
  View result = dense(distinct, type);
  if (result.offset % alignment != 0) copy(result = allocate(type, distinct.shape), distinct);
  return result.broadcast(view.shape);
}

uint64_t Builder::add_check(const fused::Check& check) {
  schedule_.checks->push_back(check);
  return schedule_.checks->size() - 1;
}

void Builder::count_nested(const Schedule& body, int trips) {
  schedule_.nested_steps += body.steps.size() + body.nested_steps;
  schedule_.part_bytes += body.part_bytes;
  schedule_.nested_calls += body.calls() * trips;
}

void Builder::name_steps(const array& node, const Origins& origins) {
  const std::vector<std::string> nodes = origins.names(node);
  const std::string operation = node.primitive().name();
  const std::string name = nodes.empty() ? operation : nodes.front();
  for (; named_steps_ < schedule_.steps.size(); ++named_steps_) {
    Kernel& kernel = schedule_.steps[named_steps_].kernel;
    kernel = [=, inner = target_.observed(kernel, name)](const Operands& operands, const Frame& frame) {
      Span span(frame.timeline, "step", name);
      span.details = {{"operation", operation}, {"nodes", nodes}};
      inner(operands, frame);
    };
  }
}

// Kernels write straight to the caller's memory where the layouts agree.
void Builder::write_output(const array& output, int base) {
  const View& from = view(output);
  Allocation& allocation = allocations_[from.buffer];
  if (buffers_[from.buffer].base == Address::kArena && allocation.size == output.nbytes() &&
      from.type == type_of(output) && from.offset == 0 && from.is_dense()) {
    buffers_[from.buffer].base = base;
    allocation.size = 0;
  } else {
    copy(View::dense(add_buffer(base, 0), type_of(output), output.shape()), from);
  }
}

Schedule Builder::finish() && {
  for (const array& output : tape_.outputs()) {
    write_output(output,
                 Address::kFirstInput + static_cast<int>(tape_.inputs().size() + schedule_.output_bytes.size()));
    schedule_.output_bytes.push_back(output.nbytes());
  }
  // An input that is read only for its shape need not travel.
  for (size_t i = 0; i < schedule_.input_bytes.size(); ++i) {
    if (allocations_[i].first_step < 0) schedule_.input_bytes[i] = 0;
  }
  schedule_.arena_bytes = place(allocations_);
  for (size_t index = 0; index < buffers_.size(); ++index) {
    if (!buffers_[index].weight || allocations_[index].first_step < 0) continue;
    const auto& resident = schedule_.weights.emplace_back(target_.resident(*buffers_[index].weight));
    allocations_[index].offset = reinterpret_cast<size_t>(resident.get());
  }
  for (size_t step = 0; step < operands_.size(); ++step) {
    for (const auto [buffer, offset] : operands_[step]) {
      schedule_.steps[step].operands.push_back(
          buffer < 0 ? Address{Address::kAbsolute, 0}
                     : Address{buffers_[buffer].base, static_cast<intptr_t>(allocations_[buffer].offset) + offset});
    }
  }
  return std::move(schedule_);
}

}  // namespace ortmlx::steps
