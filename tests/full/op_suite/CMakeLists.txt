# The CPU backends and their ops' tests alone, which can be cross-built with no Arm library but the compiler's own.
cmake_minimum_required(VERSION 3.22)
project(handspun_op_suite LANGUAGES C CXX)

get_filename_component(root ../../.. ABSOLUTE)
include(${root}/cmake/compiler.cmake)
include_directories(${root})
find_package(OpenMP REQUIRED COMPONENTS CXX)

set(BUILD_GMOCK OFF CACHE BOOL "")
add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL)
target_compile_options(gtest PRIVATE -O0)

handspun_library(handspun_ops ${root}/model/ops/*.cpp
                 ${root}/base/log.cpp ${root}/base/machine.cpp ${root}/base/text.cpp)
target_compile_definitions(handspun_ops PUBLIC FMT_HEADER_ONLY)
add_subdirectory(${root}/cpu cpu EXCLUDE_FROM_ALL)
add_subdirectory(${root}/tests/ops ops)

set(tests backends.cpp backend_test.cpp bf16_test.cpp narrow_weights_test.cpp)
list(TRANSFORM tests PREPEND ${root}/tests/cpu/)
add_executable(op_suite ${tests})
target_link_libraries(op_suite PRIVATE handspun_op_suite handspun_cpu GTest::gtest_main)

# An object file that takes the place of the AVX-512 build, and runs without those instructions.
if(AVX512_KERNELS)
  target_sources(op_suite PRIVATE ${AVX512_KERNELS})
  target_compile_options(handspun_cpu PRIVATE "-D__builtin_cpu_supports(feature)=true")
endif()

enable_testing()
add_test(NAME op_suite COMMAND op_suite)
