# Finds MLX in the Python environment, and fetches the headers that no wheel carries.
find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)

# Sets `result` to the folder of an installed namespace package that holds `file`, or to nothing.
function(find_python_folder result package file)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import os, sys; print(next((f for p in sys.path if os.path.exists((f := p + '/${package}') + '/${file}')), ''))"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

find_python_folder(mlx_root mlx include/mlx/mlx.h)
if(NOT mlx_root)
  message(FATAL_ERROR "MLX is not installed for ${Python_EXECUTABLE}; pyproject.toml names the version.")
endif()
# MLX's own CMake package would demand a CUDA toolkit and cuDNN.
add_library(mlx SHARED IMPORTED)
set_target_properties(mlx PROPERTIES
  IMPORTED_LOCATION ${mlx_root}/lib/libmlx${CMAKE_SHARED_LIBRARY_SUFFIX}
  INTERFACE_INCLUDE_DIRECTORIES ${mlx_root}/include)

if(NOT ORTMLX_HEADERS)
  set(ORTMLX_HEADERS ${CMAKE_BINARY_DIR}/headers/include)
  if(NOT EXISTS ${ORTMLX_HEADERS}/ankerl/unordered_dense.h)
    execute_process(
      COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/fetch_headers.py ${CMAKE_BINARY_DIR}/headers
      COMMAND_ERROR_IS_FATAL ANY)
  endif()
endif()

find_program(ccache ccache)
if(ccache)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_SLOPPINESS=pch_defines,time_macros ${ccache})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${ccache})
endif()
