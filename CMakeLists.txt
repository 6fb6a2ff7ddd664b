cmake_minimum_required(VERSION 4.4)
file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(ortmlx VERSION ${version} LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "GCC ${CMAKE_CXX_COMPILER_VERSION} is too old. Install GCC 16, and name it in CXX.")
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(ORTMLX_CUDA "$ENV{ORTMLX_CUDA}" CACHE STRING "ON, OFF, or empty to build the CUDA back end if nvcc is found")
set(ORTMLX_HEADERS "" CACHE PATH "Include folder with what tools/fetch_headers.py lists; fetched if empty")
set(ORTMLX_SANITIZE "" CACHE STRING "A value for -fsanitize=")

include(cmake/dependencies.cmake)

# The layout of MLX's classes depends on NDEBUG, so every build type needs it.
add_compile_definitions(NDEBUG)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(ORTMLX_SANITIZE)
  add_compile_options(-fsanitize=${ORTMLX_SANITIZE} -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${ORTMLX_SANITIZE})
  set(sanitizer_level -O1)  # Instrumented kernels take very long to optimise.
endif()
include_directories(src)
include_directories(SYSTEM ${ORTMLX_HEADERS} ${ORTMLX_HEADERS}/onnxruntime/core/session)

# Installed beside mlx/ in site-packages.
if(APPLE)
  set(CMAKE_INSTALL_RPATH "@loader_path;@loader_path/../mlx/lib")
else()
  set(CMAKE_INSTALL_RPATH "$ORIGIN;$ORIGIN/../mlx/lib;$ORIGIN/../nvidia/cu13/lib")
  # The MLX thread outlives every session, so its code must stay loaded.
  add_link_options(LINKER:-z,nodelete LINKER:-Bsymbolic-functions)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)
endif()

file(GLOB kernel_sources CONFIGURE_DEPENDS src/backend/cpu/kernels/*.cpp)
add_library(ortmlx_cpu_kernels OBJECT ${kernel_sources})
target_compile_options(ortmlx_cpu_kernels PRIVATE -O3 ${sanitizer_level} -Wno-attributes -fno-math-errno -fno-trapping-math -fno-strict-aliasing)
target_compile_definitions(ortmlx_cpu_kernels PRIVATE HWY_HEADER_ONLY)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(ortmlx_cpu_kernels PRIVATE "HWY_DISABLED_TARGETS=~(HWY_SSE2|HWY_AVX2|HWY_AVX3|HWY_EMU128|HWY_SCALAR)")
else()
  target_compile_definitions(ortmlx_cpu_kernels PRIVATE HWY_COMPILE_ONLY_STATIC)
endif()

file(GLOB core_sources CONFIGURE_DEPENDS
  src/core/*.cpp src/tape/*.cpp src/fused/*.cpp src/passes/*.cpp src/graph/*.cpp src/ops/*.cpp
  src/runtime/*.cpp src/backend/plain/*.cpp src/backend/steps/*.cpp src/backend/cpu/*.cpp)
add_library(ortmlx_core SHARED ${core_sources})
target_compile_options(ortmlx_core PRIVATE -O2 ${sanitizer_level})
target_link_libraries(ortmlx_core PUBLIC mlx Threads::Threads ${CMAKE_DL_LIBS} PRIVATE ortmlx_cpu_kernels)
target_precompile_headers(ortmlx_core PRIVATE <mlx/mlx.h> <mlx/primitives.h> <ankerl/unordered_dense.h> <map> <mutex> <sstream>)

file(GLOB plugin_sources CONFIGURE_DEPENDS src/ort/*.cpp)
add_library(onnxruntime_mlx_ep SHARED ${plugin_sources})
set_target_properties(onnxruntime_mlx_ep PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_compile_definitions(onnxruntime_mlx_ep PRIVATE ORTMLX_VERSION="${PROJECT_VERSION}")
target_link_libraries(onnxruntime_mlx_ep PRIVATE ortmlx_core)

install(TARGETS ortmlx_core onnxruntime_mlx_ep LIBRARY DESTINATION onnxruntime_ep_mlx)

# For programs without Python. The wheels keep what MLX links to, and the headers that it compiles with, beside it.
file(GLOB mlx_folders ${mlx_root} ${mlx_root}_*.libs)
install(DIRECTORY ${mlx_folders} DESTINATION . COMPONENT mlx EXCLUDE_FROM_ALL)

include(cmake/cuda.cmake)
