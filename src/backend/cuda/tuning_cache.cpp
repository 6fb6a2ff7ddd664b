#include "backend/cuda/tuning_cache.h"

#include <filesystem>
#include <fstream>
#include <random>

#include "core/error.h"

namespace ortmlx::cuda {

size_t remembered_choice(const std::string& folder, const std::string& key, size_t count,
                         const std::function<size_t()>& choose) {
  if (folder.empty()) return choose();
  const std::string path = text(folder, '/', std::hex, std::hash<std::string>()(key));
  size_t choice = 0;
  if (std::ifstream(path) >> choice && choice < count) return choice;

  choice = choose();
  const std::string partial = text(path, '.', std::random_device()());
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (std::ofstream(partial) << choice << std::flush) std::filesystem::rename(partial, path, error);
  std::filesystem::remove(partial, error);
  return choice;
}

}  // namespace ortmlx::cuda
