# A project of its own, as a vendor's would be. python/lockstep/build_torch_plugin.py finds torch and
# passes the variables that are used here.
cmake_minimum_required(VERSION 3.25)
project(lockstep_torch LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_SHARED_MODULE_PREFIX "")
set(CMAKE_COMPILE_WARNING_AS_ERROR ${FOR_TESTS})
find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
endif()

# The time of a step goes into torch's libraries, and that of the build into its headers.
add_compile_options(-Og -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
add_compile_definitions(NDEBUG LOCKSTEP_TORCH_VERSION="${TORCH_VERSION}")
include_directories("${PROJECT_SOURCE_DIR}" "${LOCKSTEP_INCLUDE_FOLDER}")

add_library(loader MODULE loader/loader.cpp loader/python.cpp)
set_target_properties(loader PROPERTIES OUTPUT_NAME torch)
target_link_libraries(loader PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(loader PRIVATE
  LOCKSTEP_TORCH_FOLDER="${TORCH_FOLDER}"
  LOCKSTEP_PYTHON_PROGRAM="${PYTHON_PROGRAM}"
  LOCKSTEP_PYTHON_LIBRARY="${PYTHON_LIBRARY}"
  $<$<BOOL:${FOR_TESTS}>:LOCKSTEP_TORCH_MOCK>)
install(TARGETS loader LIBRARY DESTINATION .)

# See versions.h.
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT "empty_headers/gloo/${header}.h" CONTENT "")
endforeach()

add_library(aten INTERFACE)
target_include_directories(aten SYSTEM INTERFACE "${PROJECT_BINARY_DIR}/empty_headers"
  "${TORCH_FOLDER}/include" "${TORCH_FOLDER}/include/torch/csrc/api/include")
target_compile_definitions(aten INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
target_link_directories(aten INTERFACE "${TORCH_FOLDER}/lib")
# libtorch loads all that `import torch` does, so a program may still do that afterwards.
target_link_libraries(aten INTERFACE -Wl,--no-as-needed torch torch_cpu c10 ${LOCKSTEP_LIBRARIES})

add_library(nccl INTERFACE)
target_include_directories(nccl SYSTEM INTERFACE ${CUDA_INCLUDE_FOLDERS})
target_compile_definitions(nccl INTERFACE USE_C10D_NCCL)
target_link_libraries(nccl INTERFACE torch_cuda c10_cuda)

set(sources
  accelerator.cpp
  comm/backend.cpp
  comm/gloo.cpp
  comm/store.cpp
  comm/watchdog.cpp
  executable.cpp
  launch.cpp
  memory.cpp
  ops/attention.cpp
  ops/collectives.cpp
  ops/experts.cpp
  ops/linear.cpp
  ops/paged_cache.cpp
  ops/recurrent.cpp
  ops/routing.cpp
  ops/rowwise.cpp
  ops/sampling.cpp
  platform.cpp
  views.cpp
  weights.cpp)
add_library(common OBJECT ${sources})
set_target_properties(common PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(common PUBLIC aten)

# add_vendor(<name> <library>...): the module torch/<name>.so.
function(add_vendor name)
  add_library(${name} MODULE vendors/${name}.cpp)
  target_link_libraries(${name} PRIVATE common ${ARGN})
  set_target_properties(${name} PROPERTIES INSTALL_RPATH "${TORCH_FOLDER}/lib"
                                           BUILD_WITH_INSTALL_RPATH ON)
  install(TARGETS ${name} LIBRARY DESTINATION torch)
endfunction()

add_vendor(cpu)
if(CUDA_INCLUDE_FOLDERS)
  add_vendor(cuda nccl)
endif()
if(TORCH_NPU_FOLDER)
  add_vendor(npu "${TORCH_NPU_FOLDER}/lib/libtorch_npu.so")
  target_include_directories(npu SYSTEM PRIVATE "${TORCH_NPU_FOLDER}/include"
    "${TORCH_NPU_FOLDER}/include/third_party/acl/inc"
    "${TORCH_NPU_FOLDER}/include/third_party/hccl/inc"
    "${TORCH_FOLDER}/include/torch/csrc/distributed")
endif()
if(FOR_TESTS)
  add_vendor(mock)
  target_sources(mock PRIVATE vendors/mock_device.cpp)
endif()

# Never built. It lists the files that include ATen in compile_commands.json, for editors, and with
# equal flags, so that clang-tidy walks those headers once.
add_library(each_file OBJECT EXCLUDE_FROM_ALL ${sources} vendors/cuda.cpp vendors/mock_device.cpp)
target_link_libraries(each_file PRIVATE aten nccl)
