cmake_minimum_required(VERSION 3.18...3.31)
project(gpuarr LANGUAGES CXX)

option(GPUARR_WERROR "Treat compiler warnings as errors" OFF)
option(GPUARR_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(GPUARR_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g)
  add_link_options(-fsanitize=address,undefined)
endif()

set(warnings -Wall -Wextra -Wshadow $<$<BOOL:${GPUARR_WERROR}>:-Werror>)

file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
add_library(gpuarr_cpu STATIC ${cpu_sources})
target_compile_options(gpuarr_cpu PRIVATE ${warnings})

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS csrc/bindings.cpp)
target_compile_options(_native PRIVATE ${warnings})
target_link_libraries(_native PRIVATE gpuarr_cpu)
install(TARGETS _native LIBRARY DESTINATION gpuarr)
