#include "runtime/options.h"

#include <charconv>
#include <cstdlib>
#include <ranges>
#include <sstream>

namespace ortmlx {
namespace {

struct Setting {
  std::string source;  // How messages name it.
  std::string value;

  [[noreturn]] void refuse(const std::string& valid) const {
    reject(source, " is '", value, "'; valid values: ", valid);
  }

  size_t choice(std::initializer_list<std::string_view> choices) const {
    const auto* found = std::ranges::find(choices, value);
    if (found == choices.end()) refuse(bracketed(choices));
    return found - choices.begin();
  }

  bool flag() const { return choice({"0", "1", "false", "true", "False", "True"}) % 2 == 1; }

  template <class Number>
  Number count() const {
    Number number{};
    const char* end = value.data() + value.size();
    const auto [stop, error] = std::from_chars(value.data(), end, number);
    if (error != std::errc{} || stop != end || value.starts_with('-')) {
      refuse(text("whole numbers from 0 to ", std::numeric_limits<Number>::max()));
    }
    return number;
  }

  std::vector<Setting> parts(char separator) const {
    std::vector<Setting> result;
    std::istringstream stream(value);
    for (std::string part; std::getline(stream, part, separator);) result.push_back({"a part of " + source, part});
    return result;
  }

  std::vector<Options::InputShapes> shapes() const {
    std::vector<Options::InputShapes> runs;
    for (const Setting& run : parts(';')) {
      Options::InputShapes& inputs = runs.emplace_back();
      for (const Setting& input : run.parts(',')) {
        const size_t equals = input.value.rfind('=');
        if (equals == std::string::npos) refuse("lists such as ids=1x128,mask=1x128;ids=8x64,mask=8x64");
        Shape& shape = inputs[input.value.substr(0, equals)];
        for (const Setting& size : Setting{source, input.value.substr(equals + 1)}.parts('x')) {
          shape.push_back(size.count<int>());
        }
      }
    }
    return runs;
  }
};

const char* variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr && *value != '\0' ? value : nullptr;
}

std::string cache_folder(const std::string& given) {
  if (given != "auto") return given;
  if (const char* caches = variable("XDG_CACHE_HOME")) return text(caches, "/onnxruntime-ep-mlx");
  const char* home = variable("HOME");
  return home == nullptr ? "" : text(home, "/.cache/onnxruntime-ep-mlx");
}

struct Definition {
  const char* key;
  const char* fallback;
  const char* meaning;
  void (*read)(const Setting&, Options&);
  const char* alias = "";     // A key of the session's configuration.
  const char* variable = "";  // Of the environment. One that holds "_NO_" turns the option off.
};

using S = const Setting&;

constexpr std::array kDefinitions{
    Definition{"device", "auto",
               "`gpu`, `cpu`, or `auto` for the GPU if the installed MLX has a GPU back end. A GPU that cannot be used "
               "is an error, never a CPU run",
               [](S s, Options& o) { o.device = static_cast<Options::Device>(s.choice({"auto", "gpu", "cpu"})); }},
    Definition{"device_id", "0", "Which of the visible NVIDIA GPUs",
               [](S s, Options& o) { o.gpu.device_id = s.count<int>(); }},
    Definition{"memory", "host",
               "`gpu` keeps bound inputs and outputs [on an NVIDIA GPU](decoders.md#tensors-on-the-gpu)",
               [](S s, Options& o) { o.gpu_memory = s.choice({"host", "gpu"}) == 1; }},
    Definition{"precision", "model",
               "`fp16` keeps the factors and results of a float32 model's products, convolutions and attention in "
               "float16. Sums, norms and softmax are still computed in float32. Values beyond 65504 overflow",
               [](S s, Options& o) { o.half_precision = s.choice({"model", "fp16"}) == 1; }},
    Definition{"allow_tf32", "false",
               "Round the factors of float32 products and convolutions to TF32. When it is off, each is computed as "
               "three TF32 products, which keeps about 21 of float32's 24 bits in every term",
               [](S s, Options& o) { o.gpu.allow_tf32 = s.flag(); }},
    Definition{"deterministic", "false",
               "Equal inputs give equal bits on one machine. On a GPU no kernel is chosen by timing, and scatters run "
               "in order. The CPU is always so",
               [](S s, Options& o) { o.gpu.deterministic = s.flag(); }},
    Definition{"warm_up", "",
               "Shapes to plan, record and tune while the session is made, such as "
               "`ids=1x128,mask=1x128;ids=8x64,mask=8x64`. It serves each partition whose inputs are all named",
               [](S s, Options& o) { o.warm_up = s.shapes(); }},
    Definition{"tuning_cache", "auto",
               "The folder that remembers which GPU kernels were fastest, or empty for none. `auto` is "
               "`onnxruntime-ep-mlx` in `$XDG_CACHE_HOME` or `~/.cache`. It can be deleted at any time",
               [](S s, Options& o) { o.gpu.tuning_cache = cache_folder(s.value); }},
    Definition{
        "cache_limit_bytes", "2147483648",
        "Plans beyond this are evicted, least recently used first. It counts plans and the working memory of "
        "one run, not weights. The latest plan of each segment is always kept, and at most about a thousand others",
        [](S s, Options& o) { o.cache_limit_bytes = s.count<size_t>(); }, "ep.mlx.cache_limit_bytes"},
    Definition{"max_loop_trips", "10000000",
               "A Loop that goes on longer fails. ONNX Runtime cannot cancel a node once it runs",
               [](S s, Options& o) { o.max_loop_trips = s.count<int64_t>(); }},
    Definition{"enable_compile", "true", "Replay hot plans as CUDA graphs, or compile them with MLX on Metal",
               [](S s, Options& o) { o.gpu.replays = s.flag(); }, "ep.mlx.enable_compile",
               "ONNXRUNTIME_EP_MLX_NO_COMPILE"},
    Definition{"backend", "tuned",
               "`plain` runs MLX's own kernels. It is the reference for tests, and very slow on x86 CPUs",
               [](S s, Options& o) { o.plain = s.choice({"tuned", "plain"}) == 1; }},
    Definition{"verbose", "false", "Log partitions and plans as warnings, so that they show",
               [](S s, Options& o) { o.verbose = s.flag(); }, "", "ONNXRUNTIME_EP_MLX_VERBOSE"},
    Definition{"claim_debug", "false", "The same for each declined node and its reason",
               [](S s, Options& o) { o.claim_debug = s.flag(); }, "", "ONNXRUNTIME_EP_MLX_CLAIM_DEBUG"},
    Definition{"trace", "", "A file to write a [timeline](tools.md#timelines) to",
               [](S s, Options& o) { o.trace = s.value; }, "", "ONNXRUNTIME_EP_MLX_TRACE"},
};

Setting setting_for(const Definition& option, const SessionEntries& entries) {
  const std::string source = text("option '", option.key, "'");
  for (const std::string& key : {text(kOptionPrefix, option.key), std::string(option.alias)}) {
    if (entries.contains(key)) return {source, entries.at(key)};
  }
  const char* value = variable(option.variable);
  if (value == nullptr) return {source, option.fallback};
  Setting setting{option.variable, value};
  if (setting.source.contains("_NO_")) setting.value = setting.flag() ? "0" : "1";
  return setting;
}

}  // namespace

Options Options::parse(const SessionEntries& entries) {
  const auto keys = kDefinitions | std::views::transform(&Definition::key);
  for (const auto& [key, value] : entries) {
    if (key.starts_with(kOptionPrefix) && !std::ranges::contains(keys, key.substr(kOptionPrefix.size()))) {
      reject("unknown option '", key.substr(kOptionPrefix.size()), "'; valid options: ", bracketed(keys));
    }
  }
  Options options;
  for (const Definition& option : kDefinitions) option.read(setting_for(option, entries), options);
  return options;
}

// For the docs, a line for each option: key, default, meaning, alias and variable, separated by tabs.
extern "C" const char* ortmlx_list_options() {
  static const std::string listing = [] {
    std::string lines;
    for (const Definition& o : kDefinitions) {
      lines += text(o.key, '\t', o.fallback, '\t', o.meaning, '\t', o.alias, '\t', o.variable, '\n');
    }
    return lines;
  }();
  return listing.c_str();
}

}  // namespace ortmlx
