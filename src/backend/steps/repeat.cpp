// A loop as one step, which runs the schedule of its body over and over in a buffer of its own.
#include "fused/repeat.h"

#include "backend/steps/primitives.h"

namespace ortmlx::steps {
namespace {

// Where one of the body's inputs or outputs lies in each trip. A state takes turns in two places.
struct Slot {
  int64_t offset, stride;
  int lead;
  bool alternates;

  int64_t at(int trip) const { return offset + stride * (alternates ? (trip + lead) % 2 : trip); }
};

class Workspace {
 public:
  explicit Workspace(size_t arena_bytes) : size_(round_up<int64_t>(static_cast<int64_t>(arena_bytes), kAlignment)) {}

  // Small slices are aligned only for vectors, since there may be millions of them.
  Slot add(const array& like, int count, bool alternates = false) {
    const auto bytes = static_cast<int64_t>(like.nbytes());
    const int64_t stride = round_up<int64_t>(bytes, bytes < 16 * kAlignment ? 16 : kAlignment);
    const Slot slot{size_, count == 1 ? 0 : stride, 0, alternates};
    size_ += round_up(stride * count, kAlignment);
    return slot;
  }

  Shape shape() const { return {to_size(size_ / kAlignment), kAlignment}; }

 private:
  static constexpr int64_t kAlignment = 256;
  int64_t size_;
};

}  // namespace

void schedule_repeat(Builder& builder, const array& node) {
  const fused::Repeat& loop = *fused::Repeat::of(node);
  const Arrays& formals = loop.body.inputs();
  const auto body = std::make_shared<const Schedule>(schedule(loop.body, builder.target(), builder.checks()));
  const auto is_scanned = [&](size_t i) { return i >= loop.states && i < loop.states + loop.scanned; };

  Workspace workspace(body->arena_bytes);
  std::vector<Slot> slots;
  slots.reserve(formals.size() + loop.body.outputs().size());
  for (size_t i = 0; i < formals.size(); ++i) {
    slots.push_back(workspace.add(formals[i], i < loop.states ? 2 : (is_scanned(i) ? loop.trips : 1), i < loop.states));
  }
  for (size_t i = 0; i < loop.body.outputs().size(); ++i) {
    slots.push_back(i < loop.states ? slots[i] : workspace.add(loop.body.outputs()[i], loop.trips));
    slots.back().lead = 1;
  }

  const View buffer = builder.allocate(Type::u8, workspace.shape());
  const auto view = [&](const array& whole, const Slot& slot, int trip, bool is_stacked) {
    View result = View::dense(buffer.buffer, type_of(whole), whole.shape());
    result.offset = slot.at(trip) / static_cast<int64_t>(whole.itemsize());
    if (is_stacked) result.strides[0] = slot.stride / static_cast<int64_t>(whole.itemsize());
    return result;
  };
  for (size_t i = 0; i < formals.size(); ++i) {
    builder.copy(view(node.inputs()[i], slots[i], 0, is_scanned(i)), builder.view(node.inputs()[i]));
  }
  builder.emit({buffer}, [body, slots, trips = loop.trips](const Operands& operands, const Frame& frame) {
    mx::SmallVector<void*, 32> bases(Address::kFirstInput + slots.size(), nullptr);
    bases[Address::kArena] = operands.at[0];
    for (int trip = 0; trip < trips; ++trip) {
      for (size_t i = 0; i < slots.size(); ++i) {
        bases[Address::kFirstInput + i] = operands.get<std::byte>(0) + slots[i].at(trip);
      }
      for (const Step& step : body->steps) step.run({bases.data(), bases.size()}, frame);
    }
  });
  builder.count_nested(*body, loop.trips);
  const Arrays outputs = node.outputs();
  for (size_t i = 0; i < outputs.size(); ++i) {
    const bool is_state = i < loop.states;
    builder.bind(outputs[i], view(outputs[i], slots[formals.size() + i], is_state ? loop.trips - 1 : 0, !is_state));
  }
}

}  // namespace ortmlx::steps
