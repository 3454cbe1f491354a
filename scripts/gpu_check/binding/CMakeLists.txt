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

include("${root}/python/Package.cmake")

# pack.py takes the headers and libraries from the real build, so none is named here.
set(pack "${PROJECT_BINARY_DIR}")
target_include_directories(lockstep_binding PRIVATE "${root}/include" "${root}/src")
target_include_directories(lockstep_binding SYSTEM PRIVATE "${pack}/binding/include")
file(GLOB archives "${pack}/binding/*.a")
file(GLOB ours "${pack}/lib/liblockstep*.so.*")
# These go by name. Their paths would put the folder of all spare libraries on the module's search
# path, where they would hide this machine's own.
file(GLOB spare RELATIVE "${pack}/spare" "${pack}/spare/*")
list(TRANSFORM spare PREPEND "-l:")
target_link_libraries(lockstep_binding PRIVATE -Wl,--start-group ${archives} -Wl,--end-group ${ours}
                      -Wl,--as-needed "-L${pack}/spare" ${spare} ${CMAKE_DL_LIBS})
