set(LOCKSTEP_CUDA AUTO CACHE STRING "Build the CUDA platform: ON, OFF, or AUTO if nvcc is found")

# All that is the same on a device and under the tests' emulator, which compiles the kernels itself.
add_library(cuda_platform OBJECT EXCLUDE_FROM_ALL
  peers/backend.cpp peers/store_link.cpp peers/watchdog.cpp platform.cpp program/attention_ops.cpp
  program/attention_plan.cpp program/collective_ops.cpp program/dense_product.cpp
  program/executable.cpp program/expert_ops.cpp program/linear_ops.cpp program/lowering.cpp
  program/recurrent_ops.cpp program/row_ops.cpp program/batch_writer.cpp program/tuner.cpp
  runtime/coded_io.cpp runtime/mapping.cpp runtime/stream.cpp runtime/tensor_io.cpp self_check.cpp)
target_include_directories(cuda_platform PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(cuda_platform PUBLIC lockstep::lockstep Threads::Threads)
set(kernels attention coding convolution delta_rule experts hopper_attention hopper_product moves
            product rotary rowwise sampler tensors)
list(TRANSFORM kernels REPLACE ".+" "${CMAKE_CURRENT_SOURCE_DIR}/kernels/\\0.cu")
set(LOCKSTEP_CUDA_KERNELS ${kernels} PARENT_SCOPE)

if(NOT LOCKSTEP_CUDA OR LOCKSTEP_SANITIZE)
  return()
endif()

# A toolkit that is too old, or that refuses this g++, must not stop the build for the CPU.
find_package(CUDAToolkit 12.4 QUIET)
if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
  set(nvcc "${CUDAToolkit_NVCC_EXECUTABLE}" -std=c++20 -ccbin "${CMAKE_CXX_COMPILER}")
  if(NOT LOCKSTEP_NVCC_WORKS)
    file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/probe.cu" "#include <span>\n")
    execute_process(COMMAND ${nvcc} -arch=sm_90 -cubin probe.cu RESULT_VARIABLE failed
                    WORKING_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}" ERROR_VARIABLE complaint)
    if(failed)
      message(WARNING "The CUDA platform is not built, since nvcc does not work:\n${complaint}")
    else()
      set(LOCKSTEP_NVCC_WORKS TRUE CACHE INTERNAL "")
    endif()
  endif()
endif()
if(NOT nvcc OR NOT LOCKSTEP_NVCC_WORKS)
  # Or the next search would stop at this toolkit, though a better one has been installed.
  get_cmake_property(findings CACHE_VARIABLES)
  list(FILTER findings INCLUDE REGEX "^(CUDA_.*(LIBRARY|CUDART)|CUDAToolkit_(BIN_DIR|NVCC.*|SENTINEL.*))$")
  foreach(finding ${findings})
    unset(${finding} CACHE)
  endforeach()
  if(NOT LOCKSTEP_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "LOCKSTEP_CUDA needs a working nvcc of CUDA 12.4 or later")
  endif()
  message(STATUS "No nvcc of CUDA 12.4 or later was found, so the CUDA platform is not built")
  return()
endif()

# Machine code for sm_80 serves all of Ampere and Ada. Hopper's (sm_90a) runs nowhere else, so
# later GPUs compile the PTX of plain sm_90 at first use.
# Nothing may be contracted, since the emulator must get the same bits.
list(APPEND nvcc -O3 -fmad=false --expt-relaxed-constexpr -lineinfo -Xfatbin=-compress-all
     -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90a,code=sm_90a
     -gencode=arch=compute_90,code=compute_90 -Xcompiler=-fPIC,-fvisibility=hidden
     "-I${CMAKE_CURRENT_SOURCE_DIR}" "-I${PROJECT_SOURCE_DIR}/include")
if(LOCKSTEP_WERROR)
  # The kernels' test of cost: a spill, or an array that leaves the registers, fails the build.
  list(APPEND nvcc --Werror=all-warnings -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  set(LOCKSTEP_STRICT_NVCC ${nvcc} PARENT_SCOPE)
endif()
foreach(kernel ${kernels})
  get_filename_component(name "${kernel}" NAME_WE)
  set(object "${CMAKE_CURRENT_BINARY_DIR}/${name}.cu.o")
  add_custom_command(OUTPUT "${object}" DEPENDS "${kernel}" DEPFILE "${object}.d"
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${nvcc} -MD -MF "${object}.d" -c "${kernel}" -o "${object}"
    COMMENT "Building ${name}.cu for sm_80 and sm_90" VERBATIM)
  list(APPEND objects "${object}")
endforeach()

add_library(cuda_device STATIC ${objects} nvidia/context.cpp nvidia/cublas.cpp nvidia/driver.cpp
                               nvidia/nccl.cpp)
target_link_libraries(cuda_device PUBLIC cuda_platform CUDA::cudart_static ${CMAKE_DL_LIBS})
# As a flag, unlike __has_include, it makes the file be compiled again once NCCL has been installed.
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} PATHS ENV CPATH)
if(NCCL_INCLUDE_DIR)
  target_compile_definitions(cuda_device PRIVATE LOCKSTEP_HAS_NCCL)
  target_include_directories(cuda_device SYSTEM PRIVATE "${NCCL_INCLUDE_DIR}")
endif()

add_library(cuda_plugin MODULE nvidia/plugin.cpp)
target_link_libraries(cuda_plugin PRIVATE cuda_device cuda_platform)
set_target_properties(cuda_plugin PROPERTIES PREFIX "" OUTPUT_NAME cuda INSTALL_RPATH "$ORIGIN/../.."
                      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${LOCKSTEP_PLUGIN_DIR}")
lockstep_export_only(cuda_plugin lockstep_plugin)
install(TARGETS cuda_plugin LIBRARY DESTINATION ${LOCKSTEP_PLUGIN_DIR})
add_dependencies(lockstep_program cuda_plugin)
