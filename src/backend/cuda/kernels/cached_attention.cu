// Appends to caches, and attends over them one query at a time. Lengths and addresses are read from memory, so
// one recording serves every step of a conversation.
#include "backend/cuda/kernels/caches.cuh"

namespace ortmlx::cuda {
namespace {

using Job = CacheJob;

constexpr int kThreads = 256;
constexpr int kKeysAtOnce = 4;
constexpr int kFewestKeysPerBlock = 128;

struct Plan {
  Job job;
  int splits;  // The most blocks that share the keys of one query.
  int team;    // The threads that share one key.

  ORTMLX_ANYWHERE int64_t units() const { return int64_t{job.batch} * job.queries * job.heads; }
};

// A warp takes each row of the new queries, keys and values.
template <class T>
__global__ __launch_bounds__(kThreads) void append(const __grid_constant__ Plan plan,
                                                   const __grid_constant__ Operands operands, Fault* fault) {
  const Job& job = plan.job;
  await_inputs();
  const int* last_rows = operands.get<int>(Job::kLastRows);
  const int heads = job.heads + (job.added > 0 ? 2 * job.cache_heads : 0);
  const int lane = threadIdx.x % kWarp;
  for (int64_t row = first_item() / kWarp; row < int64_t{job.batch} * job.queries * heads;
       row += item_stride() / kWarp) {
    const int64_t token = quotient(row, heads);
    const int sequence = quotient(token, job.queries);
    const int position = token - int64_t{sequence} * job.queries;
    int head = row - token * heads;
    const int which = head < job.heads ? 0 : (head < job.heads + job.cache_heads ? 1 : 2);
    const int last_row = last_rows[sequence];
    T* to = operands.get<T>(Job::kRotated) + job.row_of(sequence, position, head);
    T* echo = nullptr;
    if (which > 0) {
      head -= job.heads + (which - 1) * job.cache_heads;
      const Cache& cache = *operands.get<Cache>(Job::kRotated + which);
      const int64_t index = int64_t{sequence} * job.cache_heads + head;
      to = reinterpret_cast<T*>(cache.present) +
           (index * cache.present_capacity + rows_before(last_row, job.added) + position) * job.size;
      if (cache.echo != nullptr) echo = reinterpret_cast<T*>(cache.echo) + (index * job.added + position) * job.size;
    }
    const T* from = job.new_row<T>(operands, Job::kQueries + which, sequence, head, position);
    const int pairs = which < 2 ? job.pairs : 0;
    const int64_t angle = job.first_angle(last_row, position, *fault);
    for (int pair = lane; pair < pairs; pair += kWarp) {
      job.rotate_pair(to, from, operands.get<T>(Job::kCosines) + angle, operands.get<T>(Job::kSines) + angle, pair);
    }
    for (int i = 2 * pairs + lane; i < job.size; i += kWarp) to[i] = from[i];
    __syncwarp();
    for (int i = lane; echo != nullptr && i < job.size; i += kWarp) echo[i] = to[i];
  }
  carry_over<T>(job, *operands.get<Cache>(Job::kKeyCache), last_rows);
  carry_over<T>(job, *operands.get<Cache>(Job::kValueCache), last_rows);
}

// Each team of threads takes keys of its own, and each thread kEach elements of them.
template <class T, int kEach>
__global__ __launch_bounds__(kThreads) void attend(const __grid_constant__ Plan plan,
                                                   const __grid_constant__ Operands operands, unsigned* counters) {
  const Job& job = plan.job;
  const int unit = blockIdx.x / plan.splits;
  const int split = blockIdx.x % plan.splits;
  const int head = unit % job.heads;
  const int query = unit / job.heads % job.queries;
  const int sequence = unit / job.heads / job.queries;
  const int teams = kThreads / plan.team;
  const int team = threadIdx.x / plan.team;
  const int column = threadIdx.x % plan.team * kEach;
  await_inputs();

  const int last_row = operands.get<int>(Job::kLastRows)[sequence];
  const auto rows = [&](int operand) {
    const Cache& cache = *operands.get<Cache>(operand);
    return reinterpret_cast<const T*>(cache.present) + column +
           (int64_t{sequence} * job.cache_heads + head / job.group()) * cache.present_capacity * job.size;
  };
  const T* keys = rows(Job::kKeyCache);
  const T* values = rows(Job::kValueCache);
  const auto asked = converted<float>(
      load<kEach>(operands.get<T>(Job::kRotated) + int64_t{unit} * job.size + column, job.size - column));
  const T* bias = job.bias_row<T>(operands, sequence, head, query);
  const Sight sight = job.sight(last_row);
  const int first = sight.first(query, last_row + 1);
  const int count = sight.last(query, last_row + 1) - first;
  const int share = max(ceil_div(count, plan.splits), int{kFewestKeysPerBlock});
  const int parts = ceil_div(count, share);
  if (split >= parts) return;
  const int end = first + min((split + 1) * share, count);

  // Nothing may unpack a row before all are on their way.
  using Words = Pack<uint32_t, kEach * sizeof(T) / 4>;
  const auto read_words = [&](const T* from) {
    Words words{};
#pragma unroll
    for (int i = 0; i < kEach; i += kVector<T>) {
      if (column + i < job.size) move_pack<Pack<uint32_t, 4>>(words.at + i * sizeof(T) / 4, from + i);
    }
    return words;
  };
  Pack<float, kEach> sums{};
  float peak = -INFINITY;
  float total = 0;
  for (int start = first + split * share; start < end; start += kKeysAtOnce * teams) {
    Words key[kKeysAtOnce];
    Words value[kKeysAtOnce];
    float scores[kKeysAtOnce];
#pragma unroll
    for (int i = 0; i < kKeysAtOnce; ++i) {
      const int64_t row = min(start + i * teams + team, end - 1);
      key[i] = read_words(keys + row * job.size);
      value[i] = read_words(values + row * job.size);
      scores[i] = job.has_bias ? static_cast<float>(bias[row]) : 0;
    }
    float top = peak;
#pragma unroll
    for (int i = 0; i < kKeysAtOnce; ++i) {
      const auto x = read_pack<Pack<T, kEach>>(&key[i]);
      float product = 0;
#pragma unroll
      for (int j = 0; j < kEach; ++j) product += asked.at[j] * static_cast<float>(x.at[j]);
#pragma unroll
      for (int step = 1; step < kWarp; step *= 2) {
        if (step < plan.team) product += __shfl_xor_sync(kWholeWarp, product, step);
      }
      scores[i] = start + i * teams + team < end ? job.score(product) + scores[i] : -INFINITY;
      top = fmaxf(top, scores[i]);
    }
    const float older = fade(peak, top);
    peak = top;
    total *= older;
#pragma unroll
    for (float& sum : sums.at) sum *= older;
#pragma unroll
    for (int i = 0; i < kKeysAtOnce; ++i) {
      const float weight = fade(scores[i], top);
      const auto x = read_pack<Pack<T, kEach>>(&value[i]);
      total += weight;
#pragma unroll
      for (int j = 0; j < kEach; ++j) sums.at[j] += weight * static_cast<float>(x.at[j]);
    }
  }

  float* shared = shared_memory<float>();
  float* peaks = shared + kThreads * kEach;
  float* totals = peaks + kThreads;
  move_pack<Pack<float, kEach>>(shared + threadIdx.x * kEach, &sums);
  if (column == 0) {
    peaks[team] = peak;
    totals[team] = total;
  }
  __syncthreads();
  const Parts scratch = parts_of(job, operands, unit, plan.splits);
  const int first_column = 4 * threadIdx.x;
  if (first_column < job.size) {
    Running<4> running;
#pragma unroll 8
    for (int other = 0; other < teams; ++other) {
      const float* row = shared + other * plan.team * kEach;
      running.merge({read_pack<Pack<float, 4>>(row + first_column), peaks[other], totals[other]});
    }
    if (parts == 1) write_result<T>(job, operands, unit, head, first_column, running);
    else scratch.write(split, first_column, running);
  }
  if (parts > 1 && arrives_last(counters + unit, parts) && first_column < job.size) {
    write_result<T>(job, operands, unit, head, first_column, scratch.merged(parts, first_column));
  }
}

}  // namespace

int cache_splits(const Gpu& gpu, const Job& job) {
  const int64_t blocks = std::min(3 * gpu.multiprocessors, Queue::kCounters);
  return static_cast<int>(std::clamp<int64_t>(blocks / Plan{job, 1, 1}.units(), 1, 16));
}

Kernel make_kernel(const Gpu& gpu, const Job& job) {
  const int each = job.size <= 8 * kWarp ? 8 : 16;
  const Plan plan{job, cache_splits(gpu, job), static_cast<int>(std::bit_ceil<unsigned>(ceil_div(job.size, each)))};
  const int64_t rows = int64_t{job.batch} * job.queries * (job.heads + 2 * job.cache_heads);
  const Grid appending =
      Grid::covering(std::max<int64_t>(rows * kWarp, int64_t{gpu.multiprocessors} * kThreads), kThreads);
  const Grid attending{plan.units() * plan.splits, kThreads, static_cast<int>((each + 2) * kThreads * sizeof(float))};
  const bool is_tiled = is_half(job.type) && job.size <= kWidestHead && job.suits_tiles();
  const Kernel tiled = is_tiled ? make_cached_kernel(job.attention(job.batch, 1)) : nullptr;
  return with_float_type(job.type, [&]<class T>(T) -> Kernel {
    return [=](const Operands& operands, const steps::Frame& frame) {
      Queue& queue = Frame::of(frame).queue;
      queue.launch(append<T>, appending, plan, operands, frame.fault);
      if (tiled) return tiled(operands, frame);
      queue.launch(each == 8 ? attend<T, 8> : attend<T, 16>, attending, plan, operands, queue.counters());
    };
  });
}

}  // namespace ortmlx::cuda
