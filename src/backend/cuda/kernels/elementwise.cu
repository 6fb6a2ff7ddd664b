// Interprets elementwise programs. A thread runs each instruction on several neighbouring elements, with the
// program's registers in shared memory.
#include <span>

#include "backend/cuda/kernels/device.cuh"

namespace ortmlx::cuda {
namespace {

constexpr int kRegisterBytes = 32;

// A loop over runs of elements. An extra operand counts the position of each run within its row.
struct Plan {
  static constexpr int kColumn = kMaxLoopOperands;

  Loop<kMaxLoopOperands + 1> runs;
  int64_t lane_strides[kMaxLoopOperands];
  int64_t row_length;
  Program program;
};

// The padding keeps the threads of a warp in different banks.
ORTMLX_ANYWHERE int bytes_per_thread(const Program& program) { return program.registers * kRegisterBytes + 16; }

// Word is as wide as the widest domain of the program.
template <class Word>
class Interpreter {
 public:
  static constexpr int kLanes = kRegisterBytes / sizeof(Word);

  ORTMLX_DEVICE Interpreter(const Plan& plan, const Operands& operands, Fault* fault)
      : plan_(plan),
        operands_(operands),
        fault_(fault),
        registers_(shared_memory<char>() + threadIdx.x * bytes_per_thread(plan.program)) {}

  ORTMLX_DEVICE void seek(int64_t run) {
    at_ = plan_.runs.at(run);
    count_ = static_cast<int>(min(plan_.row_length - at_.of[Plan::kColumn], int64_t{kLanes}));
  }

  ORTMLX_DEVICE void run() {
    const Program& program = plan_.program;
    for (int i = 0; i < program.length; ++i) execute(program.instructions[i]);
    with_storage(program.stored_type, [&]<class S, class T>(S, T) {
      store(operands_.get<S>(0) + at_.of[0], converted<S>(read<T>(program.instructions[program.length - 1].result)),
            count_, plan_.lane_strides[0]);
    });
  }

 private:
  static constexpr bool kIsWide = sizeof(Word) == 8;

  // Calls `use` with values of the C++ types in which `type` is stored and computed.
  template <class Use>
  static ORTMLX_DEVICE void with_storage(Type type, Use use) {
    switch (type) {
      case Type::f16: return use(half{}, float{});
      case Type::bf16: return use(bfloat16{}, float{});
      case Type::f32: return use(float{}, float{});
      case Type::boolean: return use(bool{}, int32_t{});
      case Type::u8: return use(uint8_t{}, int32_t{});
      case Type::i8: return use(int8_t{}, int32_t{});
      case Type::u16: return use(uint16_t{}, int32_t{});
      case Type::i16: return use(int16_t{}, int32_t{});
      case Type::i32: return use(int32_t{}, int32_t{});
      default: break;
    }
    if constexpr (kIsWide) {
      if (type == Type::f64) use(double{}, double{});
      else if (type == Type::u32) use(uint32_t{}, int64_t{});
      else use(int64_t{}, int64_t{});
    }
  }

  template <class Use>
  static ORTMLX_DEVICE void in_domain(Type domain, Use use) {
    with_domain(domain, [&]<class T>(T) {
      if constexpr (sizeof(T) <= sizeof(Word)) use(T{});
    });
  }

  template <class T>
  ORTMLX_DEVICE T* lanes(int index) const {
    return reinterpret_cast<T*>(registers_ + index * kRegisterBytes);
  }

  template <class T>
  ORTMLX_DEVICE Pack<T, kLanes> read(int index) const {
    return read_pack<Pack<T, kLanes>>(lanes<T>(index));
  }

  template <class T>
  ORTMLX_DEVICE void write(int index, const Pack<T, kLanes>& values) const {
    move_pack<Pack<T, kLanes>>(lanes<T>(index), &values);
  }

  // Indexing by a variable would move all offsets to local memory.
  ORTMLX_DEVICE int64_t offset_of(int operand) const {
    int64_t offset = 0;
#pragma unroll
    for (int i = 1; i < kMaxLoopOperands; ++i) offset = i == operand ? at_.of[i] : offset;
    return offset;
  }

  ORTMLX_DEVICE void execute(const Instruction& in) {
    // Registers are reused for other types, so no access may be moved past another instruction's.
    asm volatile("" ::: "memory");
    if (in.opcode == Opcode::load) {
      const auto operand = static_cast<int>(in.immediate);
      with_storage(in.type, [&]<class S, class T>(S, T) {
        const S* from = operands_.get<S>(operand) + offset_of(operand);
        write(in.result, converted<T>(load<kLanes>(from, count_, plan_.lane_strides[operand])));
      });
    } else if (in.opcode == Opcode::narrow) {
      with_storage(in.type,
                   [&]<class S, class T>(S, T) { write(in.result, converted<T>(converted<S>(read<T>(in.a)))); });
    } else {
      in_domain(in.domain, [&]<class T>(T) { compute<T>(in); });
    }
    asm volatile("" ::: "memory");
  }

  template <class T>
  ORTMLX_DEVICE void compute(const Instruction& in) {
    Pack<T, kLanes> y;
    switch (in.opcode) {
      case Opcode::constant:
#pragma unroll
        for (T& value : y.at) memcpy(&value, &in.immediate, sizeof value);
        return write(in.result, y);
      case Opcode::convert:
        return in_domain(in.type, [&]<class U>(U) { write(in.result, converted<T>(read<U>(in.a))); });
      case Opcode::select:
#pragma unroll
        for (int i = 0; i < kLanes; ++i) y.at[i] = lanes<T>(lanes<int32_t>(in.a)[i] != 0 ? in.b : in.c)[i];
        return write(in.result, y);
      case Opcode::activate:
        if constexpr (std::is_floating_point_v<T>) {
          y = read<T>(in.a);
          activate(y, static_cast<Activation>(in.immediate));
          write(in.result, y);
        }
        return;
      case Opcode::check_index:
      case Opcode::check_position:
      case Opcode::check_nonzero:
        for (int i = 0; i < count_; ++i) lanes<T>(in.result)[i] = checked(in, lanes<T>(in.a)[i], *fault_);
        return;
      case Opcode::Add: return apply_at_once<T>(Opcode::Add, in);
      case Opcode::Subtract: return apply_at_once<T>(Opcode::Subtract, in);
      case Opcode::Multiply: return apply_at_once<T>(Opcode::Multiply, in);
      case Opcode::Maximum: return apply_at_once<T>(Opcode::Maximum, in);
      case Opcode::Minimum: return apply_at_once<T>(Opcode::Minimum, in);
      case Opcode::Square: return apply_at_once<T>(Opcode::Square, in);
      default:
        // The rest are too many and too long to unroll.
        with_function<T>(in.opcode, [&](auto function) {
#pragma unroll 1
          for (int i = 0; i < count_; ++i) {
            const auto value = function(lanes<T>(in.a)[i], lanes<T>(in.b)[i]);
            lanes<std::remove_const_t<decltype(value)>>(in.result)[i] = value;
          }
        });
    }
  }

  template <class T>
  ORTMLX_DEVICE void apply_at_once(Opcode opcode, const Instruction& in) {
    auto a = read<T>(in.a);
    const auto b = read<T>(in.b);
    with_function<T>(opcode, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) a.at[i] = static_cast<T>(function(a.at[i], b.at[i]));
    });
    write(in.result, a);
  }

  const Plan& plan_;
  const Operands& operands_;
  Fault* fault_;
  char* registers_;
  Offsets<kMaxLoopOperands + 1> at_;
  int count_;
};

template <class Word>
__global__ __launch_bounds__(128) void interpret(const __grid_constant__ Plan plan,
                                                 const __grid_constant__ Operands operands, Fault* fault) {
  Interpreter<Word> interpreter(plan, operands, fault);
  interpreter.seek(first_item());
  await_inputs();
  for (int64_t run = first_item(); run < plan.runs.count;) {
    interpreter.run();
    if ((run += item_stride()) < plan.runs.count) interpreter.seek(run);
  }
}

// The commonest program by far: a sum or product of two float tensors, here in whole, aligned vectors.
template <class T>
__global__ __launch_bounds__(256) void combine_two(const __grid_constant__ Plan plan,
                                                   const __grid_constant__ Operands operands) {
  using Vector = Pack<T, kVector<T>>;
  const bool adds = plan.program.instructions[2].opcode == Opcode::Add;
  auto at = plan.runs.at(first_item());
  await_inputs();
  for (int64_t run = first_item(); run < plan.runs.count;) {
    auto y = converted<float>(read_pack<Vector>(operands.get<T>(1) + at.of[1]));
    const auto x = converted<float>(read_pack<Vector>(operands.get<T>(2) + at.of[2]));
#pragma unroll
    for (int i = 0; i < kVector<T>; ++i) y.at[i] = adds ? y.at[i] + x.at[i] : y.at[i] * x.at[i];
    const Vector result = converted<T>(y);
    move_pack<Vector>(operands.get<T>(0) + at.of[0], &result);
    if ((run += item_stride()) < plan.runs.count) at = plan.runs.at(run);
  }
}

bool combines_two(const ElementwiseJob& job) {
  const Type type = job.program.stored_type;
  const Instruction* code = job.program.instructions;
  bool fits = is_single_or_half(type) && job.program.length == 3 &&
              (code[2].opcode == Opcode::Add || code[2].opcode == Opcode::Multiply) && code[2].a != code[2].b &&
              job.loop.inner_size() % vector_length(type) == 0;
  for (int operand = 0; fits && operand < 3; ++operand) {
    fits = job.loop.inner_stride(operand) == 1 &&
           (operand == 2 || (code[operand].opcode == Opcode::load && code[operand].type == type));
    for (int axis = 0; axis + 1 < job.loop.rank; ++axis)
      fits &= job.loop.strides[operand][axis] % vector_length(type) == 0;
  }
  return fits;
}

Plan plan_for(const ElementwiseJob& job, int lanes) {
  const auto& loop = job.loop;
  const int last = loop.rank - 1;
  Plan plan{.runs = {.rank = loop.rank}, .row_length = loop.inner_size(), .program = job.program};
  auto& runs = plan.runs;
  std::ranges::copy(loop.shape, runs.shape);
  runs.shape[last] = ceil_div<int64_t>(plan.row_length, lanes);
  runs.count = loop.count / plan.row_length * runs.shape[last];
  runs.strides[Plan::kColumn][last] = lanes;
  int across = last;
  for (int operand = 0; operand < kMaxLoopOperands; ++operand) {
    const int64_t* strides = loop.strides[operand];
    std::ranges::copy(loop.strides[operand], runs.strides[operand]);
    plan.lane_strides[operand] = strides[last];
    runs.strides[operand][last] *= lanes;
    if (across == last && std::abs(strides[last]) > 1) across = std::find(strides, strides + last, 1) - strides;
  }
  // If an operand is contiguous along another axis, neighbouring threads follow that one.
  const auto move_last = [&](int64_t* values) {
    std::rotate(values + across, values + across + 1, values + loop.rank);
  };
  move_last(runs.shape);
  for (auto& strides : runs.strides) move_last(strides);
  return plan;
}

Kernel interpreter_for(const ElementwiseJob& job) {
  const bool is_wide = std::ranges::any_of(std::span(job.program.instructions, job.program.length),
                                           [](const Instruction& in) { return size_of(in.domain) == 8; });
  const Plan plan = plan_for(job, is_wide ? Interpreter<uint64_t>::kLanes : Interpreter<uint32_t>::kLanes);
  const int threads = job.program.registers <= 12 ? 128 : 64;
  const Grid grid = Grid::covering(plan.runs.count, threads, threads * bytes_per_thread(job.program));
  return [=](const Operands& operands, const steps::Frame& frame) {
    Frame::of(frame).queue.launch(is_wide ? interpret<uint64_t> : interpret<uint32_t>, grid, plan, operands,
                                  frame.fault);
  };
}

}  // namespace

Kernel make_kernel(const ElementwiseJob& job) {
  Kernel general = interpreter_for(job);
  if (!combines_two(job)) return general;
  const Plan plan = plan_for(job, vector_length(job.program.stored_type));
  const Kernel aligned = with_float_type(job.program.stored_type, [&]<class T>(T) {
    return bind_job(combine_two<T>, Grid::covering(plan.runs.count, 256), plan);
  });
  return [=](const Operands& operands, const steps::Frame& frame) {
    (alignment_of(operands) >= kVectorBytes ? aligned : general)(operands, frame);
  };
}

}  // namespace ortmlx::cuda
