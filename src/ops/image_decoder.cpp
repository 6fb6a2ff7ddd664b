// ImageDecoder, through the system's Leptonica: the one small library that reads all of ONNX's formats.
#include <dlfcn.h>

#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

struct Pix;

// Loaded on demand, so that only those who decode images need it.
class Leptonica {
  void* library_ = open();

  static void* open() {
    for (const char* name : {"libleptonica.so.6", "liblept.so.5", "libleptonica.6.dylib"}) {
      if (void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return library;
    }
    reject("it needs the Leptonica library. Install it, for example with: apt install libleptonica-dev");
  }

  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(dlsym(library_, name));
  }

 public:
  Pix* (*read)(const uint8_t*, size_t) = find<Pix*(const uint8_t*, size_t)>("pixReadMem");
  Pix* (*to_rgb)(Pix*) = find<Pix*(Pix*)>("pixConvertTo32");
  int (*width)(Pix*) = find<int(Pix*)>("pixGetWidth");
  int (*height)(Pix*) = find<int(Pix*)>("pixGetHeight");
  uint32_t* (*pixels)(Pix*) = find<uint32_t*(Pix*)>("pixGetData");
  void (*destroy)(Pix**) = find<void(Pix**)>("pixDestroy");
};

HostTensor decode(const Leptonica& library, const HostTensor& file, std::string_view format) {
  constexpr size_t kShortestHeader = 12;
  const auto owned = [&](Pix* image) {
    if (image == nullptr) reject("the bytes are not a whole BMP, JPEG, JPEG 2000, PNG, PNM, TIFF or WebP image");
    return std::shared_ptr<Pix>(image, [&](Pix* released) { library.destroy(&released); });
  };
  const auto stored = owned(file.size() < kShortestHeader ? nullptr : library.read(file.data<uint8_t>(), file.size()));
  const auto image = owned(library.to_rgb(stored.get()));
  const bool is_gray = format == "Grayscale";
  const bool is_bgr = format == "BGR";
  HostTensor result =
      HostTensor::allocate(Type::u8, {library.height(image.get()), library.width(image.get()), is_gray ? 1 : 3});
  auto* to = result.data<uint8_t>();
  for (const uint32_t pixel : std::span(library.pixels(image.get()), result.count() / result.shape[2])) {
    const uint32_t red = pixel >> 24U;
    const uint32_t green = pixel >> 16U & 255U;
    const uint32_t blue = pixel >> 8U & 255U;
    if (is_gray) {
      *to++ = (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16U;  // The luma of ITU-R 601.
    } else {
      for (const uint32_t value : {is_bgr ? blue : red, green, is_bgr ? red : blue}) *to++ = value;
    }
  }
  return result;
}

}  // namespace

void declare_image_decoder(Registry& op) {
  op("ImageDecoder").on_host([](const Node& node) {
    static const Leptonica library;
    return [format = node.choice("pixel_format", {"RGB", "BGR", "Grayscale"})](const HostCall& in) -> HostValues {
      return {decode(library, in[0], format)};
    };
  });
}

}  // namespace ortmlx::ops
