#include "fused/cached_attention.h"

#include "backend/steps/primitives.h"

namespace ortmlx::steps {

void schedule_cached_attention(Builder& builder, const array& node) {
  const auto& settings = static_cast<const fused::CachedAttention&>(node.primitive()).settings;
  const Arrays& inputs = node.inputs();
  const Arrays outputs = node.outputs();
  const Type type = builder.target().storage(type_of(node));
  for (const array& output : outputs) builder.bind(output, builder.allocate(type, output.shape()));
  if (outputs[0].size() == 0) return;

  CacheJob job{};
  job.batch = inputs[0].shape(0);
  job.heads = inputs[0].shape(1);
  job.queries = inputs[0].shape(2);
  job.size = inputs[0].shape(3);
  job.cache_heads = inputs[1].shape(1);
  job.added = inputs[1].shape(2);
  job.window = settings.window;
  job.scale = static_cast<float>(settings.scale);
  job.softcap = static_cast<float>(settings.softcap);
  job.type = type;
  job.cache_type = type_of(node);
  job.causal = settings.causal;
  job.interleaved = settings.interleaved;
  job.has_sinks = settings.has_sinks;
  job.has_bias = settings.has_bias;
  job.zero_undefined_rows = settings.zero_undefined_rows;

  const View& table = builder.view(inputs[3]);
  std::vector<View> operands{builder.view(outputs[0]), builder.allocate(type, outputs[0].shape()),
                             table.narrowed(0, 0, 1), table.narrowed(0, 1, 1),
                             builder.dense(builder.view(inputs[4]), Type::i32)};
  for (int i = 0; i < 3; ++i) {
    const View rows = inputs[i].size() == 0 ? View{} : builder.with_contiguous_rows(builder.view(inputs[i]), type, 8);
    if (rows) std::copy_n(rows.strides.begin(), 3, job.strides[i]);
    operands.push_back(rows);
  }
  for (const int i : {5, 6})
    operands.push_back(settings.rotates ? builder.dense(builder.view(inputs[i]), type) : View{});
  operands.push_back(settings.has_sinks ? builder.dense(builder.view(inputs.back()), type) : View{});
  operands.push_back(settings.has_bias ? builder.with_contiguous_rows(builder.view(inputs.back()), type) : View{});
  if (settings.has_bias) std::copy_n(operands.back().strides.begin(), 3, job.bias_strides);
  if (settings.rotates) {
    job.angles = inputs[5].shape(0);
    job.pairs = inputs[5].shape(1);
    job.check = static_cast<int64_t>(builder.add_check(settings.positions));
  }
  builder.target().attend(builder, job, std::move(operands));
}

}  // namespace ortmlx::steps
