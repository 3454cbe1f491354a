# Builds the Python package alone, in the folder of an unpacked pack, against that pack's libraries.
cmake_minimum_required(VERSION 3.25)
cmake_path(SET root NORMALIZE "${CMAKE_CURRENT_SOURCE_DIR}/../../..")
file(READ "${root}/CMakeLists.txt" top)
string(REGEX MATCH "project\\(lockstep VERSION ([0-9.]+)" _ "${top}")
project(lockstep VERSION ${CMAKE_MATCH_1} LANGUAGES CXX)

set(CMAKE_UNITY_BUILD OFF CACHE BOOL "Cores are many here, and time is short")
list(APPEND CMAKE_MODULE_PATH "${root}/cmake")
include(Toolchain)
include(Requirements)
include(Targets)

set(pack "${PROJECT_BINARY_DIR}")
add_library(lockstep::lockstep INTERFACE IMPORTED)
target_include_directories(lockstep::lockstep INTERFACE "${root}/include")
target_link_libraries(lockstep::lockstep INTERFACE "${pack}/lib/liblockstep.so.0"
                                                   "${pack}/lib/liblockstep_comm.so.0")

# By name and not by path, which would put all the spare libraries on the module's search path.
file(GLOB needed RELATIVE "${pack}/spare" "${pack}/spare/libfmt.*" "${pack}/spare/libspdlog.*"
     "${pack}/spare/libxxhash.*")
list(TRANSFORM needed PREPEND "-l:")
add_library(lockstep_base INTERFACE)
target_include_directories(lockstep_base INTERFACE "${root}/src")
target_include_directories(lockstep_base SYSTEM INTERFACE "${pack}/binding/include")
target_compile_definitions(lockstep_base INTERFACE FMT_SHARED)
target_link_libraries(lockstep_base INTERFACE "${pack}/binding/liblockstep_base.a"
                                              "-L${pack}/lib" ${needed})

add_custom_target(lockstep-worker)
add_subdirectory("${root}/python" python)
