# Builds the kernels and their tests for Arm, and runs them under QEMU. They need no library but
# GoogleTest, which is built from its sources.

find_program(LOCKSTEP_ARM_COMPILER aarch64-linux-gnu-g++)
find_program(LOCKSTEP_ARM_EMULATOR qemu-aarch64)
find_path(LOCKSTEP_GTEST_SOURCES src/gtest-all.cc PATHS /usr/src/googletest/googletest)
if(NOT (LOCKSTEP_ARM_COMPILER AND LOCKSTEP_ARM_EMULATOR AND LOCKSTEP_GTEST_SOURCES))
  add_test(NAME cpu_arm COMMAND "${CMAKE_COMMAND}" -E echo
           "skipped: it needs g++-aarch64-linux-gnu, googletest and qemu-user")
  set_tests_properties(cpu_arm PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
  return()
endif()

get_directory_property(arm_flags COMPILE_OPTIONS)
list(APPEND arm_flags -std=c++20 -DFMT_HEADER_ONLY "-I${PROJECT_SOURCE_DIR}/include"
     "-I${PROJECT_SOURCE_DIR}/src" "-I${PROJECT_SOURCE_DIR}/tests")

# compile_for_arm(<flags> <source>...) adds to arm_objects.
function(compile_for_arm flags)
  foreach(source ${ARGN})
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source STEM name)
    set(object "${CMAKE_CURRENT_BINARY_DIR}/arm_${name}.o")
    add_custom_command(OUTPUT "${object}" DEPENDS "${source}" DEPFILE "${object}.d" VERBATIM
      COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} "${LOCKSTEP_ARM_COMPILER}" ${arm_flags} ${flags}
              -MD -MF "${object}.d" -c "${source}" -o "${object}")
    list(APPEND arm_objects "${object}")
  endforeach()
  set(arm_objects ${arm_objects} PARENT_SCOPE)
endfunction()

set(kernels "${PROJECT_SOURCE_DIR}/src/cpu/kernels")
compile_for_arm("-O2;-DNDEBUG" "${kernels}/neon_dot_tiles.cpp" "${kernels}/targets.cpp")
compile_for_arm(-O0 "${kernels}/kernel_set.cpp" kernel_set_test.cpp kernels_test.cpp tiles_test.cpp)
compile_for_arm("-w;-I${LOCKSTEP_GTEST_SOURCES}" "${LOCKSTEP_GTEST_SOURCES}/src/gtest-all.cc"
                "${LOCKSTEP_GTEST_SOURCES}/src/gtest_main.cc")

set(program "${CMAKE_CURRENT_BINARY_DIR}/kernels_for_arm")
add_custom_command(OUTPUT "${program}" DEPENDS ${arm_objects} VERBATIM
                   COMMAND "${LOCKSTEP_ARM_COMPILER}" ${arm_objects} -o "${program}")
add_custom_target(cpu_arm_test ALL DEPENDS "${program}")

# test_on_arm(<QEMU's CPU> <kernel set>)
function(test_on_arm cpu kernel_set)
  add_test(NAME cpu_arm_${kernel_set} COMMAND "${LOCKSTEP_ARM_EMULATOR}" -L /usr/aarch64-linux-gnu
           -cpu ${cpu} -E LOCKSTEP_CPU_ISA=${kernel_set} "${program}" --gtest_brief=1)
  set_tests_properties(cpu_arm_${kernel_set} PROPERTIES TIMEOUT 900)
endfunction()

test_on_arm(cortex-a57 portable)
# Its pointer authentication would take most of the time.
test_on_arm(max,pauth=off neon_bf16)
