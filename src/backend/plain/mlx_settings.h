// MLX's switches, set for a scope without touching the user's environment.
#pragma once

#include <mlx/config.h>

namespace ortmlx::plain {

// MLX's defaults round float32 products to TF32, and throw once dynamic shapes overflow its caches.
inline mlx::core::config::ScopedUpdate mlx_settings(bool allow_tf32) {
  return mlx::core::config::scoped_update(
      {{"MLX_ENABLE_TF32", allow_tf32 ? 1 : 0}, {"MLX_ENABLE_CACHE_THRASHING_CHECK", 0}});
}

}  // namespace ortmlx::plain
