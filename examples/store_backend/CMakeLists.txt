# Builds against an installed Lockstep:
#   cmake -GNinja -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.25)
project(store_backend LANGUAGES CXX)

if(NOT TARGET lockstep::comm)
  find_package(lockstep REQUIRED)
endif()

# The loader looks first for a file that is named after the backend or platform.
add_library(store_backend MODULE backend_plugin.cpp store_backend.cpp)
set_target_properties(store_backend PROPERTIES PREFIX "" OUTPUT_NAME store)
target_link_libraries(store_backend PRIVATE lockstep::comm)

add_library(relay_platform MODULE platform_plugin.cpp store_backend.cpp)
set_target_properties(relay_platform PROPERTIES PREFIX "" OUTPUT_NAME relay)
target_link_libraries(relay_platform PRIVATE lockstep::lockstep)
