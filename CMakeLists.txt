cmake_minimum_required(VERSION 3.25)
project(lockstep VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "A distributed LLM inference engine that gives the same bits on every layout")

option(LOCKSTEP_BUILD_TESTS "Build the tests" OFF)
option(LOCKSTEP_WERROR "Treat compiler warnings as errors" OFF)
set(LOCKSTEP_PYTHON "" CACHE FILEPATH "A Python with nanobind, to build the package in build/python")
set(LOCKSTEP_SANITIZE "" CACHE STRING "The argument of -fsanitize=, such as address,undefined")

list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")
include(Toolchain)
include(Dependencies)
include(Targets)

lockstep_add_subdirectories("${PROJECT_SOURCE_DIR}/src")
add_subdirectory(plugins/cuda)
add_subdirectory(plugins/gloo)

if(SKBUILD OR LOCKSTEP_PYTHON)
  add_subdirectory(python)
endif()

if(LOCKSTEP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()

include(Install)
