// Interprets elementwise programs one cache-sized block at a time.
#include <span>
#include <utility>

#include "backend/cpu/kernels/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels/elementwise.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/kernels/functions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortmlx::cpu::HWY_NAMESPACE {
namespace {

constexpr int kBlock = 512;
constexpr int kTransposedRows = 16;
// Rows this long are worth a block of their own, in which operands are read in place.
constexpr int kLongRow = 128;

using GatherBlock = const void* (*)(void* block, const void* from, int64_t row_stride, int64_t stride, int rows,
                                    int columns);
using ScatterBlock = void (*)(void* to, const void* block, int64_t block_stride, int64_t row_stride, int64_t stride,
                              int rows, int columns);

template <class T>
const void* gather_bytes(void* block, const void* from, int64_t row_stride, int64_t stride, int rows, int columns) {
  return gather_block(static_cast<T*>(block), static_cast<const T*>(from), row_stride, stride, rows, columns);
}

template <class T>
void scatter_bytes(void* destination, const void* block, int64_t block_stride, int64_t row_stride, int64_t stride,
                   int rows, int columns) {
  for (int row = 0; row < rows; ++row) {
    T* to = static_cast<T*>(destination) + row * row_stride;
    const T* from = static_cast<const T*>(block) + row * block_stride;
    if (stride == 1) {
      copy_row(to, from, columns);
    } else {
      for (int i = 0; i < columns; ++i) to[i * stride] = from[i];
    }
  }
}

// A block is a tile of the last two axes of the loop.
class Interpreter {
 public:
  explicit Interpreter(const ElementwiseJob& job) : loop_(job.loop) {
    const Program& program = job.program;
    is_copy_ = program.length == 1 && program.instructions[0].type == program.stored_type;
    for (const Instruction& instruction : std::span(program.instructions, program.length)) {
      if (instruction.opcode == Opcode::constant) {
        constants_.push_back(instruction);
      } else if (instruction.opcode == Opcode::load) {
        const size_t size = size_of(instruction.type);
        const GatherBlock gather = with_size(size, []<class T>(T) -> GatherBlock { return gather_bytes<T>; });
        actions_.push_back(
            {instruction, is_copy_ ? nullptr : Conversions::of(instruction.type).to_domain, gather, size});
      } else {
        actions_.push_back({instruction, block_function(instruction), nullptr, 0});
      }
    }
    if (const BlockFunction to_stored = is_copy_ ? nullptr : Conversions::of(program.stored_type).from_domain) {
      const uint8_t last = actions_.back().instruction.result;
      actions_.push_back({{Opcode::narrow, {}, {}, kStaging, last, last, last, 0}, to_stored, nullptr, 0});
    }
    result_size_ = size_of(program.stored_type);
    scatter_ = with_size(result_size_, []<class T>(T) -> ScatterBlock { return scatter_bytes<T>; });
    choose_tiles();
  }

  void operator()(const Operands& operands, const Frame& frame) const {
    const double cycles = 40 + 0.15 * tile_rows_ * tile_columns_ * static_cast<double>(actions_.size());
    parallel_for(frame.threads, tile_count_, cycles,
                 [&](int64_t first, int64_t last) { run(operands, frame.fault, first, last); });
  }

 private:
  static constexpr uint8_t kStaging = Program::kMaxRegisters;

  struct Action {
    Instruction instruction;
    BlockFunction function;
    GatherBlock gather;
    size_t element_size;
  };

  // The padding keeps registers from falling into the same cache sets.
  struct alignas(64) Register {
    uint64_t elements[kBlock + 8];
  };

  void move_axis_before_last(int axis) {
    const auto move = [&](int64_t* values) { std::rotate(values + axis, values + axis + 1, values + loop_.rank - 1); };
    move(loop_.shape);
    for (auto& strides : loop_.strides) move(strides);
  }

  void choose_tiles() {
    if (loop_.rank == 1) {
      loop_.shape[1] = std::exchange(loop_.shape[0], 1);
      for (auto& strides : loop_.strides) strides[1] = std::exchange(strides[0], 0);
      loop_.rank = 2;
    }
    // An operand that is contiguous along another axis is read in tiles that suit both.
    bool transposes = false;
    for (int operand = 1; operand < kMaxLoopOperands && !transposes; ++operand) {
      const int64_t* strides = loop_.strides[operand];
      const auto axis = static_cast<int>(std::find(strides, strides + loop_.rank - 1, 1) - strides);
      transposes = axis < loop_.rank - 1 && std::abs(loop_.inner_stride(operand)) > 1;
      if (transposes) move_axis_before_last(axis);
    }
    const int64_t rows = loop_.shape[loop_.rank - 2];
    const int64_t columns = loop_.inner_size();
    tile_columns_ = static_cast<int>(
        std::min<int64_t>(columns, transposes ? kBlock / std::min<int64_t>(rows, kTransposedRows) : kBlock));
    tile_rows_ =
        static_cast<int>(!transposes && columns >= kLongRow ? 1 : std::min<int64_t>(rows, kBlock / tile_columns_));
    tiles_down_ = ceil_div<int64_t>(rows, tile_rows_);
    tiles_across_ = ceil_div<int64_t>(columns, tile_columns_);
    tile_count_ = loop_.count / (rows * columns) * tiles_down_ * tiles_across_;
  }

  // Returns false for a tile that must pass through a block.
  bool copy_directly(void* to, const void* from, int rows, int columns) const {
    const int64_t* to_strides = loop_.strides[0] + loop_.rank - 2;
    const int64_t* from_strides = loop_.strides[1] + loop_.rank - 2;
    if (from_strides[1] == 1) {
      scatter_(to, from, from_strides[0], to_strides[0], to_strides[1], rows, columns);
      return true;
    }
    if (result_size_ != 4 || from_strides[0] != 1 || from_strides[1] == 0 || to_strides[1] != 1) return false;
    transpose(static_cast<float*>(to), to_strides[0], static_cast<const float*>(from), from_strides[1], columns, rows);
    return true;
  }

  void run(const Operands& operands, Fault* fault, int64_t first, int64_t last) const {
    Register registers[Program::kMaxRegisters + 1];
    const void* values[Program::kMaxRegisters + 1];
    for (const Instruction& constant : constants_) {
      values[constant.result] = registers[constant.result].elements;
      const uint64_t bits = constant.immediate;
      const int pair = size_of(constant.domain) == 4 ? 2 : 1;
      std::fill_n(registers[constant.result].elements, ceil_div(tile_rows_ * tile_columns_, pair),
                  pair == 2 ? bits << 32U | bits : bits);
    }
    const int row_axis = loop_.rank - 2;
    int64_t across = first % tiles_across_;
    int64_t down = first / tiles_across_ % tiles_down_;
    int64_t plane = first / tiles_across_ / tiles_down_;
    auto origin = loop_.at(plane, row_axis);
    for (int64_t tile = first; tile < last; ++tile) {
      const int64_t row = down * tile_rows_;
      const int64_t column = across * tile_columns_;
      const auto rows = static_cast<int>(std::min<int64_t>(tile_rows_, loop_.shape[row_axis] - row));
      const auto columns = static_cast<int>(std::min<int64_t>(tile_columns_, loop_.inner_size() - column));
      const auto address = [&](size_t operand, size_t size) {
        const int64_t* strides = loop_.strides[operand] + row_axis;
        return static_cast<std::byte*>(operands.at[operand]) +
               (origin.of[operand] + row * strides[0] + column * strides[1]) * static_cast<int64_t>(size);
      };
      const int64_t* result_strides = loop_.strides[0] + row_axis;
      void* destination = address(0, result_size_);
      const bool is_direct = result_strides[1] == 1 && (rows == 1 || result_strides[0] == columns);

      const bool is_copied = is_copy_ && copy_directly(destination, address(1, result_size_), rows, columns);
      const void* value = destination;
      for (const Action& action : std::span(actions_).first(is_copied ? 0 : actions_.size())) {
        const Instruction& instruction = action.instruction;
        void* result = is_direct && &action == &actions_.back() ? destination : registers[instruction.result].elements;
        if (action.gather != nullptr) {
          const int64_t* strides = loop_.strides[instruction.immediate] + row_axis;
          value =
              action.gather(action.function == nullptr ? result : registers[kStaging].elements,
                            address(instruction.immediate, action.element_size), strides[0], strides[1], rows, columns);
          if (action.function != nullptr)
            action.function({result, value, value, value, rows * columns, &instruction, fault});
        } else {
          action.function({result, values[instruction.a], values[instruction.b], values[instruction.c], rows * columns,
                           &instruction, fault});
        }
        if (action.function != nullptr) value = result;
        values[instruction.result] = value;
      }
      if (value != destination)
        scatter_(destination, value, columns, result_strides[0], result_strides[1], rows, columns);

      if (++across < tiles_across_) continue;
      across = 0;
      if (++down < tiles_down_) continue;
      down = 0;
      origin = loop_.at(++plane, row_axis);
    }
  }

  Loop<kMaxLoopOperands> loop_;
  std::vector<Instruction> constants_;
  std::vector<Action> actions_;
  ScatterBlock scatter_;
  size_t result_size_;
  bool is_copy_;
  int tile_rows_ = 1, tile_columns_ = 1;
  int64_t tiles_down_ = 1, tiles_across_ = 1, tile_count_ = 1;
};

Kernel make_interpreter(const ElementwiseJob& job) { return Interpreter(job); }

}  // namespace
}  // namespace ortmlx::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortmlx::cpu {

steps::Kernel make_kernel(const steps::ElementwiseJob& job) { return ORTMLX_DISPATCH(make_interpreter)(job); }

}  // namespace ortmlx::cpu
#endif
