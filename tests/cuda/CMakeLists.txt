# The plugin's kernels as plain C++, and the emulator that runs them; see docs/reference/cuda.md.
set_source_files_properties(${LOCKSTEP_CUDA_KERNELS} PROPERTIES LANGUAGE CXX)
add_library(cuda_emulator STATIC emulator/block.cpp emulator/copy_engine.cpp emulator/driver.cpp
            emulator/group_product.cpp ${LOCKSTEP_CUDA_KERNELS})
target_link_libraries(cuda_emulator PUBLIC cuda_platform)
# Kernels view memory as they like. A device refuses an access that is not aligned, and so does this.
target_compile_options(cuda_emulator PRIVATE -O2 -fno-strict-aliasing -fcf-protection=none
  -fsanitize=alignment -fsanitize-undefined-trap-on-error)
set_source_files_properties(emulator/block.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=alignment")

add_library(cuda_emulator_plugin MODULE emulator/plugin.cpp)
target_include_directories(cuda_emulator_plugin PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(cuda_emulator_plugin PRIVATE cuda_emulator cuda_platform)
set_target_properties(cuda_emulator_plugin PROPERTIES PREFIX "" OUTPUT_NAME cuda-emulator
                      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/platforms")
lockstep_export_only(cuda_emulator_plugin lockstep_plugin)

add_library(cuda_kernel_tests OBJECT kernels_test.cpp workloads.cpp)
target_compile_options(cuda_kernel_tests PRIVATE -O1)  # Its references work element by element.
target_link_libraries(cuda_kernel_tests PUBLIC cuda_platform test_support)

lockstep_test(cuda_emulator SOURCES cost_test.cpp emulated_devices.cpp guards_test.cpp
              DEPENDS cuda_kernel_tests cuda_emulator cuda_platform comm_job lockstep_platform)
target_compile_options(cuda_emulator_test PRIVATE -O1)

# The conformance suite, in both schedules. Then its cases with several ranks, on one device.
foreach(reversed 0 1)
  add_test(NAME cuda_conformance_${reversed} COMMAND platform_test --gtest_brief=1)
  set(settings LOCKSTEP_TEST_PLATFORM=cuda-emulator LOCKSTEP_EMULATOR_REVERSED=${reversed})
  set_tests_properties(cuda_conformance_${reversed} PROPERTIES TIMEOUT 900 ENVIRONMENT "${settings}")
endforeach()
add_test(NAME cuda_shared_device COMMAND platform_test --gtest_brief=1
         --gtest_filter=*Collectives*:*Experts/*:*Slots*:PlatformBackend.*)
set_tests_properties(cuda_shared_device PROPERTIES TIMEOUT 900
                     ENVIRONMENT "LOCKSTEP_TEST_PLATFORM=cuda-emulator;LOCKSTEP_TEST_DEVICES=1")

# It needs a GPU, so scripts/gpu-check runs it.
if(TARGET cuda_device)
  add_executable(cuda_kernels_test real_device.cpp)
  target_link_libraries(cuda_kernels_test PRIVATE cuda_kernel_tests cuda_device cuda_platform)
endif()

# The build is the test that no kernel spills. This shows that it would notice.
if(LOCKSTEP_STRICT_NVCC)
  file(CONFIGURE OUTPUT spills.cu CONTENT [[
    __global__ __launch_bounds__(1024) void reverse(volatile float* x) {
      float held[200];
      _Pragma("unroll") for (int i = 0; i < 200; ++i) held[i] = x[i];
      _Pragma("unroll") for (int i = 0; i < 200; ++i) x[i] = held[199 - i];
    }
  ]])
  add_test(NAME cuda_spills_are_errors COMMAND ${LOCKSTEP_STRICT_NVCC} -c spills.cu)
  set_tests_properties(cuda_spills_are_errors PROPERTIES PASS_REGULAR_EXPRESSION "error.*spill")
else()
  add_test(NAME cuda_spills_are_errors COMMAND echo "skipped: this build has no nvcc")
  set_tests_properties(cuda_spills_are_errors PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
endif()
