// Determinants and inverses, by elimination on the host in float64.
#include <cmath>

#include "ops/registry.h"

namespace ortmlx::ops {
namespace {

// Reduces the square on the left of `rows` to the identity, and returns its determinant, or nothing if it is singular.
std::optional<double> eliminate(std::vector<std::vector<double>>& rows) {
  double determinant = 1;
  for (size_t step = 0; step < rows.size(); ++step) {
    const auto pivot = std::ranges::max_element(rows.begin() + step, rows.end(), {},
                                                [&](const auto& row) { return std::abs(row[step]); });
    std::vector<double>& lead = rows[step];
    std::swap(lead, *pivot);
    const double value = lead[step];
    determinant *= &lead == &*pivot ? value : -value;
    if (value == 0) return std::nullopt;
    for (double& element : lead) element /= value;
    for (std::vector<double>& row : rows) {
      const double factor = &row == &lead ? 0 : row[step];
      for (size_t i = step; factor != 0 && i < row.size(); ++i) row[i] -= factor * lead[i];
    }
  }
  return determinant;
}

HostTensor for_each_matrix(const HostTensor& x, bool inverts) {
  if (x.rank() < 2 || x.shape.back() != x.shape[x.rank() - 2])
    reject("shape ", bracketed(x.shape), " is not of square matrices");
  const int64_t size = x.shape.back();
  const Shape batch(x.shape.begin(), x.shape.end() - 2);
  const std::vector<double> elements = x.as<double>();
  std::vector<double> results;
  auto next = elements.begin();
  for (int64_t matrix = 0; matrix < element_count(batch); ++matrix) {
    std::vector<std::vector<double>> rows;
    for (int64_t i = 0; i < size; ++i, next += size) {
      std::vector<double>& row = rows.emplace_back(next, next + size);
      for (int64_t j = 0; inverts && j < size; ++j) row.push_back(i == j ? 1 : 0);
    }
    const std::optional<double> determinant = eliminate(rows);
    if (!inverts) results.push_back(determinant.value_or(0));
    for (const auto& row : rows) {
      for (auto element = row.begin() + size; element != row.end(); ++element)
        results.push_back(determinant ? *element : NAN);
    }
  }
  return HostTensor::of(x.type, inverts ? x.shape : batch, results);
}

}  // namespace

void declare_linear_algebra(Registry& op) {
  op("Det").host_step([](const HostCall& in) -> HostValues { return {for_each_matrix(in[0], /*inverts=*/false)}; });
  op("Inverse", kMicrosoft).host_step([](const HostCall& in) -> HostValues {
    return {for_each_matrix(in[0], /*inverts=*/true)};
  });
}

}  // namespace ortmlx::ops
