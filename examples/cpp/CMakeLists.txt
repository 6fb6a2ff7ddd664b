# cmake -B build -DCMAKE_PREFIX_PATH=<where ONNX Runtime is installed>
cmake_minimum_required(VERSION 4.4)
project(run_model CXX)

find_path(ORT_HEADERS onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)

add_executable(run_model run_model.cpp)
target_compile_features(run_model PRIVATE cxx_std_23)
target_include_directories(run_model PRIVATE ${ORT_HEADERS})
target_link_libraries(run_model PRIVATE ${ORT_LIBRARY})
